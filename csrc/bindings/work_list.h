// Turns an optimizer's groups and state into tasks. Nothing is kept between steps, so no address
// can go stale, and nothing is written until all has been read.
#pragma once

#include <forward_list>
#include <vector>

#include "bindings/algorithm.h"
#include "bindings/slot.h"

namespace fused::bindings {

class WorkList {
 public:
  // Makes one slot for each parameter that has a gradient. The slot is pending where a kernel
  // cannot take the tensors as they are, and Python then decides what to do. `only` is None,
  // or names the parameters to take, each as (group, index in it).
  WorkList(const Algorithm& algorithm, py::handle groups, py::handle state, Scaling scaling,
           py::handle only);

  WorkList(WorkList&&) = default;

  struct Pending {
    size_t slot, group, param;
    const Obstacle* obstacle;
  };

  const std::vector<Pending>& pending() const { return pending_; }
  size_t size() const { return slots_.size(); }

  // Null, or the obstacle that leaves the slot pending.
  const Obstacle* fill(size_t slot, py::handle param, py::handle grad, py::handle state,
                       bool fresh);

  // Runs the filled slots in this range.
  void run(size_t begin, size_t end);

  // Lets go of a slot's tensors.
  void release(size_t slot);

 private:
  const Obstacle* read(py::handle param, py::handle grad, py::handle state, Slot& slot);

  const Algorithm& algorithm_;
  Scaling scaling_;
  py::object storage_group_;  // the group that `storage_` was read from
  GroupStorage storage_ = {};
  std::forward_list<GroupSettings> settings_;
  std::vector<Slot> slots_;
  std::vector<Pending> pending_;
};

}  // namespace fused::bindings
