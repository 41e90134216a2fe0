// What the CPU's loops share. The compiler vectorises them, once for each instruction set.
#pragma once

#include <bit>
#include <cstdint>

#include "core/work.h"
#include "formats/floats.h"

// Promises that iterations touch different memory, which the compiler cannot prove. Clang would
// unroll a short loop first, and then leave it scalar.
#ifdef __clang__
#define FUSED_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define FUSED_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace fused::cpu {

inline constexpr int kTile = 32;  // elements in one iteration of the in-place loop

// Two 16-bit elements in a 32-bit word. A shift or a mask widens each, with no shuffle.
static_assert(std::endian::native == std::endian::little);
struct [[gnu::packed, gnu::may_alias]] Pair {
  static constexpr uint32_t kSigns = 0x80008000;

  uint32_t bits;

  FUSED_INLINE uint32_t half(int lane) const { return lane ? bits >> 16 : bits & 0xffff; }
  FUSED_INLINE int32_t signed_half(int lane) const { return int32_t(bits << 16 * !lane) >> 16; }
  FUSED_INLINE float get(int lane) const { return Bfloat16::load(bits >> 16 * lane); }

  // Sets the sign bit of each infinity and NaN: adding 1 to their exponent carries into it.
  FUSED_INLINE uint32_t signs_if_not_finite() const { return (bits & ~kSigns) + 0x00800080; }

  template <class HalfAt>
  FUSED_INLINE void set(HalfAt half_at) {
    bits = half_at(0) | half_at(1) << 16;
  }
};

extern const int64_t prefetch_bytes;  // how far ahead, on this processor

// Returns element `first`, and prefetches for a later call: with up to six arrays in flight, the
// hardware prefetcher alone falls short.
template <class Element, int kElements>
FUSED_INLINE Element* stream(const void* array, int64_t first) {
  constexpr int kCacheLine = 64;
  Element* const elements = static_cast<Element*>(const_cast<void*>(array)) + first;
  FUSED_UNROLL
  for (size_t at = 0; at < kElements * sizeof(Element); at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(elements) + prefetch_bytes + at);
  }
  return elements;
}

template <int kElements, class Update, class Real>
FUSED_INLINE void apply_to_each(const Update& update, Real* params, const Real* grads,
                                Real* const (&buffers)[Update::kBuffers]) {
  FUSED_INDEPENDENT
  for (int i = 0; i < kElements; ++i) {
    Real param = params[i], state[Update::kBuffers];
    FUSED_UNROLL
    for (int b = 0; b < Update::kBuffers; ++b)
      state[b] = contains(Update::kKept, b) ? buffers[b][i] : 0;
    update.apply(param, grads[i], state);
    params[i] = param;
    FUSED_UNROLL
    for (int b = 0; b < Update::kBuffers; ++b) {
      if (contains(Update::kKept, b)) buffers[b][i] = state[b];
    }
  }
}

template <int kElements, class Update, class Real>
FUSED_INLINE void average_each(const Update& update, Real* averages, const Real* params) {
  FUSED_INDEPENDENT
  for (int i = 0; i < kElements; ++i) averages[i] = update.averaged(averages[i], params[i]);
}

template <int kElements, class Update, class Real>
FUSED_INLINE void unscale_each(const Update& update, Real* grads) {
  for (int i = 0; i < kElements; ++i) grads[i] *= update.unscale;
}

}  // namespace fused::cpu
