// Sums of the squares of whole blocks. Each lane has a sum of its own, so the order of additions is
// the same at any vector width.
#pragma once

#include <numeric>

#include "core/norm.h"
#include "cpu/codecs.h"

namespace fused::cpu {

// The first element of the nth block to read. The four quarters of a span take turns, because one
// sequential stream would leave a third of the bandwidth unused.
FUSED_INLINE int64_t in_four_streams(int64_t n, int64_t blocks) {
  const int64_t quarter = blocks >> 2;
  return kBlock * (n < 4 * quarter ? (n & 3) * quarter + (n >> 2) : n);
}

template <class Isa, class Real>
FUSED_INLINE double sum_of_squares(Gradient gradient) {
  constexpr int kLanes = 16;
  alignas(64) Real scratch[kBlock];
  double sums[kLanes] = {};
  const Stored stored = {gradient.format, const_cast<void*>(gradient.data), nullptr};
  for (int64_t n = 0, blocks = gradient.size / kBlock; n < blocks; ++n) {
    const Real* values = decode<Isa>(stored, in_four_streams(n, blocks), scratch);
    for (int i = 0; i < kBlock; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane)
        sums[lane] += double(values[i + lane]) * double(values[i + lane]);
    }
  }
  return std::accumulate(sums, sums + kLanes, 0.0);
}

FUSED_INLINE bool is_all_zero(const Pair* pairs, int64_t count) {
  uint32_t any = 0;
  for (int64_t i = 0; i < count; ++i) any |= pairs[i].bits;
  return (any & ~Pair::kSigns) == 0;
}

// The square of a bfloat16 has 16 bits, so a float serves for short sums. Squares outside its
// range are summed again in double. Zeros, as in an embedding's unused rows, are spared that.
template <class Isa>
FUSED_INLINE double sum_of_bfloat16_squares(Gradient gradient) {
  constexpr int kLanes = kBlock / 2, kTerms = 64;
  double total = 0;
  for (int64_t n = 0, blocks = gradient.size / kBlock; n < blocks;) {
    float sums[kLanes] = {};
    for (const int64_t end = std::min(n + kTerms, blocks); n < end; ++n) {
      const Pair* pairs = stream<Pair, kLanes>(gradient.data, in_four_streams(n, blocks) / 2);
      for (int i = 0; i < kLanes; ++i)
        sums[i] += pairs[i].get(0) * pairs[i].get(0) + pairs[i].get(1) * pairs[i].get(1);
    }
    total += std::accumulate(sums, sums + kLanes, 0.0);
  }
  if (is_accurate(float(total))) return total;
  if (is_all_zero(static_cast<const Pair*>(gradient.data), gradient.size / 2)) return 0;
  return Isa::template run<sum_of_squares<Isa, float>>(gradient);
}

}  // namespace fused::cpu
