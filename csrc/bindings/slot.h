// One parameter's task, and the reading of its state.
#pragma once

#include <array>
#include <memory>

#include "bindings/algorithm.h"
#include "bindings/shards.h"
#include "bindings/view.h"

namespace fused::bindings {

// It holds every tensor that the task points into: another thread may drop them while this one
// does not hold the GIL.
class Slot {
 public:
  explicit Slot(py::object group) : group(std::move(group)) { task.fresh = false; }

  // Completes the task, if a kernel can update these tensors in place.
  bool read(const Algorithm& algorithm, const GroupSettings& group_settings, const Shards& shards,
            const View& weights, const View& gradient, py::handle state);

  py::object group, param, grad, wrapper;
  Task task;
  const GroupSettings* settings = nullptr;  // null while the slot is pending

 private:
  struct Additions {
    OptionalState optional = {};
    py::object master_bits, average, average_count;
    std::array<py::object, kMaxState> scales;
  };

  bool read_state(const Algorithm& algorithm, const Shards& shards, const View& weights,
                  py::handle state);

  py::object count_;
  std::array<py::object, kMaxState> buffers_;
  std::unique_ptr<Additions> additions_;
};

}  // namespace fused::bindings
