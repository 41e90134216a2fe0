// LAMB (You et al., 2020): Adam's step, scaled to the norm of its tensor. It has timm's settings.
#pragma once

#include "core/rule.h"

namespace fused {

struct Lamb : RuleDefaults {
  static constexpr const char* kName = "lamb";
  static constexpr bool kCounts = false;  // each group has the count of its steps so far
  static constexpr double kClipEpsilon = 0;
  static constexpr SettingKey kSettings[] = {{"lr"},
                                             {"betas", kFirstOfPair},
                                             {"betas", kSecondOfPair},
                                             {"eps"},
                                             {"weight_decay"},
                                             {"step", kNumberOrNone},
                                             {"bias_correction", kFlag},
                                             {"grad_averaging", kFlag},
                                             {"trust_clip", kFlag},
                                             {"always_adapt", kFlag},
                                             {"caution", kFlagOffIfAbsent},
                                             {"decoupled_decay", kFlagOffIfAbsent},
                                             {"corrected_weight_decay", kFlagOffIfAbsent},
                                             {"max_lr_snapshot", kNumberOrNone}};
  static constexpr StateKey kState[] = {{"exp_avg", Format::kSigned8},
                                        {"exp_avg_sq", Format::kUnsigned8}};

  // Caution divides Adam's step by the share of elements that it keeps, which is a sum itself. The
  // norm of that step plus the decay then follows from these, so one pass is enough.
  enum Sum { kWeightSquares, kStepSquares, kStepTimesWeight, kKeptElements };
  static constexpr int kSums = 4;

  template <class Real, StateSet>
  struct Rule {
    MovingAverage<Real> first, second;
    Real l2, correction, eps, is_cautious, shrink, step_size;

    FUSED_INLINE static Rule at(const double (&settings)[14], const Step& step) {
      const auto& [lr, beta1, beta2, eps, weight_decay, earlier_steps, corrected, grad_averaging,
                   trust_clip, always_adapt, caution, decoupled, corrected_decay, max_lr] =
          settings;
      const double bias1 = corrected != 0 ? 1 - power(beta1, earlier_steps + 1) : 1;
      const double root_bias2 = corrected != 0 ? std::sqrt(1 - power(beta2, earlier_steps + 1)) : 1;

      const double elements = double(step.shape.rows) * double(step.shape.columns);
      const double boost = caution != 0 ? 1 / fmax(step.sums[kKeptElements] / elements, 1e-3) : 1;
      const double decay_rate = corrected_decay != 0 && max_lr != 0 ? lr * lr / max_lr : lr;
      const double decayed = decoupled != 0 ? 1 - decay_rate * weight_decay : 1;
      const double penalty = decoupled != 0 ? 0 : weight_decay;

      const double weight_norm = fabs(decayed) * std::sqrt(step.sums[kWeightSquares]);
      const double step_norm = std::sqrt(boost * boost * step.sums[kStepSquares] +
                                         2 * boost * penalty * step.sums[kStepTimesWeight] +
                                         penalty * penalty * step.sums[kWeightSquares]);
      const bool adapts =
          (weight_decay != 0 || always_adapt != 0) && weight_norm > 0 && step_norm > 0;
      const double ratio = adapts ? weight_norm / step_norm : 1;
      const double trust = trust_clip != 0 ? fmin(ratio, 1.0) : ratio;
      return {.first = {Real(beta1), Real(grad_averaging != 0 ? 1 - beta1 : 1)},
              .second = MovingAverage<Real>::with(beta2),
              .l2 = 0,
              .correction = Real(root_bias2 / bias1),
              .eps = Real(eps * root_bias2),
              .is_cautious = Real(caution),
              .shrink = Real(decayed - lr * trust * penalty),
              .step_size = Real(lr * trust * boost)};
    }

    // Moves the moments, and returns Adam's step where caution keeps it.
    FUSED_INLINE Real adam_step(Real grad, Real (&state)[2], Real& kept) const {
      auto& [m, v] = state;
      m = first.of(m, grad);
      v = second.of_square(v, grad);
      const Real step = correction * m / (std::sqrt(v) + eps);
      kept = ((step * grad > 0) | (is_cautious == 0)) ? 1 : 0;
      return step * kept;
    }

    FUSED_INLINE void reduce(Real param, Real grad, Real (&state)[2], Real (&terms)[kSums]) const {
      const Real step = adam_step(grad, state, terms[kKeptElements]);
      terms[kWeightSquares] = param * param;
      terms[kStepSquares] = step * step;
      terms[kStepTimesWeight] = step * param;
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[2]) const {
      Real kept;
      param = shrink * param - step_size * adam_step(grad, state, kept);
    }
  };
};

}  // namespace fused
