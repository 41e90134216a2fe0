// The squares of the gradients. The parts do not depend on the number of threads.
#include <numeric>

#include "cpu/instruction_set.h"
#include "cpu/partition.h"

namespace fused::cpu {
namespace {

double squares_between(const Gradient& gradient, int64_t begin, int64_t end) {
  const int bytes = bytes_of(gradient.format);
  const char* data = static_cast<const char*>(gradient.data) + begin * bytes;
  const int64_t whole = (end - begin) / kBlock * kBlock, rest = end - begin - whole;
  double sum = kernels().sum_of_squares({data, whole, gradient.format});
  if (rest != 0) {
    alignas(64) char padded[kBlock * sizeof(double)];
    memcpy(memset(padded, 0, kBlock * bytes), data + whole * bytes, rest * bytes);
    sum += kernels().sum_of_squares({padded, kBlock, gradient.format});
  }
  return sum;
}

}  // namespace

void add_squares(std::span<const Gradient> gradients, double* total, int threads) {
  const Partition partition(gradients);
  const int64_t used = partition.grains(kNormParts);
  double parts[kNormParts];
  std::fill_n(parts, used, 0.0);
  partition.for_each(used, threads,
                     [&](int64_t part, const Gradient& gradient, int64_t begin, int64_t end) {
                       parts[part] += squares_between(gradient, begin, end);
                     });
  *total = std::accumulate(parts, parts + used, *total);
}

}  // namespace fused::cpu
