// The contract of a rule. The algorithm in rules/name.h is the struct Name. It derives from
// RuleDefaults, and has:
//   kName         its name in the native module
//   kSettings     the keys that it reads from a parameter group
//   kState        the buffers that it keeps for each parameter, and how they start
//   Rule          the coefficients of one step, and what is done with them:
//     at          computes them from the settings and the Step, in double
//     l2          the weight of the L2 penalty, which `update` gets as part of its gradient
//     update      moves one element. A NaN in its state must also make the new weight NaN, or else
//                 pass through `with_plain_nan`
//
// A step has up to three passes. The first two are only for a rule that asks for them:
//   1. With kScalars, `advance` updates each tensor's scalars, which `at` then finds in its Step.
//   2. With kSums, `Rule::reduce` gives each element's terms, and writes nothing. They are added up
//      over the whole tensor, on all ranks. In this pass, `at` gets sums of zero.
//   3. `Rule::update`.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "formats/formats.h"

namespace fused {

inline constexpr int kMaxSettings = 14;
inline constexpr int kMaxState = 3;
inline constexpr int kMaxScalars = 2;
inline constexpr int kMaxSums = 4;

// How a setting is written in a group. A rule gets each as a double, a flag as 0 or 1.
enum SettingForm {
  kNumber,
  kNumberOrNone,  // 0 if it is None or absent
  kFirstOfPair,   // of betas, which must be at least 0 and below 1
  kSecondOfPair,
  kFlag,
  kFlagOnIfAbsent,
  kFlagOffIfAbsent
};

struct SettingKey {
  const char* name;
  SettingForm form = kNumber;
};

// A set of buffers: bit i stands for buffer i of kState.
using StateSet = unsigned;

FUSED_INLINE constexpr bool contains(StateSet set, int buffer) { return set >> buffer & 1; }

// The first value of a buffer's elements, or of a scalar.
struct Start {
  enum From {
    kConstant,
    kSetting,  // of the parameter's group
    kDefault,  // the setting that the constructor was given
    kWeights
  };

  From from = kConstant;
  double value = 0;
  const char* setting = nullptr;
};

// One number for each parameter.
struct ScalarKey {
  const char* name;
  Start start;
};

struct StateKey {
  const char* name;
  Format narrowest;                 // what it is stored as when 8 bits are asked for
  const char* only_with = nullptr;  // the setting that switches this buffer on
  StateSet bfloat16_with = 0;       // with any of these buffers, 8 bits are too few for it
  Start start = {};

  constexpr Format narrowest_among(StateSet kept) const {
    return kept & bfloat16_with ? Format::kBfloat16 : narrowest;
  }
};

struct RuleDefaults {
  static constexpr bool kCounts = true;        // the replaced class keeps a step count in the state
  static constexpr bool kTakesSparse = false;  // it takes sparse gradients
  static constexpr double kClipEpsilon = 1e-6;  // added to the norm, as clip_grad_norm_ does
  static constexpr std::array<ScalarKey, 0> kScalars = {};
  static constexpr int kSums = 0;
};

// Of a whole tensor, of which a task may have only a shard. `columns` covers all later dimensions.
struct Shape {
  int64_t rows, columns;
};

struct Step {
  double count;       // 1 on a parameter's first step
  bool fresh;         // the buffers were created for this step
  double resolution;  // relative spacing of the stored state; 0 if it keeps all computed bits

  // Only for a rule with scalars or sums.
  Shape shape = {};
  double scalars[kMaxScalars] = {};
  double sums[kMaxSums] = {};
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

// e^x from its series, so that it has the same bits on both devices.
FUSED_INLINE double exponential(double x) {
  constexpr double kLog2 = 0.693147180559945309417;
  x = fmin(fmax(x, -800.0), 800.0);
  const double doublings = floor(x / kLog2 + 0.5), rest = x - doublings * kLog2;
  double sum = 1;
  FUSED_UNROLL
  for (int n = 14; n > 0; --n) sum = 1 + sum * (rest * (1.0 / n));
  return sum * power(doublings < 0 ? 0.5 : 2, fabs(doublings));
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
