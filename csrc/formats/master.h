// A float32 weight as its nearest bfloat16, which the model sees, and a signed 16-bit remainder.
#pragma once

#include <cstdint>

#include "portable.h"

namespace fused {

struct Master {
  FUSED_INLINE static float join(uint32_t weight, int32_t remainder) {
    return bit_cast<float>((weight << 16) + remainder);
  }

  // If the user has set the weight to zero or infinity, an old remainder must not make it NaN or
  // finite. In just those cases the difference is NaN, or the weight again.
  FUSED_INLINE static float load(uint32_t weight, int32_t remainder) {
    const float seen = bit_cast<float>(weight << 16);
    const float joined = join(weight, remainder), difference = seen - joined;
    return ((difference < seen) | (difference > seen)) ? joined : seen;
  }

  template <bool kIsNumber = false>
  FUSED_INLINE static uint32_t weight(float value) {
    return (bit_cast<uint32_t>(value) + (kIsNumber || value == value ? 0x8000 : 0)) >> 16;
  }

  FUSED_INLINE static uint32_t remainder(float value) { return bit_cast<uint32_t>(value) & 0xffff; }
};

}  // namespace fused
