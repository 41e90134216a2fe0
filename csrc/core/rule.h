// The vocabulary of the rules. The algorithm in rules/name.h is the struct Name, with:
//   kName         its name in the native module
//   kSettings     the keys that it reads from a parameter group
//   kState        the buffers that it keeps for each parameter
//   kCounts       whether torch keeps a step count for it
//   kTakesSparse  whether torch's class takes sparse gradients
//   Rule          one element's update, with coefficients that `at` works out in double. The
//                 gradient that it gets includes the L2 penalty that its member `l2` asks for.
//                 A NaN in the state must reach the weight, or go through `with_plain_nan`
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

// Bit i says that buffer i of kState is in use.
using StateSet = unsigned;

FUSED_INLINE constexpr bool contains(StateSet set, int buffer) { return set >> buffer & 1; }

struct StateKey {
  const char* name;
  Format narrowest;                 // what it is stored as when 8 bits are asked for
  const char* only_with = nullptr;  // the setting that switches this buffer on
  StateSet bfloat16_with = 0;       // buffers that would magnify its 8-bit rounding

  constexpr Format narrowest_among(StateSet kept) const {
    return kept & bfloat16_with ? Format::kBfloat16 : narrowest;
  }
};

struct Step {
  double count;       // 1 on a parameter's first step
  bool fresh;         // the buffers were created for this step
  double resolution;  // relative spacing of the stored state; 0 if it keeps all computed bits
};

// By squaring: std::pow would give other bits on the GPU than on the CPU.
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

// For state whose NaN may not reach the weight. Rounding adds noise to the state of a sound weight,
// which would carry out of some NaNs.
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
