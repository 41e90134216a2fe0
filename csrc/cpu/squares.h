// Sums of the squares of whole blocks. Each lane has a sum of its own, so the order of additions is
// the same at any vector width.
#pragma once

#include <cmath>
#include <numeric>

#include "cpu/codecs.h"

namespace fused::cpu {

// Where the nth block to be read starts. One stream would leave a third of the bandwidth unused.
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

// The square of a bfloat16 has 16 bits, so a float serves for short sums. If one overflows, all is
// done again in double.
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
  return std::isfinite(total) ? total : Isa::template run<sum_of_squares<Isa, float>>(gradient);
}

}  // namespace fused::cpu
