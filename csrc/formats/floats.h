// How a 16-bit floating-point value is loaded for arithmetic and stored again.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "formats/rounding.h"

namespace fused {

struct Bfloat16 {
  FUSED_INLINE static float load(uint32_t stored) { return bit_cast<float>(stored << 16); }

  FUSED_INLINE static uint32_t store(float value, Rounding rounding) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t to_even = 0x7fff + (bits >> 16 & 1);
    const uint32_t nearest = value == value ? to_even : 0;  // a carry could make a NaN a number
    return (bits + (rounding.stochastic ? rounding.noise : nearest)) >> 16;
  }
};

struct Float16 {
  FUSED_INLINE static float load(uint32_t stored) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(stored));
#else
    const auto size = static_cast<int32_t>(stored & 0x7fff);
    const float normal = bit_cast<float>((size << kDropped) + kRebias * (size < kInfinity ? 1 : 2));
    const float subnormal = static_cast<float>(size) * 0x1p-24f;
    const float magnitude = size < kSmallestNormal ? subnormal : normal;
    return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (stored & 0x8000) << 16);
#endif
  }

  FUSED_INLINE static uint32_t store(float value, Rounding rounding) {
    return nearest(round_stochastically(value, rounding));
  }

  // Gives a float that float16 holds exactly, or `value` itself if rounding is not stochastic.
  FUSED_INLINE static float round_stochastically(float value, Rounding rounding) {
    // Float16's subnormals are spaced as its lowest binade is, so they are moved up into that one.
    const float magnitude = std::abs(value), offset = magnitude < 0x1p-14f ? 0x1p-14f : 0;
    const uint32_t noisy =
        bit_cast<uint32_t>(magnitude + offset) + (rounding.noise >> (16 - kDropped));
    const float chosen = bit_cast<float>(noisy >> kDropped << kDropped) - offset;
    return rounding.stochastic ? std::copysign(chosen, value) : value;
  }

  FUSED_INLINE static uint32_t nearest(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const float magnitude = std::abs(value);
    const auto size = bit_cast<uint32_t>(magnitude);
    const uint32_t normal = (size + 0xfff + (size >> kDropped & 1) - kRebias) >> kDropped;
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
    const uint32_t capped = finite < kInfinity ? finite : kInfinity;
    return (value == value ? capped : kNan) | (bit_cast<uint32_t>(value) >> 16 & 0x8000);
#endif
  }

  static constexpr int kDropped = 13;  // mantissa bits that float32 has more
  static constexpr int32_t kRebias = (127 - 15) << 23;
  static constexpr int32_t kInfinity = 0x7c00, kNan = 0x7e00, kSmallestNormal = 0x0400;
};

}  // namespace fused
