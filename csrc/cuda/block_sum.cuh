#pragma once

#include "cuda/launch.cuh"

namespace fused::cuda {

// All threads of a block call this together, and thread 0 gets the sum, added in a fixed order.
__device__ __forceinline__ double sum_over_block(double sum) {
  for (int lane = 1; lane < kWarp; lane *= 2) sum += __shfl_xor_sync(~0u, sum, lane);

  __shared__ double of_warps[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += of_warps[warp];
  }
  __syncthreads();  // before a later call overwrites of_warps
  return sum;
}

}  // namespace fused::cuda
