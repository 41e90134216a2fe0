// What both back ends share of the gradients' norm.
//
// It is summed in double. For speed, a short span of one tensor may first be summed in float.
// Such spans start at fixed places in their tensor, so the order of the tensors changes only the
// last bits of a double.
#pragma once

#include <cfloat>
#include <cstdint>

#include "formats/formats.h"

namespace fused {

// One dense gradient.
struct Gradient {
  const void* data;
  int64_t size;
  Format format;
};

// The number of partial sums. They are always added in one order, so a norm repeats bit for bit.
inline constexpr int kNormParts = 1024;

// The most squares that are summed in float.
inline constexpr int64_t kNormSpan = 1 << 16;

// False if a float sum overflowed, or is so small that squares which underflowed could matter.
// Each of those is below 2^-126, so together they are below 2^-30 of a sum that passes.
FUSED_INLINE bool is_accurate(float sum) { return sum >= 0x1p-80f && sum <= FLT_MAX; }

}  // namespace fused
