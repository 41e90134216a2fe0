// The kernels of a step, apart from those of sums.cuh. The first two advance the step counts and
// the scalars. The update only reads them, so no block races with a write.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/table.h"
#include "cuda/update_packet.cuh"

namespace fused::cuda {

template <int kMost>
__global__ void count_kernel(FUSED_GRID_CONSTANT(CountTable<kMost>) table) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < table.size && !table.settings.skips_step()) table.counts[index].advance();
}

template <class Algorithm>
__global__ void scalar_kernel(FUSED_GRID_CONSTANT(RuleTable) table) {
  if (static_cast<int>(threadIdx.x) >= table.size) return;
  const RuleEntry& entry = table.entries[threadIdx.x];
  const Settings& settings = table.settings[entry.settings];
  if (!settings.skips_step())
    advance_scalars<Algorithm>(settings, entry.step_count(), entry.rule_state);
}

// The blocks that the compiler must leave room for. On Blackwell it takes a few more registers,
// and would spill a packet of eight elements with the 64 that four blocks leave.
constexpr int blocks_for_target(int wanted, [[maybe_unused]] int packet_elements) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  if (packet_elements == 8 && wanted > 3) return 3;
#endif
  return wanted;
}

template <class Update, class KernelFormats, int kResidentBlocks, class Table>
__global__ void __launch_bounds__(kThreads,
                                  (blocks_for_target(kResidentBlocks,
                                                     packet_elements<Update, KernelFormats>())))
    update_kernel(FUSED_GRID_CONSTANT(Table) table) {
  const auto& entry = table.entry_of(blockIdx.x);
  const Formats formats = KernelFormats::of(table.formats);
  const OptionalState optional = entry.optional_or_none();

  // One thread computes the coefficients, since most cards have few units for double.
  __shared__ Update shared;
  __shared__ bool skipped;
  if (threadIdx.x == 0) {
    const Settings& settings = table.settings[entry.settings];
    shared = Update::at(settings, formats, entry.step_count(), optional.average_count, entry.fresh,
                        entry.rule_state_or_none());
    skipped = settings.skips_step();
  }
  __syncthreads();
  if (skipped) return;

  constexpr int kElements = packet_elements<Update, KernelFormats>();
  const Update update = shared;
  const int64_t begin = table.begin_of(blockIdx.x, entry);
  const int size = table.size_from(begin, entry);
  // Threads find the scales of codes by shuffles, so then a whole warp runs while its first does.
  const int in_warp = is_coded(formats.state) ? threadIdx.x % kWarp * kElements : 0;
  for (int at = threadIdx.x * kElements; at - in_warp < size; at += kThreads * kElements) {
    update_packet<KernelFormats>(update, formats, entry.arrays, optional, {begin, at, size - at});
  }
}

}  // namespace fused::cuda
