// Adam with Nesterov momentum (Dozat, 2016), on the momentum schedule that torch uses.
#pragma once

#include "core/rule.h"

namespace fused {

struct Nadam : RuleDefaults {
  static constexpr const char* kName = "nadam";
  static constexpr SettingKey kSettings[] = {
      {"lr"},           {"betas", kFirstOfPair},           {"betas", kSecondOfPair}, {"eps"},
      {"weight_decay"}, {"decoupled_weight_decay", kFlag}, {"momentum_decay"}};
  static constexpr StateKey kState[] = {{"exp_avg", Format::kSigned8},
                                        {"exp_avg_sq", Format::kUnsigned8}};
  static constexpr std::array kScalars = {ScalarKey{"mu_product", {.value = 1}}};

  FUSED_INLINE static double momentum_at(double count, double beta1, double momentum_decay) {
    constexpr double kLogOfBase = -0.040821994520255129555;  // of 0.96
    return beta1 * (1 - 0.5 * exponential(kLogOfBase * (count * momentum_decay)));
  }

  template <class Scalar>
  FUSED_INLINE static void advance(const double (&settings)[7], double count,
                                   Scalar (&scalars)[1]) {
    const auto& [lr, beta1, beta2, eps, weight_decay, decoupled, momentum_decay] = settings;
    scalars[0] *= Scalar(momentum_at(count, beta1, momentum_decay));
  }

  template <class Real, StateSet>
  struct Rule {
    MovingAverage<Real> first, second;
    Real l2, shrink, grad_step, momentum_step, eps;

    FUSED_INLINE static Rule at(const double (&settings)[7], const Step& step) {
      const auto& [lr, beta1, beta2, eps, weight_decay, decoupled, momentum_decay] = settings;
      const double mu = momentum_at(step.count, beta1, momentum_decay);
      const double next_mu = momentum_at(step.count + 1, beta1, momentum_decay);
      const double product = step.scalars[0], root_bias2 = std::sqrt(1 - power(beta2, step.count));
      return {.first = MovingAverage<Real>::with(beta1),
              .second = MovingAverage<Real>::with(beta2),
              .l2 = Real(decoupled != 0 ? 0 : weight_decay),
              .shrink = Real(decoupled != 0 ? 1 - lr * weight_decay : 1),
              .grad_step = Real(lr * root_bias2 * (1 - mu) / (1 - product)),
              .momentum_step = Real(lr * root_bias2 * next_mu / (1 - product * next_mu)),
              .eps = Real(eps * root_bias2)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[2]) const {
      auto& [m, v] = state;
      m = first.of(m, grad);
      v = second.of_square(v, grad);
      param = shrink * param - (grad_step * grad + momentum_step * m) / (std::sqrt(v) + eps);
    }
  };
};

}  // namespace fused
