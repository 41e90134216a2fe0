// The storage formats, and those that one parameter's arrays have.
#pragma once

#include <cstdint>
#include <iterator>

#include "portable.h"

namespace fused {

enum class Format : uint8_t {
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat16,
  kSigned8,    // codes, as in formats/blocks.h
  kUnsigned8,  // the same, for values that are never negative
  kInt16,      // master bits, and the scales of codes
  kOther,
};

struct FormatTraits {
  int bytes;
  Format state;  // the default state of such a parameter
};

// One row for each Format, in their order.
inline constexpr FormatTraits kFormatTraits[] = {
    {4, Format::kFloat32},   // kFloat32
    {8, Format::kFloat64},   // kFloat64
    {2, Format::kBfloat16},  // kBfloat16
    {2, Format::kFloat32},   // kFloat16, in which a second moment would underflow
    {1, Format::kOther},     // kSigned8
    {1, Format::kOther},     // kUnsigned8
    {2, Format::kOther},     // kInt16
    {2, Format::kOther},     // kOther
};
static_assert(std::size(kFormatTraits) == int(Format::kOther) + 1);

// The column of bytes, with four bits for each format: device code may read a constant only if it
// is a scalar.
inline constexpr uint32_t kPackedBytes = [] {
  uint32_t packed = 0, shift = 0;
  for (const FormatTraits& traits : kFormatTraits) packed |= traits.bytes << 4 * shift++;
  return packed;
}();

constexpr Format default_state_of(Format param) { return kFormatTraits[int(param)].state; }

FUSED_INLINE constexpr int bytes_of(Format format) { return kPackedBytes >> 4 * int(format) & 0xf; }

// Whether a store rounds away bits of a float32.
FUSED_INLINE constexpr bool is_narrow(Format format) { return bytes_of(format) <= 2; }

FUSED_INLINE constexpr bool is_coded(Format format) { return bytes_of(format) == 1; }

struct Formats {
  Format param, grad;
  Format state;  // kSigned8 asks for 8 bits in each buffer that they suit
  bool master = false;
  bool averaged = false;

  bool operator==(const Formats&) const = default;

  // The format of the arithmetic, and of the average.
  FUSED_INLINE constexpr Format real() const {
    return param == Format::kFloat64 ? Format::kFloat64 : Format::kFloat32;
  }

  FUSED_INLINE constexpr bool needs_noise() const {
    return (is_narrow(param) && !master) || is_narrow(state);
  }

  FUSED_INLINE constexpr bool has_optional_state() const {
    return master || averaged || is_coded(state);
  }

  // The relative spacing of bfloat16 if the state is narrow, or else 0.
  FUSED_INLINE constexpr double state_resolution() const { return is_narrow(state) ? 0x1p-7 : 0; }
};

}  // namespace fused
