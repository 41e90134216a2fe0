// Moves one block of one array between its format and the format of the arithmetic.
#pragma once

#include <algorithm>

#include "cpu/vectorise.h"
#include "formats/blocks.h"
#include "formats/master.h"

namespace fused::cpu {

// An array, and the second one that some formats have: master bits, or the scales of codes.
struct Stored {
  Format format;
  void* array;
  void* auxiliary;
};

template <class Update>
FUSED_INLINE Stored stored_state(int buffer, Formats formats, const Arrays& arrays,
                                 const OptionalState& optional) {
  const Format format = Update::format_of(buffer, formats);
  return {format, arrays.state[buffer], is_coded(format) ? optional.scales[buffer] : nullptr};
}

template <class Element, class ValueAt>
FUSED_INLINE void fill_block(Element* block, ValueAt value_at) {
  FUSED_INDEPENDENT
  for (int i = 0; i < kBlock; ++i) block[i] = static_cast<Element>(value_at(i));
}

template <class Code>
FUSED_INLINE void decode_as(Stored from, int64_t at, int size, uint16_t* to) {
  const int16_t* const scales = static_cast<const int16_t*>(from.auxiliary) + at / kBlock;
  for (int block = 0; block < size / kBlock; ++block) {
    const uint8_t* codes = stream<uint8_t, kBlock>(from.array, at + block * kBlock);
    const int16_t scale = scales[block];
    fill_block(to + block * kBlock, [&](int i) { return Code::decode(codes[i], scale); });
  }
}

// All scales are found first. Each has a long latency, and so they overlap.
template <class Code>
FUSED_INLINE void encode_as(const uint16_t* rounded, Stored to, int64_t at, int size) {
  uint8_t* const codes = static_cast<uint8_t*>(to.array) + at;
  int16_t* const scales = static_cast<int16_t*>(to.auxiliary) + at / kBlock;
  for (int first = 0; first < size; first += kBlock) {
    uint16_t least = UINT16_MAX;
    for (int i = 0; i < kBlock; ++i) least = std::min(least, Code::headroom(rounded[first + i]));
    scales[first / kBlock] = Code::scale_for(least);
  }
  for (int first = 0; first < size; first += kBlock) {
    const int16_t scale = scales[first / kBlock];
    // Straight into bytes, the compiler would pack each operand, and not just the result.
    alignas(64) uint16_t wide[kBlock];
    fill_block(wide, [&](int i) { return Code::encode(rounded[first + i], scale); });
    fill_block(codes + first, [&](int i) { return wide[i]; });
  }
}

// Decodes whole blocks to bfloat16.
FUSED_INLINE void decode_codes(Stored from, int64_t at, int size, uint16_t* to) {
  if (from.format == Format::kSigned8) return decode_as<Codes<true, uint16_t>>(from, at, size, to);
  decode_as<Codes<false, uint16_t>>(from, at, size, to);
}

// Encodes whole blocks from the upper halves of what round_to_level gives.
FUSED_INLINE void encode_codes(const uint16_t* rounded, Stored to, int64_t at, int size) {
  if (to.format == Format::kSigned8) return encode_as<Codes<true, uint16_t>>(rounded, to, at, size);
  encode_as<Codes<false, uint16_t>>(rounded, to, at, size);
}

// Returns the block's values: in `scratch`, or in the array itself if that has their format.
template <class Isa, class Real>
FUSED_INLINE Real* decode(const Stored& from, int64_t at, Real* __restrict scratch) {
  const auto widen = [&](const uint16_t* halves) {
    fill_block(scratch, [&](int i) { return Bfloat16::load(halves[i]); });
  };
  if (bytes_of(from.format) == sizeof(Real)) return stream<Real, kBlock>(from.array, at);
  if (is_coded(from.format)) {
    alignas(64) uint16_t decoded[kBlock];
    decode_codes(from, at, kBlock, decoded);
    widen(decoded);
  } else if (from.format == Format::kFloat32) {
    std::copy_n(stream<float, kBlock>(from.array, at), kBlock, scratch);
  } else if (from.auxiliary != nullptr) {
    const uint16_t* weights = stream<uint16_t, kBlock>(from.array, at);
    const int16_t* remainders = stream<int16_t, kBlock>(from.auxiliary, at);
    fill_block(scratch, [&](int i) { return Master::load(weights[i], remainders[i]); });
  } else if (from.format == Format::kBfloat16) {
    widen(stream<uint16_t, kBlock>(from.array, at));
  } else if constexpr (sizeof(Real) == sizeof(float)) {
    Isa::widen_float16(stream<uint16_t, kBlock>(from.array, at), scratch);
  }
  return scratch;
}

// Without `noise`, a 16-bit format rounds to nearest. Codes always need it.
template <class Isa, class Real>
FUSED_INLINE void encode(Real* __restrict values, const uint32_t* noise, const Stored& to,
                         int64_t at) {
  if (bytes_of(to.format) == sizeof(Real)) return;
  if (is_coded(to.format)) {
    alignas(64) uint16_t rounded[kBlock];
    fill_block(rounded, [&](int i) { return round_to_level(float(values[i]), noise[i]) >> 16; });
    return encode_codes(rounded, to, at, kBlock);
  }
  if (to.format == Format::kFloat32) {
    std::copy_n(values, kBlock, static_cast<float*>(to.array) + at);
    return;
  }
  uint16_t* const halves = static_cast<uint16_t*>(to.array) + at;
  if (to.auxiliary != nullptr) {
    fill_block(halves, [&](int i) { return Master::weight(float(values[i])); });
    fill_block(static_cast<int16_t*>(to.auxiliary) + at,
               [&](int i) { return Master::remainder(float(values[i])); });
  } else if (to.format == Format::kBfloat16 && noise != nullptr) {
    fill_block(halves, [&](int i) { return Bfloat16::store(float(values[i]), {true, noise[i]}); });
  } else if (to.format == Format::kBfloat16) {
    fill_block(halves, [&](int i) { return Bfloat16::store(float(values[i]), {}); });
  } else if constexpr (sizeof(Real) == sizeof(float)) {
    if (noise != nullptr)
      fill_block(values,
                 [&](int i) { return Float16::round_stochastically(values[i], {true, noise[i]}); });
    Isa::narrow_float16(values, halves);
  }
}

}  // namespace fused::cpu
