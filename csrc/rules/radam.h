// Rectified Adam (Liu et al., 2020).
#pragma once

#include "core/rule.h"

namespace fused {

struct Radam : RuleDefaults {
  static constexpr const char* kName = "radam";
  static constexpr SettingKey kSettings[] = {
      {"lr"},  {"betas", kFirstOfPair}, {"betas", kSecondOfPair},
      {"eps"}, {"weight_decay"},        {"decoupled_weight_decay", kFlag}};
  static constexpr StateKey kState[] = {{"exp_avg", Format::kSigned8},
                                        {"exp_avg_sq", Format::kUnsigned8}};

  template <class Real, StateSet>
  struct Rule {
    MovingAverage<Real> first, second;
    Real l2, shrink, step_size, eps, adaptive;

    // The second moment is ignored until it averages over enough steps, rho, to be trusted.
    FUSED_INLINE static Rule at(const double (&settings)[6], const Step& step) {
      const auto& [lr, beta1, beta2, eps, weight_decay, decoupled] = settings;
      const double decayed = power(beta2, step.count), limit = 2 / (1 - beta2) - 1;
      const double rho = limit - 2 * step.count * decayed / (1 - decayed);
      const double ratio = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho);
      const double rectifier = rho > 5 ? std::sqrt(ratio * (1 - decayed)) : 1;
      return {.first = MovingAverage<Real>::with(beta1),
              .second = MovingAverage<Real>::with(beta2),
              .l2 = Real(decoupled != 0 ? 0 : weight_decay),
              .shrink = Real(decoupled != 0 ? 1 - lr * weight_decay : 1),
              .step_size = Real(lr * rectifier / (1 - power(beta1, step.count))),
              .eps = Real(eps),
              .adaptive = Real(rho > 5)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[2]) const {
      auto& [m, v] = state;
      m = first.of(m, grad);
      v = with_plain_nan(second.of_square(v, grad));
      const Real root = std::sqrt(v) + eps;
      param = shrink * param - step_size * m / (adaptive != 0 ? root : 1);
    }
  };
};

}  // namespace fused
