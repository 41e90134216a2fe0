#include "cuda/launch.cuh"
#include "cuda/step.h"

namespace fused::cuda {
namespace {

// A thread for each block of 64 elements. It is for checkpoints, so simplicity comes before speed.
__global__ void convert_kernel(FUSED_GRID_CONSTANT(Conversion) conversion) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kBlock;
  if (first < conversion.size) convert_block(conversion, first);
}

}  // namespace

void convert(const Conversion& conversion, void* stream) {
  const auto blocks = static_cast<uint32_t>((blocks_in(conversion.size) + kThreads - 1) / kThreads);
  if (blocks != 0) launch(convert_kernel, conversion, blocks, static_cast<cudaStream_t>(stream));
}

}  // namespace fused::cuda
