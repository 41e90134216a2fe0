// The work list: one step as plain addresses and numbers, which is all that a back end sees.
#pragma once

#include <cstdint>
#include <span>

#include "core/rule.h"

namespace fused {

// Where a Number is: in the Number itself, or at its address as a float or a double.
enum class Source : uint8_t { kValue, kFloat32, kFloat64 };

// A number that is known to the host, or lies in the memory of the device that runs the step.
union Number {
  double value;
  const void* address;

  FUSED_INLINE double read(Source source) const {
    if (source == Source::kValue) return value;
    if (source == Source::kFloat32) return *static_cast<const float*>(address);
    return *static_cast<const double*>(address);
  }
};

// The settings of one parameter group: those that all algorithms share, then the algorithm's own.
struct Settings {
  enum Index {
    kMaximize,
    kStochastic,
    kEmaDecay,
    kGradScale,
    kFoundInf,
    kGradNorm,
    kMaxNorm,
    kOwn,
    kCount = kOwn + kMaxSettings
  };

  Number numbers[kCount];
  Source sources[kCount];

  FUSED_INLINE double operator[](int index) const { return numbers[index].read(sources[index]); }
  FUSED_INLINE bool skips_step() const { return (*this)[kFoundInf] != 0; }
  FUSED_INLINE bool unscales() const { return (*this)[kGradScale] != 1; }
};

// A count of steps, or another scalar, in device memory.
struct Count {
  void* address;
  Source source;  // kValue if there is none

  FUSED_INLINE double read() const {
    return source == Source::kValue ? 0 : Number{.address = address}.read(source);
  }

  FUSED_INLINE void write(double value) const {
    if (source == Source::kFloat32) *static_cast<float*>(address) = static_cast<float>(value);
    if (source == Source::kFloat64) *static_cast<double*>(address) = value;
  }

  FUSED_INLINE void advance() const { write(read() + 1); }
};

// Dense arrays of one length, each aligned only to its own elements.
struct Arrays {
  void* param;
  void* grad;
  void* state[kMaxState];  // null where a buffer is not in use
};

// The state that only the options have. Each is null unless in use.
struct OptionalState {
  void* master_bits;
  void* average;
  void* scales[kMaxState];  // one for each block of a buffer's codes
  Count average_count;
};

// What only a rule with scalars or sums has.
struct RuleState {
  Shape shape;
  Count scalars[kMaxScalars];
  double* sums;
  double* partial_sums;  // those of each span in turn
};

// Sums are first taken over spans of this many elements. The spans start at fixed places in their
// tensor, so the result depends neither on the threads nor on the other tensors.
inline constexpr int kSumSpan = 8192;

FUSED_INLINE int64_t spans_in(int64_t size) { return (size + kSumSpan - 1) / kSumSpan; }

// A step is cut in two where its sums have to cross ranks.
enum class Passes { kAll, kUpToSums, kAfterSums };

// What selects a task's kernel.
struct Kind {
  uint8_t algorithm;  // index into Algorithms
  uint8_t kept;       // a StateSet
  Formats formats;

  bool operator==(const Kind&) const = default;
};

// One parameter's update.
struct Task {
  Arrays arrays;
  const OptionalState* optional;  // never null
  RuleState* rule_state;          // null unless the rule has scalars or sums
  int64_t size;
  const Settings* settings;
  Count count;
  Kind kind;
  bool fresh;  // its buffers were created for this step
};

// Tasks on one device, no two of which share parameter memory.
using Tasks = std::span<const Task>;

}  // namespace fused
