// The squares of the gradients. Each block of threads owns one part of the sum and adds to it in a
// fixed order, so the norm repeats bit for bit.
#include "cuda/block_sum.cuh"
#include "cuda/launch.cuh"
#include "cuda/operand.cuh"
#include "cuda/step.h"
#include "cuda/table.h"

namespace fused::cuda {
namespace {

constexpr int kLoads = 4;  // in flight, for each thread

template <Format kFormat>
constexpr int kElementsOf = kPacketBytes / bytes_of(kFormat);

// Most cards have few units for double, so a thread's sum is tried in float first.
template <Format kFormat>
__device__ __forceinline__ double thread_squares(const void* data, int64_t begin, int size,
                                                 bool in_double) {
  using Real = std::conditional_t<kFormat == Format::kFloat64, double, float>;
  constexpr int kElements = kElementsOf<kFormat>;
  Operand<Real, kElements> packets[kLoads];
  FUSED_UNROLL
  for (int k = 0; k < kLoads; ++k) {
    const int at = (k * kThreads + threadIdx.x) * kElements;
    packets[k] = {kFormat, data};
    packets[k].load({begin, at, size - at});
  }
  const auto squares = [&](auto sum) {
    FUSED_UNROLL
    for (int k = 0; k < kLoads; ++k) {
      Real values[kElements];
      packets[k].decode(values);
      FUSED_UNROLL
      for (int i = 0; i < kElements; ++i) sum += decltype(sum)(values[i]) * values[i];
    }
    return sum;
  };
  if (kFormat != Format::kFloat64 && !in_double) {
    if (const auto sum = static_cast<float>(squares(Real(0))); is_accurate(sum)) return sum;
    bool all_zero = true;  // common in an embedding's unused rows
    FUSED_UNROLL
    for (int k = 0; k < kLoads; ++k) all_zero &= packets[k].is_zero();
    if (all_zero) return 0;
  }
  return squares(0.0);
}

template <Format kFormat>
__global__ void __launch_bounds__(kThreads) norm_kernel(FUSED_GRID_CONSTANT(NormTable) table) {
  double sum = 0;
  for (uint32_t block = blockIdx.x; block < table.blocks; block += kNormParts) {
    const GradientEntry& entry = table.entry_of(block);
    const int64_t begin = table.begin_of(block, entry);
    sum +=
        thread_squares<kFormat>(entry.data, begin, table.size_from(begin, entry), table.in_double);
  }
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) table.parts[blockIdx.x] += sum;
}

template <Format kFormat>
size_t launch_norm(std::span<const Gradient* const> batch, bool in_double, double* parts,
                   cudaStream_t stream) {
  NormTable table = {};
  table.size = static_cast<int>(std::min<size_t>(batch.size(), NormTable::kCapacity));
  for (int i = 0; i < table.size; ++i) table.entries[i] = {batch[i]->data, batch[i]->size, 0};
  table.block_elements = kLoads * kThreads * kElementsOf<kFormat>;
  table.blocks = table.assign_blocks();
  table.in_double = in_double;
  table.parts = parts;
  launch(norm_kernel<kFormat>, table, std::min<uint32_t>(table.blocks, kNormParts), stream);
  return table.size;
}

}  // namespace

void add_squares(std::span<const Gradient> gradients, bool in_double, double* parts,
                 void* stream_handle) {
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  launch_by_key(gradients, &Gradient::format, [&](std::span<const Gradient* const> batch) {
    switch (batch.front()->format) {
      case Format::kFloat64: return launch_norm<Format::kFloat64>(batch, in_double, parts, stream);
      case Format::kBfloat16:
        return launch_norm<Format::kBfloat16>(batch, in_double, parts, stream);
      case Format::kFloat16: return launch_norm<Format::kFloat16>(batch, in_double, parts, stream);
      default: return launch_norm<Format::kFloat32>(batch, in_double, parts, stream);
    }
  });
}

}  // namespace fused::cuda
