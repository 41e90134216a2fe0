// The loop for any mix of formats. It decodes a block, runs the rule on it and encodes it again,
// so the code grows with the rules plus the formats, and not with their product.
#pragma once

#include <functional>

#include "core/update.h"
#include "cpu/codecs.h"

namespace fused::cpu {

// Stands for weights that are wider than 16 bits, which do not enter the noise.
inline constexpr uint16_t kNoWeights[kBlock] = {};

// The noise of the block that starts at element `first` of its tensor.
template <class Real>
FUSED_INLINE void make_noise(uint32_t key, int64_t first, const uint16_t* old_weights,
                             const Real* params, const Real* grads, uint32_t* __restrict noise) {
  alignas(64) uint16_t halves[kBlock];
  fill_block(halves, [&](int i) { return bit_cast<uint32_t>(float(grads[i])) >> 16; });
  Pair* const pairs = reinterpret_cast<Pair*>(halves);
  const Pair* const weights = reinterpret_cast<const Pair*>(old_weights);
  const auto first_pair = static_cast<uint32_t>(first / 2);
  FUSED_INDEPENDENT
  for (int i = 0; i < kBlock / 2; ++i)
    pairs[i].bits = noise_at(key, first_pair + i, weights[i].bits, pairs[i].bits);
  fill_block(noise, [&](int i) { return noise_unless_nan(params[i], halves[i]); });
}

// Calls a codec. A kernel with fixed formats inlines it, and the generic kernels of all rules share
// one copy. Pass a Stored by reference: copying it to the stack stalls the call.
template <class Isa, bool kInline, auto kFunction, class... Arguments>
FUSED_INLINE auto call(Arguments... arguments) {
  if constexpr (kInline) {
    return kFunction(arguments...);
  } else {
    return Isa::template run<kFunction>(arguments...);
  }
}

template <class Isa, bool kIsFixed, class Update>
FUSED_INLINE void mixed_loop(const Update update, const Formats formats, const Arrays arrays,
                             const OptionalState optional, int64_t first, int64_t size) {
  using Real = typename Update::Real;
  constexpr int kBuffers = Update::kBuffers;
  constexpr auto kDecode = decode<Isa, Real>;
  constexpr auto kEncode = encode<Isa, Real>;
  const Stored param = {formats.param, arrays.param,
                        formats.master ? optional.master_bits : nullptr};
  const Stored grad = {formats.grad, arrays.grad, nullptr};
  Stored state[kBuffers];
  FUSED_UNROLL
  for (int b = 0; b < kBuffers; ++b) state[b] = stored_state<Update>(b, formats, arrays, optional);
  alignas(64) Real scratch[2 + kBuffers][kBlock];
  alignas(64) uint32_t block_noise[kBlock];
  const bool is_stochastic = update.rounds_stochastically(formats);
  const uint32_t* const noise = is_stochastic ? block_noise : nullptr;

  for (int64_t at = 0; at < size; at += kBlock) {
    Real* const params = call<Isa, kIsFixed, kDecode>(std::cref(param), at, scratch[0]);
    Real* const grads = call<Isa, kIsFixed, kDecode>(std::cref(grad), at, scratch[1]);
    Real* buffers[kBuffers] = {};
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b))
        buffers[b] = call<Isa, kIsFixed, kDecode>(std::cref(state[b]), at, scratch[2 + b]);
    }

    apply_to_each<kBlock>(update, params, grads, buffers);
    if (formats.averaged)
      average_each<kBlock>(update, stream<Real, kBlock>(optional.average, at), params);
    if (is_stochastic) {
      const uint16_t* old_weights =
          is_narrow(formats.param) ? static_cast<uint16_t*>(param.array) + at : kNoWeights;
      call<Isa, kIsFixed, make_noise<Real>>(update.key, first + at, old_weights, params, grads,
                                            block_noise);
    }

    call<Isa, kIsFixed, kEncode>(params, noise, std::cref(param), at);
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b))
        call<Isa, kIsFixed, kEncode>(buffers[b], noise, std::cref(state[b]), at);
    }
    if (update.rewrites_grad()) {
      unscale_each<kBlock>(update, grads);
      call<Isa, false, kEncode>(grads, static_cast<const uint32_t*>(nullptr), std::cref(grad), at);
    }
  }
}

}  // namespace fused::cpu
