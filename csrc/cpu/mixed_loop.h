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

// The arrays that a rule reads.
template <class Isa, bool kIsFixed, class Update>
struct Operands {
  using Real = typename Update::Real;
  static constexpr int kBuffers = Update::kBuffers;

  struct Block {
    Real *params, *grads, *buffers[kBuffers];
  };

  FUSED_INLINE Operands(Formats formats, const Arrays& arrays, const OptionalState& optional)
      : param{formats.param, arrays.param, formats.master ? optional.master_bits : nullptr},
        grad{formats.grad, arrays.grad, nullptr} {
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b)
      state[b] = stored_state<Update>(b, formats, arrays, optional);
  }

  FUSED_INLINE Block decode_block(int64_t at, Real (&scratch)[2 + kBuffers][kBlock]) const {
    constexpr auto kDecode = decode<Isa, Real>;
    Block block = {call<Isa, kIsFixed, kDecode>(std::cref(param), at, scratch[0]),
                   call<Isa, kIsFixed, kDecode>(std::cref(grad), at, scratch[1]),
                   {}};
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b))
        block.buffers[b] = call<Isa, kIsFixed, kDecode>(std::cref(state[b]), at, scratch[2 + b]);
    }
    return block;
  }

  Stored param, grad, state[kBuffers];
};

template <class Isa, bool kIsFixed, class Update>
FUSED_INLINE void mixed_loop(const Update update, const Formats formats, const Arrays arrays,
                             const OptionalState optional, int64_t first, int64_t size) {
  using Real = typename Update::Real;
  constexpr int kBuffers = Update::kBuffers;
  constexpr auto kEncode = encode<Isa, Real>;
  const Operands<Isa, kIsFixed, Update> operands(formats, arrays, optional);
  const auto& [param, grad, state] = operands;
  alignas(64) Real scratch[2 + kBuffers][kBlock];
  alignas(64) uint32_t block_noise[kBlock];
  const bool is_stochastic = update.rounds_stochastically(formats);
  const uint32_t* const noise = is_stochastic ? block_noise : nullptr;

  for (int64_t at = 0; at < size; at += kBlock) {
    const auto [params, grads, buffers] = operands.decode_block(at, scratch);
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
