// The loop that takes a rule's sums. Each lane has sums of its own, so the order of additions is
// the same at any vector width.
#pragma once

#include "cpu/mixed_loop.h"

namespace fused::cpu {

template <class Real>
FUSED_INLINE double sum_of_lanes(Real (&lanes)[kBlock]) {
  constexpr int kLeft = 8;
  for (int at = kLeft; at < kBlock; at += kLeft) {
    for (int i = 0; i < kLeft; ++i) lanes[i] += lanes[at + i];
  }
  double sum = 0;
  for (int i = 0; i < kLeft; ++i) sum += lanes[i];
  return sum;
}

// Adds to `sums`. `elements` is a multiple of kBlock, or less than one block that has been padded.
template <class Isa, bool kIsFixed, class Update>
FUSED_INLINE void reduce_loop(const Update update, const Formats formats, const Arrays arrays,
                              const OptionalState optional, int64_t elements, double* sums) {
  using Real = typename Update::Real;
  constexpr int kBuffers = Update::kBuffers, kSums = Update::kSums;
  const Operands<Isa, kIsFixed, Update> operands(formats, arrays, optional);
  alignas(64) Real scratch[2 + kBuffers][kBlock], lanes[kSums][kBlock] = {};

  for (int64_t at = 0; at < elements; at += kBlock) {
    const auto [params, grads, buffers] = operands.decode_block(at, scratch);
    FUSED_INDEPENDENT
    for (int i = 0; i < kBlock; ++i) {
      Real state[kBuffers], terms[kSums];
      FUSED_UNROLL
      for (int b = 0; b < kBuffers; ++b) state[b] = contains(Update::kKept, b) ? buffers[b][i] : 0;
      update.reduce(params[i], grads[i], state, terms);
      FUSED_UNROLL
      for (int s = 0; s < kSums; ++s) lanes[s][i] += terms[s];
    }
  }
  for (int s = 0; s < kSums; ++s) {
    if (elements < kBlock) std::fill(lanes[s] + elements, lanes[s] + kBlock, Real(0));
    sums[s] += sum_of_lanes(lanes[s]);
  }
}

}  // namespace fused::cpu
