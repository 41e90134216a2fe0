// Adam (Kingma and Ba, 2015), AMSGrad (Reddi et al., 2018) and AdamW (Loshchilov and Hutter, 2019).
#pragma once

#include "core/rule.h"

namespace fused {

struct Adam : RuleDefaults {
  static constexpr const char* kName = "adam";
  static constexpr SettingKey kSettings[] = {{"lr"},
                                             {"betas", kFirstOfPair},
                                             {"betas", kSecondOfPair},
                                             {"eps"},
                                             {"weight_decay"},
                                             {"decoupled_weight_decay", kFlag},
                                             {"bias_correction", kFlagOnIfAbsent}};
  // A running maximum would keep the highest rounding error of 8 bits.
  static constexpr StateKey kState[] = {
      {"exp_avg", Format::kSigned8},
      {.name = "exp_avg_sq", .narrowest = Format::kUnsigned8, .bfloat16_with = 1 << 2},
      {"max_exp_avg_sq", Format::kBfloat16, "amsgrad"}};

  template <class Real, StateSet kKept>
  struct Rule {
    MovingAverage<Real> first, second;
    Real l2, shrink, step_size, eps;

    // Both bias corrections fold into the step size and epsilon, as in the paper's Section 2.
    FUSED_INLINE static Rule at(const double (&settings)[7], const Step& step) {
      const auto& [lr, beta1, beta2, eps, weight_decay, decoupled, corrected] = settings;
      const double bias1 = corrected != 0 ? 1 - power(beta1, step.count) : 1;
      const double root_bias2 = corrected != 0 ? std::sqrt(1 - power(beta2, step.count)) : 1;
      return {.first = MovingAverage<Real>::with(beta1),
              .second = MovingAverage<Real>::with(beta2),
              .l2 = Real(decoupled != 0 ? 0 : weight_decay),
              .shrink = Real(decoupled != 0 ? 1 - lr * weight_decay : 1),
              .step_size = Real(lr * root_bias2 / bias1),
              .eps = Real(eps * root_bias2)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[3]) const {
      auto& [m, v, v_max] = state;
      constexpr bool kAmsgrad = contains(kKept, 2);
      m = first.of(m, grad);
      v = second.of_square(v, grad);
      if constexpr (kAmsgrad) v_max = maximum(v_max, v);
      param = shrink * param - step_size * m / (std::sqrt(kAmsgrad ? v_max : v) + eps);
    }
  };
};

}  // namespace fused
