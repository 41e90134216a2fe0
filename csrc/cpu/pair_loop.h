// The loop for bfloat16 weights and gradients with state of 16 bits or fewer.
//
// It is limited by arithmetic, so it holds two elements in each 32-bit lane, which saves shuffles.
// Decoding, the rule, rounding and encoding are separate loops over a span of elements. In a single
// loop, everything after the rule would wait for its division.
#pragma once

#include "core/update.h"
#include "cpu/codecs.h"

namespace fused::cpu {

// The stages for one span. With kUnguarded, a stage assumes that no weight is NaN, and that master
// bits still fit their weights. `apply` finds out whether that was true.
template <Formats kFormats, class Update>
class PairSpan {
 public:
  // Codes have more stages, whose start-up a long span spreads. Short spans prefetch more evenly.
  static constexpr bool kCoded = is_coded(kFormats.state);
  static constexpr int kSize = (kCoded ? 8 : 2) * kBlock, kBuffers = Update::kBuffers;

  // These arrays are not members, so that the compiler can keep the members in registers.
  struct Scratch {
    alignas(64) uint16_t levels[kBuffers][kSize];
    alignas(64) float params[2][kSize / 2], state[kBuffers][2][kSize / 2];
  };

  FUSED_INLINE PairSpan(const Arrays& arrays, const OptionalState& optional, int64_t at,
                        int64_t left, Scratch& scratch)
      : pairs_(std::min<uint64_t>(kSize, left) / kTile * (kTile / 2)),
        params_(pairs_at(arrays.param, at)),
        remainders_(kFormats.master ? pairs_at(optional.master_bits, at) : nullptr),
        grads_(pairs_at(arrays.grad, at)),
        scratch_(scratch) {
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (!contains(Update::kKept, b)) continue;
      buffers_[b] =
          has_codes(b) ? reinterpret_cast<Pair*>(scratch.levels[b]) : pairs_at(arrays.state[b], at);
      if (has_codes(b))
        decode_codes(stored(b, arrays, optional), at, 2 * pairs_, scratch.levels[b]);
    }
  }

  // Runs the rule, and writes only to the scratch. If it returns false, run it again with guards.
  template <bool kUnguarded>
  FUSED_INLINE bool apply(const Update update) {
    uint32_t not_finite = 0;
    FUSED_INDEPENDENT
    for (size_t i = 0; i < pairs_; ++i) {
      float param[2];
      FUSED_UNROLL
      for (int lane = 0; lane < 2; ++lane) {
        float state[kBuffers];
        param[lane] = weight<kUnguarded>(i, lane);
        FUSED_UNROLL
        for (int b = 0; b < kBuffers; ++b)
          state[b] = contains(Update::kKept, b) ? buffers_[b][i].get(lane) : 0;
        update.apply(param[lane], grads_[i].get(lane), state);
        scratch_.params[lane][i] = param[lane];
        FUSED_UNROLL
        for (int b = 0; b < kBuffers; ++b) {
          if (contains(Update::kKept, b)) scratch_.state[b][lane][i] = state[b];
        }
      }
      const uint32_t old_weights = kFormats.master ? params_[i].signs_if_not_finite() : 0;
      not_finite |= old_weights | -uint32_t{std::isunordered(param[0], param[1])};
    }
    return !kUnguarded || (not_finite & Pair::kSigns) == 0;
  }

  template <bool kUnguarded, bool kStochastic>
  FUSED_INLINE void round(uint32_t key, int64_t first) {
    auto pair = static_cast<uint32_t>(first / 2);
    FUSED_INDEPENDENT
    for (size_t i = 0; i < pairs_; ++i) {
      const float param[2] = {scratch_.params[0][i], scratch_.params[1][i]};
      const uint32_t noise = noise_at(key, pair++, params_[i].bits, grads_[i].bits);
      const Rounding rounding[2] = {
          {kStochastic, noise_unless_nan(kUnguarded ? 0 : param[0], noise & 0xffff)},
          {kStochastic, noise_unless_nan(kUnguarded ? 0 : param[1], noise >> 16)}};
      if constexpr (kFormats.master) {
        params_[i].set([&](int lane) { return Master::weight<kUnguarded>(param[lane]); });
        remainders_[i].set([&](int lane) { return Master::remainder(param[lane]); });
      } else {
        params_[i].set([&](int lane) { return Bfloat16::store(param[lane], rounding[lane]); });
      }
      FUSED_UNROLL
      for (int b = 0; b < kBuffers; ++b) {
        if (!contains(Update::kKept, b)) continue;
        buffers_[b][i].set([&](int lane) {
          const float value = scratch_.state[b][lane][i];
          return has_codes(b) ? round_to_level(value, rounding[lane].noise) >> 16
                              : Bfloat16::store(value, rounding[lane]);
        });
      }
    }
  }

  FUSED_INLINE void unscale_grads(float unscale) {
    for (size_t i = 0; i < pairs_; ++i)
      grads_[i].set([&](int lane) { return Bfloat16::store(unscale * grads_[i].get(lane), {}); });
  }

  FUSED_INLINE void store_codes(const Arrays& arrays, const OptionalState& optional, int64_t at) {
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b) && has_codes(b))
        encode_codes(scratch_.levels[b], stored(b, arrays, optional), at, 2 * pairs_);
    }
  }

 private:
  FUSED_INLINE static bool has_codes(int b) { return is_coded(Update::format_of(b, kFormats)); }

  FUSED_INLINE static Stored stored(int b, const Arrays& arrays, const OptionalState& optional) {
    return stored_state<Update>(b, kFormats, arrays, optional);
  }

  FUSED_INLINE static Pair* pairs_at(void* array, int64_t at) {
    return kCoded ? static_cast<Pair*>(array) + at / 2 : stream<Pair, kSize / 2>(array, at / 2);
  }

  template <bool kUnguarded>
  FUSED_INLINE float weight(size_t i, int lane) const {
    if constexpr (!kFormats.master) return params_[i].get(lane);
    const uint32_t stored = params_[i].half(lane);
    const int32_t remainder = remainders_[i].signed_half(lane);
    return kUnguarded ? Master::join(stored, remainder) : Master::load(stored, remainder);
  }

  size_t pairs_;
  Pair *params_, *remainders_, *grads_, *buffers_[kBuffers] = {};
  Scratch& scratch_;
};

template <Formats kFormats, class Update>
FUSED_INLINE void pair_loop(const Update update, const Arrays arrays, const OptionalState optional,
                            int64_t first, int64_t size) {
  using Span = PairSpan<kFormats, Update>;
  // Over a short span, testing for NaN costs as much as the guards.
  constexpr bool kTryUnguarded = Span::kCoded;
  typename Span::Scratch scratch;
  bool fast_path = update.is_common_case();
  for (int64_t at = 0; at < size; at += Span::kSize) {
    Span span(arrays, optional, at, size - at, scratch);
    // After one failure the guards stay on, since a pruned tensor would fail in every span.
    fast_path = fast_path && span.template apply<kTryUnguarded>(update.as_common_case());
    if (!fast_path) span.template apply<false>(update);

    if (kTryUnguarded && fast_path) {
      span.template round<true, true>(update.key, first + at);
    } else if (Span::kCoded || update.stochastic) {
      span.template round<false, true>(update.key, first + at);
    } else {
      span.template round<false, false>(update.key, first + at);
    }
    if (update.rewrites_grad()) span.unscale_grads(update.unscale);
    span.store_codes(arrays, optional, at);
  }
}

}  // namespace fused::cpu
