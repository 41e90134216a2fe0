// The entry points of one instruction set, `Isa`.
//
// `Isa::run` inlines a loop into a function whose attribute picks the set. With a compiler flag
// instead, the linker could choose an AVX copy of some shared inline function, which would break
// older processors. `Isa` also converts float16, since the vectorisers never use F16C.
#pragma once

#include "cpu/in_place_loop.h"
#include "cpu/instruction_set.h"
#include "cpu/kernel_table.h"
#include "cpu/mixed_loop.h"
#include "cpu/pair_loop.h"
#include "cpu/reduce_loop.h"
#include "cpu/squares.h"

namespace fused::cpu {

template <class Update>
FUSED_INLINE Update update_for(const Task& task, LastUpdate& last, bool has_sums = true) {
  Update update;
  static_assert(sizeof update <= sizeof last.bytes);
  if (last.suits(task)) {
    memcpy(&update, last.bytes, sizeof update);
  } else {
    update = Update::at(*task.settings, task.kind.formats, task.count, task.optional->average_count,
                        task.fresh, task.rule_state, has_sums);
    memcpy(last.bytes, &update, sizeof update);
    last.made_for = &task;
  }
  return update;
}

template <class Isa, class Update, class KernelFormats, Loop kLoop>
FUSED_INLINE void update_slice(const Task* task, const Slice* slice, LastUpdate* last) {
  const Update update = update_for<Update>(*task, *last);
  const auto& [arrays, optional, first, size] = *slice;
  if constexpr (kLoop == kInPlace) {
    in_place_loop(update, arrays, optional.average, size);
  } else if constexpr (kLoop == kPairs) {
    pair_loop<KernelFormats::of()>(update, arrays, optional, first, size);
  } else {
    constexpr bool kIsFixed = KernelFormats::kIsFixed;
    const Formats formats = KernelFormats::of(task->kind.formats);
    if constexpr (kIsFixed) {
      if (update.is_common_case())
        return mixed_loop<Isa, true>(update.as_common_case(), formats, arrays, optional, first,
                                     size);
    }
    mixed_loop<Isa, kIsFixed>(update, formats, arrays, optional, first, size);
  }
}

template <class Isa, class Update, class KernelFormats>
FUSED_INLINE void reduce_slice(const Task* task, const Slice* slice, int64_t elements,
                               LastUpdate* last, double* sums) {
  reduce_loop<Isa, KernelFormats::kIsFixed>(update_for<Update>(*task, *last, false),
                                            KernelFormats::of(task->kind.formats), slice->arrays,
                                            slice->optional, elements, sums);
}

template <class Isa>
struct KernelsFor {
  using Kernel = UpdateKernel;

  template <class Update, class Row>
  static UpdateKernel kernel() {
    // The in-place loop finds the average at run time, so rows that differ in it share their code.
    using KernelFormats = std::conditional_t<Row::kLoop == kInPlace, Generic<typename Update::Real>,
                                             typename Row::KernelFormats>;
    const bool has_blocks = Row::kLoop == kMixed || is_coded(Row::KernelFormats::of({}).state);
    UpdateKernel kernel = {
        .run = Isa::template run<update_slice<Isa, Update, KernelFormats, Row::kLoop>, const Task*,
                                 const Slice*, LastUpdate*>,
        .granule = has_blocks ? kBlock : kTile,
        .reduce = nullptr};
    if constexpr (Update::kSums != 0) {
      kernel.reduce = Isa::template run<reduce_slice<Isa, Update, typename Row::KernelFormats>,
                                        const Task*, const Slice*, int64_t, LastUpdate*, double*>;
    }
    return kernel;
  }

  static UpdateKernel update(Kind kind) { return Kernels::find<KernelsFor>(kind); }

  static double squares(Gradient gradient, bool in_double) {
    if (gradient.format == Format::kFloat64)
      return Isa::template run<sum_of_squares<Isa, double>>(gradient);
    if (gradient.format == Format::kBfloat16 && !in_double)
      return Isa::template run<sum_of_bfloat16_squares<Isa>>(gradient);
    return Isa::template run<sum_of_squares<Isa, float>>(gradient);
  }
};

}  // namespace fused::cpu
