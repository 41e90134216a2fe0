// The entry points of one instruction set, `Isa`. Its `run` has an attribute that picks the set,
// and inlines a loop. A compiler flag would let the linker choose a wide copy of some shared
// inline function, and so break older processors. `Isa` also converts float16, since compilers
// do not reach for those instructions when they vectorise.
#pragma once

#include "core/dispatch.h"
#include "cpu/in_place_loop.h"
#include "cpu/instruction_set.h"
#include "cpu/mixed_loop.h"
#include "cpu/pair_loop.h"
#include "cpu/squares.h"

namespace fused::cpu {

// Formats for which only the CPU needs a loop of their own: what `master_weights` gives by itself,
// and float16 on as few bytes as torch moves.
inline constexpr Formats kMaster16 = {Format::kBfloat16, Format::kBfloat16, Format::kBfloat16,
                                      true};
inline constexpr Formats kLeanFloat16 = {Format::kFloat16, Format::kFloat16, Format::kBfloat16};

template <class Isa, class Update>
FUSED_INLINE void lean_float16_loop(const Update* update, const Slice* slice) {
  const auto& [arrays, optional, first, size] = *slice;
  mixed_loop<Isa, true>(update->as_common_case(), kLeanFloat16, arrays, optional, first, size);
}

template <class Isa, class Update, Variant kVariant>
FUSED_INLINE void update_slice(const Task* task, const Slice* slice, LastUpdate* last) {
  const Formats formats = task->kind.formats;
  Update update;
  static_assert(sizeof update <= sizeof last->bytes);
  if (last->suits(*task)) {
    memcpy(&update, last->bytes, sizeof update);
  } else {
    update = Update::at(*task->settings, formats, task->count, task->optional->average_count,
                        task->fresh);
    memcpy(last->bytes, &update, sizeof update);
    last->made_for = task;
  }
  const auto& [arrays, optional, first, size] = *slice;
  if constexpr (kVariant == kPlainBfloat16 || kVariant == kMaster8 || kVariant == kCoded16) {
    pair_loop<formats_of(kVariant)>(update, arrays, optional, first, size);
  } else if constexpr (granule_of(kVariant) == kTile) {
    in_place_loop(update, arrays, optional.average, size);
  } else if constexpr (kVariant < kAny32) {
    if (update.is_common_case())
      return mixed_loop<Isa, true>(update.as_common_case(), formats_of(kVariant), arrays, optional,
                                   first, size);
    mixed_loop<Isa, true>(update, formats_of(kVariant), arrays, optional, first, size);
  } else {
    if constexpr (kVariant == kAny32) {
      if (formats == kMaster16) return pair_loop<kMaster16>(update, arrays, optional, first, size);
      // Inlined, it would slow the loop below.
      if (formats == kLeanFloat16 && update.is_common_case()) {
        const Update copy = update;
        return Isa::template run<lean_float16_loop<Isa, Update>>(&copy, slice);
      }
    }
    mixed_loop<Isa, false>(update, formats, arrays, optional, first, size);
  }
}

template <class Isa>
struct KernelsFor {
  template <class Update, Variant kVariant>
  static constexpr UpdateKernel* of() {
    constexpr Variant kLoop = kVariant == kAveraged32 ? kPlain32 : kVariant;
    return Isa::template run<update_slice<Isa, Update, kLoop>, const Task*, const Slice*,
                             LastUpdate*>;
  }

  static UpdateKernel* update(Kind kind) {
    static constexpr KernelTable<UpdateKernel, KernelsFor> kTable;
    return kTable[kind];
  }

  static double squares(Gradient gradient, bool in_double) {
    if (gradient.format == Format::kFloat64)
      return Isa::template run<sum_of_squares<Isa, double>>(gradient);
    if (gradient.format == Format::kBfloat16 && !in_double)
      return Isa::template run<sum_of_bfloat16_squares<Isa>>(gradient);
    return Isa::template run<sum_of_squares<Isa, float>>(gradient);
  }
};

}  // namespace fused::cpu
