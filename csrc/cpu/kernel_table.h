// The formats that have a CPU kernel of their own, and the rules that have it.
//
// Each pair of a row and a rule is compiled for three instruction sets. So a new rule gets the rows
// for every rule, and joins another only where a measurement asks for it. All rows give the same
// bits as the generic ones.
#pragma once

#include "core/dispatch.h"

namespace fused::cpu {

enum Loop {
  kInPlace,  // in_place_loop.h
  kPairs,    // pair_loop.h
  kMixed,    // mixed_loop.h
};

template <class RowFormats, Loop kRowLoop, class RowRules>
struct Row {
  using KernelFormats = RowFormats;
  using Rules = RowRules;
  static constexpr Loop kLoop = kRowLoop;
};

// clang-format off
using Kernels = KernelTable<
    //        parameter          state              option        loop      rules
    Row<Fixed<Format::kFloat32,  Format::kFloat32>,               kInPlace, EveryRule>,
    Row<Fixed<Format::kBfloat16, Format::kBfloat16>,              kPairs,   EveryRule>,
    Row<Fixed<Format::kFloat32,  Format::kFloat32,  kAverage>,    kInPlace, EveryRule>,
    Row<Fixed<Format::kFloat64,  Format::kFloat64>,               kInPlace, Only<Adam, Rmsprop, Sgd>>,
    Row<Fixed<Format::kFloat16,  Format::kFloat32>,               kMixed,   Only<Adam, Rmsprop, Sgd>>,
    Row<Fixed<Format::kFloat16,  Format::kBfloat16>,              kMixed,   Only<Adam>>,
    Row<Fixed<Format::kBfloat16, Format::kBfloat16, kMasterBits>, kPairs,   Only<Adam, Sgd>>,
    Row<Fixed<Format::kBfloat16, Format::kSigned8,  kMasterBits>, kPairs,   Only<Adam, Sgd>>,
    Row<Fixed<Format::kBfloat16, Format::kSigned8>,               kPairs,   Only<Adam, Sgd>>,
    Row<Fixed<Format::kFloat32,  Format::kSigned8>,               kMixed,   Only<Adam, Sgd>>,
    Row<Generic<float>,                                           kMixed,   EveryRule>,
    Row<Generic<double>,                                          kMixed,   EveryRule>>;
// clang-format on

}  // namespace fused::cpu
