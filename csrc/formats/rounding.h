// Stochastic rounding from stateless noise, so that runs repeat and resume bit for bit.
#pragma once

#include <cstdint>

#include "portable.h"

namespace fused {

struct Rounding {
  bool stochastic;
  uint32_t noise;  // 16 uniform bits; must be 0 for a NaN, which it could carry into the sign
};

// Two rounds of multiply and xorshift: a bijection, so uniform input gives uniform output.
FUSED_INLINE uint32_t hash32(uint32_t x) {
  x *= 0x21f0aaadu;
  x ^= x >> 15;
  x *= 0x735a2d97u;
  return x ^ x >> 15;
}

// Where the noise starts on one step. It is the same for every tensor, so that two copies of a
// weight stay equal wherever their optimizers list them.
FUSED_INLINE uint32_t noise_key(double step_count) {
  const auto bits = bit_cast<uint64_t>(step_count);
  const auto high = static_cast<uint32_t>(bits >> 32);
  return hash32(hash32(high ^ high >> 16) + static_cast<uint32_t>(bits));
}

// The noise of two neighbouring elements. It also depends on their new weights and on the upper
// halves of their gradients. So tensors that differ get independent noise, and the noise keeps
// changing after a float32 step count has stopped, at 2^24.
template <bool kAreNumbers = false>
FUSED_INLINE uint32_t noise_at(uint32_t key, uint32_t pair, uint32_t grad_bits, float even,
                               float odd) {
  // The bits of a NaN differ between processors.
  const uint32_t values = grad_bits + (kAreNumbers || even == even ? bit_cast<uint32_t>(even) : 0) +
                          (kAreNumbers || odd == odd ? bit_cast<uint32_t>(odd) : 0);
  return hash32((key + pair) ^ values ^ values >> 16);
}

FUSED_INLINE uint32_t upper_halves(float even, float odd) {
  return bit_cast<uint32_t>(even) >> 16 | (bit_cast<uint32_t>(odd) & 0xffff0000);
}

// One draw serves a weight and its state, and leaves each unbiased. A NaN in the state reaches
// the new weight, or else the rule has made it safe, so one test serves them too.
template <class Real>
FUSED_INLINE uint32_t draw_for(Real new_param, uint32_t noise) {
  return new_param == new_param ? noise & 0xffff : 0;
}

}  // namespace fused
