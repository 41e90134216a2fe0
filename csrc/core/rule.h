// The contract of a rule. The algorithm in rules/name.h is the struct Name, with:
//   kName         its name in the native module
//   kSettings     the keys that it reads from a parameter group
//   kState        the buffers that it keeps for each parameter
//   kCounts       whether torch keeps a step count for it
//   kTakesSparse  whether torch's class takes sparse gradients
//   Rule          the coefficients of one step, and what is done with them:
//     at          computes them from the settings, in double
//     l2          the weight of the L2 penalty, which `update` gets as part of its gradient
//     update      moves one element. A NaN in its state must also make the new weight NaN, or else
//                 pass through `with_plain_nan`
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/formats.h"

namespace fused {

inline constexpr int kMaxSettings = 7;
inline constexpr int kMaxState = 3;

// How a setting is written in a group. A rule gets each as a double, a flag as 0 or 1.
enum SettingForm { kNumber, kFirstOfPair, kSecondOfPair, kFlag, kFlagOnIfAbsent };

struct SettingKey {
  const char* name;
  SettingForm form = kNumber;
};

// A set of buffers: bit i stands for buffer i of kState.
using StateSet = unsigned;

FUSED_INLINE constexpr bool contains(StateSet set, int buffer) { return set >> buffer & 1; }

struct StateKey {
  const char* name;
  Format narrowest;                 // what it is stored as when 8 bits are asked for
  const char* only_with = nullptr;  // the setting that switches this buffer on
  StateSet bfloat16_with = 0;       // with any of these buffers, 8 bits are too few for it

  constexpr Format narrowest_among(StateSet kept) const {
    return kept & bfloat16_with ? Format::kBfloat16 : narrowest;
  }
};

struct Step {
  double count;       // 1 on a parameter's first step
  bool fresh;         // the buffers were created for this step
  double resolution;  // relative spacing of the stored state; 0 if it keeps all computed bits
};

// Exponentiation by squaring. std::pow would give other bits on the GPU than on the CPU.
FUSED_INLINE double power(double base, double count) {
  double result = 1;
  for (auto n = static_cast<uint64_t>(fmin(fmax(count, 0.0), 0x1p53)); n != 0; n >>= 1) {
    result *= n & 1 ? base : 1;
    base *= base;
  }
  return result;
}

// Propagates NaN, as torch.maximum does and fmax does not.
template <class Real>
FUSED_INLINE Real maximum(Real a, Real b) {
  return ((a > b) | (a != a)) ? a : b;
}

// Replaces any NaN by one whose low bits are zero. Stochastic rounding adds noise to an element's
// state unless its weight is NaN, and that sum could turn another NaN into a number.
template <class Real>
FUSED_INLINE Real with_plain_nan(Real value) {
  return value == value ? value : Real(bit_cast<float>(0x7fc00000u));
}

template <class Real>
struct MovingAverage {
  Real keep, take;

  FUSED_INLINE static MovingAverage with(double decay) { return {Real(decay), Real(1 - decay)}; }
  FUSED_INLINE Real of(Real average, Real x) const { return keep * average + take * x; }
  FUSED_INLINE Real of_square(Real average, Real x) const { return keep * average + take * x * x; }
};

}  // namespace fused
