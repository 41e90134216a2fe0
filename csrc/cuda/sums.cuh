// The two kernels of a rule's sums. The first gives each span a block of threads, and the second
// adds up each tensor's spans. Neither uses atomics, so the sums repeat bit for bit.
#pragma once

#include "cuda/block_sum.cuh"
#include "cuda/table.h"
#include "cuda/update_packet.cuh"

namespace fused::cuda {

template <int kElements, class Update, class Real, int kSums>
__device__ __forceinline__ void reduce_packet(const Update& update, Formats formats,
                                              const RuleEntry& entry, Place place,
                                              Real (&sums)[kSums]) {
  constexpr int kBuffers = Update::kBuffers;
  const Arrays& arrays = entry.arrays;
  Operand<Real, kElements> param(formats.param, arrays.param, entry.optional.master_bits,
                                 formats.master);
  Operand<Real, kElements> grad(formats.grad, arrays.grad), buffers[kBuffers];
  FUSED_UNROLL
  for (int b = 0; b < kBuffers; ++b) {
    buffers[b] = {Update::format_of(b, formats), arrays.state[b], entry.optional.scales[b]};
    if (contains(Update::kKept, b)) buffers[b].load(place);
  }
  param.load(place);
  grad.load(place);

  Real p[kElements], g[kElements], s[kBuffers][kElements] = {};
  param.decode(p);
  grad.decode(g);
  FUSED_UNROLL
  for (int b = 0; b < kBuffers; ++b) {
    if (contains(Update::kKept, b)) buffers[b].decode(s[b]);
  }
  FUSED_UNROLL
  for (int i = 0; i < kElements; ++i) {
    Real state[kBuffers], terms[kSums];
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) state[b] = s[b][i];
    update.reduce(p[i], g[i], state, terms);
    FUSED_UNROLL
    for (int k = 0; k < kSums; ++k) sums[k] += i < place.left ? terms[k] : 0;
  }
}

template <class Update, class KernelFormats>
__global__ void __launch_bounds__(kThreads) reduce_kernel(FUSED_GRID_CONSTANT(RuleTable) table) {
  using Real = typename Update::Real;
  // The same for all formats, which then add in the same order.
  constexpr int kElements = kPacketBytes / sizeof(Real), kSums = Update::kSums;
  const RuleEntry& entry = table.entry_of(blockIdx.x);
  const Formats formats = KernelFormats::of(table.formats);

  __shared__ Update shared;
  if (threadIdx.x == 0) {
    shared = Update::at(table.settings[entry.settings], formats, entry.step_count(),
                        entry.optional.average_count, entry.fresh, &entry.rule_state, false);
  }
  __syncthreads();

  const Update update = shared;
  const int64_t begin = table.begin_of(blockIdx.x, entry);
  const int size = table.size_from(begin, entry);
  Real sums[kSums] = {};
  for (int at = threadIdx.x * kElements; at < size; at += kThreads * kElements) {
    reduce_packet<kElements>(update, formats, entry, {begin, at, size - at}, sums);
  }
  FUSED_UNROLL
  for (int k = 0; k < kSums; ++k) {
    const double sum = sum_over_block(sums[k]);
    if (threadIdx.x == 0) entry.rule_state.partial_sums[begin / kSumSpan * kSums + k] = sum;
  }
}

template <int kSums>
__global__ void __launch_bounds__(kThreads) total_kernel(FUSED_GRID_CONSTANT(RuleTable) table) {
  const RuleEntry& entry = table.entries[blockIdx.x];
  for (int k = 0; k < kSums; ++k) {
    double sum = 0;
    for (int64_t span = threadIdx.x; span < spans_in(entry.size); span += kThreads)
      sum += entry.rule_state.partial_sums[span * kSums + k];
    sum = sum_over_block(sum);
    if (threadIdx.x == 0) entry.rule_state.sums[k] = sum;
  }
}

}  // namespace fused::cuda
