#include "cpu/partition.h"

namespace fused::cpu {

void convert(const Conversion& conversion, int threads) {
  const Partition partition(std::span(&conversion, 1));
  const auto convert_range = [](int64_t, const Conversion& whole, int64_t begin, int64_t end) {
    const Conversion own = whole;  // a copy, which no store can alias
    for (int64_t first = begin; first < end; first += kBlock) convert_block(own, first);
  };
  partition.for_each(partition.worthwhile_chunks(threads), threads, convert_range);
}

}  // namespace fused::cpu
