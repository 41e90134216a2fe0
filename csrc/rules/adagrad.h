// Adagrad (Duchi et al., 2011).
#pragma once

#include "core/rule.h"

namespace fused {

struct Adagrad : RuleDefaults {
  static constexpr const char* kName = "adagrad";
  static constexpr bool kTakesSparse = true;
  static constexpr SettingKey kSettings[] = {{"lr"}, {"lr_decay"}, {"eps"}, {"weight_decay"}};
  // A sum never forgets a rounding error.
  static constexpr StateKey kState[] = {
      {.name = "sum",
       .narrowest = Format::kBfloat16,
       .start = {.from = Start::kDefault, .setting = "initial_accumulator_value"}}};

  template <class Real, StateSet>
  struct Rule {
    Real step_size, eps, l2;

    FUSED_INLINE static Rule at(const double (&settings)[4], const Step& step) {
      const auto& [lr, lr_decay, eps, weight_decay] = settings;
      return {.step_size = Real(lr / (1 + (step.count - 1) * lr_decay)),
              .eps = Real(eps),
              .l2 = Real(weight_decay)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[1]) const {
      auto& [sum] = state;
      sum += grad * grad;
      param -= step_size * grad / (std::sqrt(sum) + eps);
    }
  };
};

}  // namespace fused
