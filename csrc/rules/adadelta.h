// Adadelta (Zeiler, 2012).
#pragma once

#include "core/rule.h"

namespace fused {

struct Adadelta : RuleDefaults {
  static constexpr const char* kName = "adadelta";
  static constexpr SettingKey kSettings[] = {{"lr"}, {"rho"}, {"eps"}, {"weight_decay"}};
  static constexpr StateKey kState[] = {{"square_avg", Format::kUnsigned8},
                                        {"acc_delta", Format::kUnsigned8}};

  template <class Real, StateSet>
  struct Rule {
    MovingAverage<Real> average;
    Real lr, eps, l2;

    FUSED_INLINE static Rule at(const double (&settings)[4], const Step&) {
      const auto& [lr, rho, eps, weight_decay] = settings;
      return {.average = MovingAverage<Real>::with(rho),
              .lr = Real(lr),
              .eps = Real(eps),
              .l2 = Real(weight_decay)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[2]) const {
      auto& [grad_square, delta_square] = state;
      grad_square = average.of_square(grad_square, grad);
      const Real delta = std::sqrt(delta_square + eps) / std::sqrt(grad_square + eps) * grad;
      delta_square = average.of_square(delta_square, delta);
      param -= lr * delta;
    }
  };
};

}  // namespace fused
