// The one description of a parameter's state. The walk of a step reads it, and so do allocation,
// checkpoints and `explain`, through fused_optim/_state/spec.py.
#pragma once

#include "bindings/algorithm.h"

namespace fused::bindings {

// A smaller tensor keeps 16-bit state: it saves little, and is often a sensitive bias or norm.
inline constexpr int64_t kLeastCodedSize = 4096;

enum class Role { kCount, kScalar, kBuffer, kMasterBits, kAverageCount, kAverage };

struct StateEntry {
  const py::object& key;
  Role role;
  int index;       // among the rule's scalars or buffers
  Format format;   // of an array, which has the parameter's shape; kOther for one number
  bool is_in_use;  // a checkpoint may still hold an entry that has been switched off
  Start start = {};
};

// `size` is that of this rank's shard.
inline Formats formats_for(Format param, bool is_complex, int64_t size, const GroupStorage& group) {
  const Options& options = group.options;
  Format state = default_state_of(param);
  if (options.state_format && group.kept != 0 && !is_complex) state = *options.state_format;
  if (is_coded(state) && size < kLeastCodedSize) state = Format::kBfloat16;
  return {.param = param,
          .grad = param,
          .state = state,
          .master = options.master_weights && param == Format::kBfloat16,
          .averaged = options.ema_decay.has_value()};
}

// Calls visit(entry) for each entry in turn, for as long as that returns true.
template <class Visit>
[[gnu::always_inline]] inline bool for_each_entry(const Algorithm& algorithm, StateSet kept,
                                                  Formats formats, Visit visit) {
  constexpr Format kNumber = Format::kOther;
  // Stochastic rounding needs a count even where the replaced class keeps none.
  if (!visit(StateEntry{torch->step, Role::kCount, 0, kNumber,
                        algorithm.counts || formats.needs_noise()}))
    return false;
  int index = 0;
  for (const auto& [key, name] : algorithm.scalars) {
    if (!visit(StateEntry{name, Role::kScalar, index++, kNumber, true, key.start})) return false;
  }
  index = 0;
  for (const auto& [key, name, only_with] : algorithm.buffers) {
    const Format format = is_coded(formats.state) ? key.narrowest_among(kept) : formats.state;
    if (!visit(StateEntry{name, Role::kBuffer, index, format, contains(kept, index), key.start}))
      return false;
    ++index;
  }
  return visit(StateEntry{torch->master_bits, Role::kMasterBits, 0, Format::kInt16,
                          formats.master}) &&
         visit(StateEntry{torch->ema_step, Role::kAverageCount, 0, kNumber, formats.averaged}) &&
         visit(StateEntry{torch->ema, Role::kAverage, 0, formats.real(), formats.averaged});
}

}  // namespace fused::bindings
