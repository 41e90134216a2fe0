// Stochastic rounding from stateless noise, so that runs repeat and resume bit for bit.
#pragma once

#include <cstdint>

#include "portable.h"

namespace fused {

struct Rounding {
  bool stochastic;
  uint32_t noise;  // 16 uniform bits, added below the bits that are kept
};

// Two rounds of multiply and xorshift: a bijection, so uniform input gives uniform output.
FUSED_INLINE uint32_t hash32(uint32_t x) {
  x *= 0x21f0aaadu;
  x ^= x >> 15;
  x *= 0x735a2d97u;
  return x ^ x >> 15;
}

// The seed of one step. It is the same for every tensor, so that two copies of a weight stay equal
// wherever their optimizers list them.
FUSED_INLINE uint32_t noise_key(double step_count) {
  const auto bits = bit_cast<uint64_t>(step_count);
  const auto high = static_cast<uint32_t>(bits >> 32);
  return hash32(hash32(high ^ high >> 16) + static_cast<uint32_t>(bits));
}

FUSED_INLINE uint32_t upper_halves(float even, float odd) {
  return bit_cast<uint32_t>(even) >> 16 | (bit_cast<uint32_t>(odd) & 0xffff0000);
}

// 16 bits of noise for each of the elements 2 * pair and 2 * pair + 1.
//
// `weights` holds their 16-bit weights as stored before the step, or is 0 for wider ones. `grads`
// holds the upper halves of their gradients. These make the noise differ between tensors, and keep
// it changing after a float32 step count has stopped, at 2^24. Hashing the new weights instead
// costs 5 to 20% of a 16-bit step on Zen 3.
FUSED_INLINE uint32_t noise_at(uint32_t key, uint32_t pair, uint32_t weights, uint32_t grads) {
  return hash32((key + pair) ^ (grads + weights * 0x9e3779b1u));
}

// The noise for a weight and all its state, which leaves each of them unbiased.
//
// A NaN gets none, because the addition could carry out of its mantissa and leave a number. Testing
// the weight is enough: a NaN in the state reaches it, or has been through `with_plain_nan`.
template <class Real>
FUSED_INLINE uint32_t noise_unless_nan(Real new_param, uint32_t noise) {
  return new_param == new_param ? noise : 0;
}

}  // namespace fused
