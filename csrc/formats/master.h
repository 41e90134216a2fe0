// A float32 weight as its nearest bfloat16, which the model sees, and a signed 16-bit remainder.
#pragma once

#include <cstdint>

#include "portable.h"

namespace fused {

struct Master {
  FUSED_INLINE static float join(uint32_t weight, int32_t remainder) {
    return bit_cast<float>((weight << 16) + remainder);
  }

  // The user may have set the weight to zero or infinity since the last step. Adding the old
  // remainder could then turn zero into NaN, or infinity into a number or NaN. In just those cases
  // `difference` is NaN or equals the weight, and the weight is taken without its remainder.
  FUSED_INLINE static float load(uint32_t weight, int32_t remainder) {
    const float visible = bit_cast<float>(weight << 16);
    const float joined = join(weight, remainder), difference = visible - joined;
    return ((difference < visible) | (difference > visible)) ? joined : visible;
  }

  // The upper half, rounded so that the remainder fits. A NaN is not rounded, or it could carry.
  template <bool kIsNumber = false>
  FUSED_INLINE static uint32_t weight(float value) {
    return (bit_cast<uint32_t>(value) + (kIsNumber || value == value ? 0x8000 : 0)) >> 16;
  }

  FUSED_INLINE static uint32_t remainder(float value) { return bit_cast<uint32_t>(value) & 0xffff; }
};

}  // namespace fused
