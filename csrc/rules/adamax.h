// Adamax (Kingma and Ba, 2015, Section 7.1), with torch's epsilon inside the maximum.
#pragma once

#include "core/rule.h"

namespace fused {

struct Adamax : RuleDefaults {
  static constexpr const char* kName = "adamax";
  static constexpr SettingKey kSettings[] = {
      {"lr"}, {"betas", kFirstOfPair}, {"betas", kSecondOfPair}, {"eps"}, {"weight_decay"}};
  static constexpr StateKey kState[] = {{"exp_avg", Format::kSigned8},
                                        {"exp_inf", Format::kUnsigned8}};

  template <class Real, StateSet>
  struct Rule {
    MovingAverage<Real> first;
    Real beta2, step_size, eps, l2;

    FUSED_INLINE static Rule at(const double (&settings)[5], const Step& step) {
      const auto& [lr, beta1, beta2, eps, weight_decay] = settings;
      return {.first = MovingAverage<Real>::with(beta1),
              .beta2 = Real(beta2),
              .step_size = Real(lr / (1 - power(beta1, step.count))),
              .eps = Real(eps),
              .l2 = Real(weight_decay)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[2]) const {
      auto& [m, u] = state;
      m = first.of(m, grad);
      u = maximum(beta2 * u, std::abs(grad) + eps);
      param -= step_size * m / u;
    }
  };
};

}  // namespace fused
