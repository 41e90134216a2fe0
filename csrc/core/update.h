// The arithmetic of one element, shared by both back ends and by every format.
#pragma once

#include <type_traits>

#include "core/work.h"
#include "formats/rounding.h"

namespace fused {

template <class Algorithm>
inline constexpr int kScalarsOf = Algorithm::kScalars.size();

template <class Algorithm>
inline constexpr bool kHasRuleState = kScalarsOf<Algorithm> + Algorithm::kSums != 0;

template <int kSize>
FUSED_INLINE void read_own_settings(const Settings& settings, double (&own)[kSize]) {
  FUSED_UNROLL
  for (int i = 0; i < kSize; ++i) own[i] = settings[Settings::kOwn + i];
}

// The first pass. The arithmetic has the precision of the stored scalars, as torch's does.
template <class Algorithm>
FUSED_INLINE void advance_scalars(const Settings& settings, Count count, const RuleState& state) {
  constexpr int kScalars = kScalarsOf<Algorithm>;
  double own[std::extent_v<decltype(Algorithm::kSettings)>];
  read_own_settings(settings, own);
  const auto advance_as = [&](auto zero) {
    decltype(zero) scalars[kScalars];
    for (int i = 0; i < kScalars; ++i) scalars[i] = decltype(zero)(state.scalars[i].read());
    Algorithm::advance(own, count.read(), scalars);
    for (int i = 0; i < kScalars; ++i) state.scalars[i].write(scalars[i]);
  };
  state.scalars[0].source == Source::kFloat32 ? advance_as(0.0f) : advance_as(0.0);
}

template <class Algorithm, StateSet kKeptState, class Arithmetic>
struct Update {
  using Real = Arithmetic;
  using Rule = typename Algorithm::template Rule<Real, kKeptState>;

  static constexpr StateSet kKept = kKeptState;
  static constexpr int kSettings = std::extent_v<decltype(Algorithm::kSettings)>;
  static constexpr int kBuffers = std::extent_v<decltype(Algorithm::kState)>;
  static constexpr int kScalars = kScalarsOf<Algorithm>, kSums = Algorithm::kSums;
  static constexpr bool kHasRuleState = fused::kHasRuleState<Algorithm>;
  static_assert(kSettings <= kMaxSettings && kBuffers <= kMaxState);
  static_assert(kScalars <= kMaxScalars && kSums <= kMaxSums);

  Rule rule;
  Real unscale;         // undoes a GradScaler's scale
  Real grad_factor;     // the same with clipping, and negated for `maximize`
  Real average_weight;  // the share of the new weights in the average
  uint32_t key;         // seeds the rounding noise
  bool stochastic;

  FUSED_INLINE static Update at(const Settings& settings, Formats formats, Count count,
                                Count average_count, bool fresh, const RuleState* rule_state,
                                bool has_sums = true) {
    double own[kSettings];
    read_own_settings(settings, own);
    const double steps = count.read(), decay = settings[Settings::kEmaDecay];
    const double unscale = settings.unscales() ? 1 / settings[Settings::kGradScale] : 1;
    const double factor = unscale * clip_factor(settings);
    Step step = {steps, fresh, formats.state_resolution()};
    if constexpr (kHasRuleState) step.shape = rule_state->shape;
    if constexpr (kScalars != 0) {
      for (int i = 0; i < kScalars; ++i) step.scalars[i] = rule_state->scalars[i].read();
    }
    if constexpr (kSums != 0) {
      for (int i = 0; i < kSums; ++i) step.sums[i] = has_sums ? rule_state->sums[i] : 0;
    }
    return {.rule = Rule::at(own, step),
            .unscale = Real(unscale),
            .grad_factor = Real(settings[Settings::kMaximize] != 0 ? -factor : factor),
            .average_weight =
                Real(formats.averaged ? (1 - decay) / (1 - power(decay, average_count.read())) : 0),
            .key = formats.needs_noise() ? noise_key(steps) : 0,
            .stochastic = settings[Settings::kStochastic] != 0};
  }

  FUSED_INLINE void apply(Real& param, Real grad, Real (&state)[kBuffers]) const {
    rule.update(param, gradient(param, grad), state);
  }

  template <int kTerms>
  FUSED_INLINE void reduce(Real param, Real grad, Real (&state)[kBuffers],
                           Real (&terms)[kTerms]) const {
    rule.reduce(param, gradient(param, grad), state, terms);
  }

  // The average is stored with its bias already corrected. The test keeps inf - inf out of it.
  FUSED_INLINE Real averaged(Real average, Real param) const {
    const Real moved = average + average_weight * (param - average);
    return param == average ? average : moved;
  }

  FUSED_INLINE bool rounds_stochastically(Formats formats) const {
    return is_coded(formats.state) || (formats.needs_noise() && stochastic);
  }

  // A GradScaler expects to find the gradients unscaled after the step.
  FUSED_INLINE bool rewrites_grad() const { return unscale != 1; }

  FUSED_INLINE bool is_common_case() const { return stochastic && unscale == 1 && rule.l2 == 0; }

  // A copy in which the values that `is_common_case` tests are constants, so that the compiler
  // drops their branches from a loop.
  FUSED_INLINE Update as_common_case() const {
    Update common = *this;
    common.stochastic = true;
    common.unscale = 1;
    common.rule.l2 = 0;
    return common;
  }

  // The format that a buffer is stored in.
  FUSED_INLINE static constexpr Format format_of(int buffer, Formats formats) {
    return is_coded(formats.state) ? Format(kNarrowest >> 8 * buffer & 0xff) : formats.state;
  }

 private:
  FUSED_INLINE Real gradient(Real param, Real grad) const {
    const Real scaled = grad_factor * grad, penalised = scaled + rule.l2 * param;
    // Adding a penalty of 0 is not harmless: for an infinite weight it is NaN.
    return rule.l2 != 0 ? penalised : scaled;
  }

  // Each buffer's narrowest format, in one byte each: device code may read a constant only if it is
  // a scalar.
  static constexpr uint32_t kNarrowest = [] {
    uint32_t packed = 0;
    for (int b = 0; b < kBuffers; ++b) {
      packed |= static_cast<uint32_t>(Algorithm::kState[b].narrowest_among(kKept)) << 8 * b;
    }
    return packed;
  }();

  static constexpr double kClipEpsilon = Algorithm::kClipEpsilon;

  // A norm of 0 also stands for no clipping.
  FUSED_INLINE static double clip_factor(const Settings& settings) {
    const double norm = settings[Settings::kGradNorm];
    if (norm == 0) return 1;
    const double factor = settings[Settings::kMaxNorm] / (norm + kClipEpsilon);
    return factor > 1 ? 1 : factor;
  }
};

}  // namespace fused
