// What Python asks about a parameter outside a step.
#pragma once

#include "bindings/slot.h"

namespace fused::bindings {

// For each entry of the state: its key, role, dtype and whether it is in use, and then how it
// starts. `dtype` is that of the parameter's real numbers.
inline py::list describe_state(const Algorithm& algorithm, py::handle group, py::handle dtype,
                               bool is_complex, int64_t size) {
  const GroupStorage storage = algorithm.storage_of(group);
  const Formats formats = formats_for(torch->format_of(dtype), is_complex, size, storage);
  py::list entries;
  for_each_entry(algorithm, storage.kept, formats, [&](const StateEntry& entry) {
    const auto [from, value, setting] = entry.start;
    entries.append(py::make_tuple(entry.key, entry.role, torch->dtype_of(entry.format),
                                  entry.is_in_use, from, value, setting));
    return true;
  });
  return entries;
}

inline const Obstacle* obstacle_to(const Algorithm& algorithm, py::handle group, py::handle param,
                                   py::handle grad, py::handle state) {
  return Slot({}).read(algorithm, algorithm.storage_of(group), param, grad, state);
}

}  // namespace fused::bindings
