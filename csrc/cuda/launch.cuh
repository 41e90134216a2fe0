// What every kernel and every launch shares.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <span>
#include <stdexcept>
#include <vector>

#include "cuda/errors.h"

// Threads read such an argument in place. Otherwise each could get a copy in local memory.
#ifdef __CUDACC__
#define FUSED_GRID_CONSTANT(Type) const __grid_constant__ Type
#endif

namespace fused::cuda {

inline constexpr int kThreads = 256, kWarp = 32;

template <class Kernel, class Table>
void launch(Kernel kernel, const Table& table, uint32_t blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, table);
  if (error != cudaSuccess) throw std::runtime_error(launch_failure(error));
}

// Calls launch_some(batch) with batches of items that are not empty and have equal keys. It must
// return how many of the batch it has launched, and is then called with the rest.
template <class Item, class Key, class LaunchSome>
void launch_by_key(std::span<const Item> items, Key Item::* key, const LaunchSome& launch_some) {
  std::vector<const Item*> waiting;
  waiting.reserve(items.size());
  for (const Item& item : items) {
    if (item.size != 0) waiting.push_back(&item);
  }
  for (auto begin = waiting.begin(); begin != waiting.end();) {
    const auto same = [&, first = *begin](const Item* item) { return item->*key == first->*key; };
    const auto end = std::stable_partition(begin, waiting.end(), same);
    while (begin != end) begin += launch_some(std::span<const Item* const>(begin, end));
  }
}

}  // namespace fused::cuda
