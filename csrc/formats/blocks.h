// 8-bit state: one code for each element, and one scale for each block of 64.
//
// A value is first rounded to 3 mantissa bits. Its exponent and those bits, read as one number, are
// its level. Its code is that level minus the block's scale. The scale is chosen so that the
// block's largest finite value gets the highest finite code.
//
// Here is -0.4, as a first moment in a block whose largest value is 1.0:
//
//            sign  exponent  mantissa
//   float32    1   01111101  100 11001100110011001101
//                  `-- level --' `- rounded away ---'   up with probability 0.8, as here:
//   rounded    1   01111101  101                        -0.40625, at level 1005
//   1.0        0   01111111  000                        level 1016, so the scale is 1016 - 126 =
//   890 code       1   1110011                              the sign, and 1005 - 890 = 115
//
// A second moment has no sign, so its codes have eight bits. Code 0 is zero. The levels are the
// same in every block, so a change of scale rounds nothing. If it did, that noise would swamp a
// second moment.
#pragma once

#include <cstdint>
#include <type_traits>

#include "portable.h"

namespace fused {

inline constexpr int kBlock = 64;  // elements

inline int64_t blocks_in(int64_t size) { return (size + kBlock - 1) / kBlock; }

// The bits of a float32 whose level has been rounded stochastically. Those below it mean nothing.
FUSED_INLINE uint32_t round_to_level(float value, uint32_t noise) {
  return bit_cast<uint32_t>(value) + (noise << 4);
}

// `Bits` holds the upper bits of a float32. The CPU takes 16, which doubles a vector's lanes. A GPU
// takes all 32, since narrower integers cost it extra instructions. The codes are the same.
template <bool kSigned, class Bits>
class Codes {
  using Int = std::make_signed_t<Bits>;

  static constexpr int kWidth = 8 * sizeof(Bits), kBelowLevel = kWidth - 12;
  static constexpr Bits kSign = Bits{1} << (kWidth - 1);
  static constexpr Int kInfinityLevel = 0x7f8, kInfinity = kInfinityLevel << kBelowLevel;

  // The highest code stands for infinity and NaN.
  static constexpr Int kNotFinite = kSigned ? 127 : 255;

  // A negative second moment keeps its sign here, so it counts as not finite, as its root would be.
  FUSED_INLINE static Bits magnitude(Bits rounded) { return kSigned ? rounded & ~kSign : rounded; }

 public:
  // The distance below the largest finite float. The least of these finds a block's largest value,
  // and x86 has one instruction for that. Infinity and NaN wrap around, and so leave it alone.
  FUSED_INLINE static Bits headroom(Bits rounded) {
    return static_cast<Bits>(kInfinity - 1 - magnitude(rounded));
  }

  FUSED_INLINE static Int scale_for(Bits least_headroom) {
    const int top_level = kInfinityLevel - 1 - static_cast<int>(least_headroom >> kBelowLevel);
    const int scale = top_level - (kNotFinite - 1);
    return static_cast<Int>(scale > 0 ? scale : 0);
  }

  // Below the block's range, a first moment falls to zero and a second moment stays at the lowest
  // code. Both shrink the update, so none can explode.
  FUSED_INLINE static Bits encode(Bits rounded, Int scale) {
    const Int level = magnitude(rounded) >> kBelowLevel;
    const Int lowest = kSigned ? 0 : level < 1 ? level : 1;
    const auto above = static_cast<Int>(level - scale);
    const Int raised = above > lowest ? above : lowest;
    const Int code = raised < kNotFinite ? raised : kNotFinite;
    return static_cast<Bits>(kSigned ? code | (rounded >> (kWidth - 8) & 0x80) : code);
  }

  // The tests are of the sum. Testing the code itself makes GCC mix 8-bit and 16-bit lanes, which
  // costs a fifth of a step on Zen 3.
  FUSED_INLINE static Bits decode(uint8_t stored, Int scale) {
    const auto base = static_cast<Int>(scale << kBelowLevel);
    const auto end = static_cast<Int>(base + (Bits{kNotFinite} << kBelowLevel));
    const auto code = static_cast<Int>(kSigned ? static_cast<int8_t>(stored) : stored);
    const auto sum =
        static_cast<Int>(base + (code << kBelowLevel & Bits{kNotFinite} << kBelowLevel));
    const Int finite = sum > base ? sum : 0, size = sum < end ? finite : kInfinity;
    return static_cast<Bits>(size | (code & kSign));
  }
};

}  // namespace fused
