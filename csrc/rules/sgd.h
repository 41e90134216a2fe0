// Stochastic gradient descent, with classical or Nesterov momentum (Sutskever et al., 2013).
#pragma once

#include "core/rule.h"

namespace fused {

struct Sgd : RuleDefaults {
  static constexpr const char* kName = "sgd";
  static constexpr bool kCounts = false, kTakesSparse = true;
  static constexpr SettingKey kSettings[] = {
      {"lr"}, {"momentum"}, {"dampening"}, {"weight_decay"}, {"nesterov", kFlag}};
  static constexpr StateKey kState[] = {{"momentum_buffer", Format::kSigned8, "momentum"}};

  template <class Real, StateSet kKept>
  struct Rule {
    Real lr, momentum, keep, take, l2, nesterov;

    FUSED_INLINE static Rule at(const double (&settings)[5], const Step& step) {
      const auto& [lr, momentum, dampening, weight_decay, nesterov] = settings;
      return {.lr = Real(lr),
              .momentum = Real(momentum),
              .keep = Real(step.fresh ? 0 : momentum),  // the velocity starts as the gradient
              .take = Real(step.fresh ? 1 : 1 - dampening),
              .l2 = Real(weight_decay),
              .nesterov = Real(nesterov)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[1]) const {
      auto& [velocity] = state;
      if constexpr (contains(kKept, 0)) {
        velocity = keep * velocity + take * grad;
        const Real look_ahead = grad + momentum * velocity;
        grad = nesterov != 0 ? look_ahead : velocity;
      }
      param -= lr * grad;
    }
  };
};

}  // namespace fused
