// RMSprop (Tieleman and Hinton, 2012), centered and with momentum as in Graves, 2013.
#pragma once

#include "core/rule.h"

namespace fused {

struct Rmsprop : RuleDefaults {
  static constexpr const char* kName = "rmsprop";
  static constexpr SettingKey kSettings[] = {
      {"lr"}, {"alpha"}, {"eps"}, {"weight_decay"}, {"momentum"}};
  // Centering subtracts two averages that may be nearly equal, which 8 bits cannot resolve.
  static constexpr StateKey kState[] = {
      {.name = "square_avg", .narrowest = Format::kUnsigned8, .bfloat16_with = 1 << 2},
      {"momentum_buffer", Format::kSigned8, "momentum"},
      {"grad_avg", Format::kBfloat16, "centered"}};

  template <class Real, StateSet kKept>
  struct Rule {
    MovingAverage<Real> average;
    Real lr, eps, l2, momentum, least_variance;

    FUSED_INLINE static Rule at(const double (&settings)[5], const Step& step) {
      const auto& [lr, alpha, eps, weight_decay, momentum] = settings;
      // Under a steady gradient, the rounding of narrow state would make the variance negative.
      // Wide state has no floor, as in torch.
      const double least_variance = step.resolution != 0 ? step.resolution : -1;
      return {.average = MovingAverage<Real>::with(alpha),
              .lr = Real(lr),
              .eps = Real(eps),
              .l2 = Real(weight_decay),
              .momentum = Real(momentum),
              .least_variance = Real(least_variance)};
    }

    FUSED_INLINE void update(Real& param, Real grad, Real (&state)[3]) const {
      auto& [mean_square, velocity, mean] = state;
      mean_square = average.of_square(mean_square, grad);
      Real variance = mean_square;
      if constexpr (contains(kKept, 2)) {
        mean += average.take * (grad - mean);  // this form never overshoots a steady gradient
        variance = maximum(mean_square - mean * mean, least_variance * mean_square);
      }
      Real direction = grad / (std::sqrt(variance) + eps);
      if constexpr (contains(kKept, 1)) direction = velocity = momentum * velocity + direction;
      param -= lr * direction;
    }
  };
};

}  // namespace fused
