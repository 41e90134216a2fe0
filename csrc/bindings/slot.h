// One parameter's task, or the obstacle to it.
#pragma once

#include <array>
#include <memory>

#include "bindings/obstacle.h"
#include "bindings/shards.h"
#include "bindings/state_spec.h"
#include "bindings/view.h"

namespace fused::bindings {

// It holds every tensor that the task points into: another thread may drop them while this one
// does not hold the GIL.
class Slot {
 public:
  explicit Slot(py::object group) : group(std::move(group)) { task.fresh = false; }

  // Fills in all of the task but its settings. Returns null if a kernel can update these tensors in
  // place. A slot that has read a DTensor may read staged copies of its shards later.
  const Obstacle* read(const Algorithm& algorithm, const GroupStorage& storage,
                       py::handle whole_param, py::handle whole_grad, py::handle state);

  py::object group, param, grad;
  py::object dtensor;  // the parameter, if `param` is its shard
  Task task;
  dlpack::Device device = {};               // zero unless it is one that has kernels
  const GroupSettings* settings = nullptr;  // null while the slot is pending

 private:
  // What only some tasks have.
  struct Rare {
    OptionalState optional = {};
    RuleState rule_state = {};
    py::object master_bits, average, average_count;
    std::array<py::object, kMaxState> scales;
    std::array<py::object, kMaxScalars> scalars;
  };

  const Obstacle* read_state(const Algorithm& algorithm, const Sharding& sharding,
                             const View& weights, py::handle state);
  Shape whole_shape() const;

  py::object count_;
  std::array<py::object, kMaxState> buffers_;
  std::unique_ptr<Rare> rare_;
};

}  // namespace fused::bindings
