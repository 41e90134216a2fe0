// Conversions outside a step, for checkpoints: values to and from codes, and weights to and from
// master bits. Both back ends run `convert_block` for each block of a tensor.
#pragma once

#include "formats/blocks.h"
#include "formats/formats.h"
#include "formats/master.h"

namespace fused {

// All arrays are dense, and have their elements in the same order.
struct Conversion {
  enum Direction { kEncode, kDecode };

  Direction direction;
  Format stored_format;  // of codes, or kBfloat16 for weights with master bits
  Format values_format;  // float32 for weights. Codes decode to bfloat16, and encode from either
  void* values;
  void* stored;
  int16_t* auxiliary;  // the scales, or the master bits
  int64_t size;
};

// Rounds to nearest, which the upper half of a float32 decides.
template <bool kSigned, int kStride>
FUSED_INLINE void encode_block(const uint16_t* upper_halves, int size, uint8_t* codes,
                               int16_t& scale) {
  using Code = Codes<kSigned, uint16_t>;
  constexpr uint16_t kSign = 0x8000, kInfinity = 0x7f80, kHalfLevel = 8;
  const auto rounded = [&](int i) {
    const uint16_t bits = upper_halves[i * kStride], magnitude = bits & (kSign - 1);
    const uint16_t nearest = (magnitude < kInfinity ? magnitude : kInfinity) + kHalfLevel;
    return static_cast<uint16_t>(kSigned ? nearest | (bits & kSign) : nearest);
  };
  uint16_t least = Code::headroom(0);
  for (int i = 0; i < size; ++i) {
    const uint16_t headroom = Code::headroom(rounded(i));
    least = headroom < least ? headroom : least;
  }
  const int16_t own_scale = scale = Code::scale_for(least);
  for (int i = 0; i < size; ++i)
    codes[i] = static_cast<uint8_t>(Code::encode(rounded(i), own_scale));
}

template <bool kSigned>
FUSED_INLINE void convert_codes(const Conversion& conversion, int64_t first, int size) {
  uint8_t* __restrict codes = static_cast<uint8_t*>(conversion.stored) + first;
  uint16_t* __restrict halves = static_cast<uint16_t*>(conversion.values);
  int16_t& scale = conversion.auxiliary[first / kBlock];
  if (conversion.direction == Conversion::kDecode) {
    const int16_t own_scale = scale;
    for (int i = 0; i < size; ++i)
      halves[first + i] = Codes<kSigned, uint16_t>::decode(codes[i], own_scale);
  } else if (conversion.values_format == Format::kFloat32) {
    encode_block<kSigned, 2>(halves + 2 * first + 1, size, codes, scale);
  } else {
    encode_block<kSigned, 1>(halves + first, size, codes, scale);
  }
}

FUSED_INLINE void convert_master(const Conversion& conversion, int64_t first, int size) {
  float* __restrict values = static_cast<float*>(conversion.values) + first;
  uint16_t* __restrict weights = static_cast<uint16_t*>(conversion.stored) + first;
  int16_t* __restrict remainders = conversion.auxiliary + first;
  if (conversion.direction == Conversion::kDecode) {
    for (int i = 0; i < size; ++i) values[i] = Master::load(weights[i], remainders[i]);
    return;
  }
  for (int i = 0; i < size; ++i) {
    weights[i] = static_cast<uint16_t>(Master::weight(values[i]));
    remainders[i] = static_cast<int16_t>(Master::remainder(values[i]));
  }
}

// `first` is a multiple of kBlock.
FUSED_INLINE void convert_block(const Conversion& conversion, int64_t first) {
  const int64_t left = conversion.size - first;
  const int size = left < kBlock ? static_cast<int>(left) : kBlock;
  if (conversion.stored_format == Format::kSigned8)
    return convert_codes<true>(conversion, first, size);
  if (conversion.stored_format == Format::kUnsigned8)
    return convert_codes<false>(conversion, first, size);
  convert_master(conversion, first, size);
}

}  // namespace fused
