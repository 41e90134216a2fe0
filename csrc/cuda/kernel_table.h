// The formats that have a CUDA kernel of their own, and the rules that have it.
//
// Each pair of a row and a rule is compiled for every target. So a new rule gets the rows for every
// rule, and joins another only where a measurement asks for it. All rows give the same bits as the
// generic ones.
#pragma once

#include <bit>

#include "core/dispatch.h"

namespace fused::cuda {

// The two numbers are the blocks that should fit on a multiprocessor, for a rule with up to two
// buffers and for one with three. More blocks hide more latency, but cap a thread's registers: at
// 128 for two, 80 for three and 64 for four. scripts/check_spills.py shows whether those suffice.
template <class RowFormats, int kBlocks, int kBlocksWithThreeBuffers, class RowRules>
struct Row {
  using KernelFormats = RowFormats;
  using Rules = RowRules;

  static constexpr int resident_blocks(StateSet kept) {
    return std::popcount(kept) < 3 ? kBlocks : kBlocksWithThreeBuffers;
  }
};

// clang-format off
using Kernels = KernelTable<
    //        parameter          state              option        blocks rules
    Row<Fixed<Format::kFloat32,  Format::kFloat32>,               4, 3,  EveryRule>,
    Row<Fixed<Format::kBfloat16, Format::kBfloat16>,              4, 3,  EveryRule>,
    Row<Fixed<Format::kFloat64,  Format::kFloat64>,               2, 2,  Only<Adam, Rmsprop, Sgd>>,
    Row<Fixed<Format::kFloat16,  Format::kFloat32>,               4, 3,  Only<Adam, Rmsprop, Sgd>>,
    Row<Fixed<Format::kFloat32,  Format::kFloat32,  kAverage>,    3, 3,  Only<Adam, Sgd>>,
    Row<Fixed<Format::kBfloat16, Format::kBfloat16, kMasterBits>, 3, 3,  Only<Adam, Sgd>>,
    Row<Fixed<Format::kBfloat16, Format::kFloat32,  kMasterBits>, 3, 3,  Only<Adam, Sgd>>,
    Row<Fixed<Format::kBfloat16, Format::kSigned8,  kMasterBits>, 3, 2,  Only<Adam, Sgd>>,
    Row<Fixed<Format::kBfloat16, Format::kSigned8>,               3, 2,  Only<Adam, Sgd>>,
    Row<Fixed<Format::kFloat32,  Format::kSigned8>,               3, 2,  Only<Adam, Sgd>>,
    Row<Generic<float>,                                           2, 1,  EveryRule>,
    Row<Generic<double>,                                          1, 1,  EveryRule>>;
// clang-format on

}  // namespace fused::cuda
