// The squares of the gradients. The partial sums do not depend on the number of threads.
#include <numeric>

#include "cpu/instruction_set.h"
#include "cpu/partition.h"

namespace fused::cpu {
namespace {

double squares_of_span(const Gradient& gradient, int64_t begin, bool in_double) {
  const int bytes = bytes_of(gradient.format);
  const char* data = static_cast<const char*>(gradient.data) + begin * bytes;
  const int64_t size = std::min(gradient.size - begin, kNormSpan), rest = size % kBlock;
  double sum = kernels().sum_of_squares({data, size - rest, gradient.format}, in_double);
  if (rest != 0) {
    alignas(64) char padded[kBlock * sizeof(double)];
    memcpy(memset(padded, 0, kBlock * bytes), data + (size - rest) * bytes, rest * bytes);
    sum += kernels().sum_of_squares({padded, kBlock, gradient.format}, in_double);
  }
  return sum;
}

}  // namespace

void add_squares(std::span<const Gradient> gradients, bool in_double, double* total, int threads) {
  const Partition partition(gradients);
  const int64_t chunks = partition.worthwhile_chunks(kNormParts);
  double parts[kNormParts];
  std::fill_n(parts, chunks, 0.0);
  // A span belongs to the chunk in which it starts.
  const auto add = [&](int64_t chunk, const Gradient& gradient, int64_t begin, int64_t end) {
    for (int64_t at = (begin + kNormSpan - 1) / kNormSpan * kNormSpan; at < end; at += kNormSpan)
      parts[chunk] += squares_of_span(gradient, at, in_double);
  };
  partition.for_each(chunks, threads, add);
  *total = std::accumulate(parts, parts + chunks, *total);
}

}  // namespace fused::cpu
