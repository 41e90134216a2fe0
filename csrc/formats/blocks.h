// 8-bit state. A value is rounded to a float with 3 mantissa bits, whose 11 bits of magnitude are
// its level. A code counts levels up from its block's scale, which follows the block's top level.
//
// The levels are the same in every block, so a change of scale rounds nothing: if it did, that
// noise would swamp a second moment. All is done in 16 bits, which doubles a vector's lanes.
#pragma once

#include <cstdint>

#include "portable.h"

namespace fused {

inline constexpr int kBlock = 64;  // elements

inline int64_t blocks_in(int64_t size) { return (size + kBlock - 1) / kBlock; }

// The sign and the level, where a bfloat16 has them.
FUSED_INLINE uint32_t round_to_level(float value, uint32_t noise) {
  return (bit_cast<uint32_t>(value) + (noise << 4)) >> 16;
}

template <bool kSigned>
struct Codes {
  // The highest code stands for infinity and NaN, which therefore leave the scale alone.
  static constexpr int16_t kNotFinite = kSigned ? 127 : 255;
  static constexpr int16_t kInfinity = 0x7f80;

  // A negative second moment, whose root is NaN, counts as not finite.
  FUSED_INLINE static uint16_t magnitude(uint16_t rounded) {
    return kSigned ? rounded & 0x7fff : rounded;
  }

  // The distance below the largest finite value, which wraps around for infinity and NaN. x86 has
  // one instruction for the least of unsigned numbers, and none for the greatest.
  FUSED_INLINE static uint16_t depth(uint16_t rounded) {
    return static_cast<uint16_t>(kInfinity - 1 - magnitude(rounded));
  }

  FUSED_INLINE static int16_t scale_for(uint16_t least_depth) {
    const int scale = ((kInfinity - 1 - least_depth) >> 4) - (kNotFinite - 1);
    return static_cast<int16_t>(scale > 0 ? scale : 0);
  }

  // Below the block's range, a first moment falls to zero and a second moment stays at the lowest
  // code. Both shrink the update, so none can explode.
  FUSED_INLINE static uint16_t encode(uint16_t rounded, int16_t scale) {
    const int16_t own = magnitude(rounded) >> 4, lowest = kSigned ? 0 : own < 1 ? own : 1;
    const auto above = static_cast<int16_t>(own - scale);
    const int16_t raised = above > lowest ? above : lowest;
    const int16_t code = raised < kNotFinite ? raised : kNotFinite;
    return static_cast<uint16_t>(kSigned ? code | (rounded >> 8 & 0x80) : code);
  }

  // Gives a bfloat16. Comparing the codes themselves would make compilers mix 8 and 16-bit lanes.
  FUSED_INLINE static uint16_t decode(uint8_t stored, int16_t scale) {
    const auto base = static_cast<int16_t>(scale << 4);
    const auto end = static_cast<int16_t>(base + (kNotFinite << 4));
    const auto wide = static_cast<int16_t>(kSigned ? static_cast<int8_t>(stored) : stored);
    const auto size = static_cast<int16_t>(base + (wide << 4 & kNotFinite << 4));
    const int16_t finite = size > base ? size : 0, own = size < end ? finite : kInfinity;
    return static_cast<uint16_t>(own | (wide & 0x8000));
  }
};

}  // namespace fused
