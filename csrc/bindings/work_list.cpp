#include "bindings/work_list.h"

#include "bindings/devices.h"
#include "bindings/groups.h"

namespace fused::bindings {

WorkList::WorkList(const Algorithm& algorithm, py::handle groups, py::handle state, Scaling scaling,
                   py::handle only)
    : algorithm_(algorithm), scaling_(std::move(scaling)) {
  DictCursor states(state);
  const auto take = [&](const py::object& group, py::handle param, size_t group_index,
                        size_t index) {
    const py::object grad = torch->grad_of(param);
    if (grad.is_none()) return states.skip_if_next(param);
    Slot& slot = slots_.emplace_back(group);
    const Obstacle* obstacle = read(param, grad, states.find_next(param), slot);
    if (obstacle == nullptr) return;
    if (pending_.empty() || pending_.back().group != group_index) algorithm_.check(group);
    pending_.push_back({slots_.size() - 1, group_index, index, obstacle});
  };

  if (!only.is_none()) {
    slots_.reserve(py::len(only));
    for_each_item(only, [&](py::handle place, size_t) {
      const auto [group_index, index] = place.cast<std::pair<size_t, size_t>>();
      const py::object group = groups[py::int_(group_index)],
                       param = params_of(group)[py::int_(index)];
      take(group, param, group_index, index);
    });
    return;
  }
  size_t params = 0;
  for_each_item(groups, [&](py::handle group, size_t) { params += py::len(params_of(group)); });
  slots_.reserve(params);
  for_each_item(groups, [&](const py::object& group, size_t group_index) {
    for_each_item(params_of(group),
                  [&](py::handle param, size_t index) { take(group, param, group_index, index); });
  });
}

const Obstacle* WorkList::fill(size_t slot, py::handle param, py::handle grad, py::handle state,
                               bool fresh) {
  slots_.at(slot).task.fresh = fresh;
  return read(param, grad, state, slots_[slot]);
}

const Obstacle* WorkList::read(py::handle param, py::handle grad, py::handle state, Slot& slot) {
  if (!storage_group_.is(slot.group)) {
    storage_ = algorithm_.storage_of(slot.group);
    storage_group_ = slot.group;
  }
  const Obstacle* obstacle = slot.read(algorithm_, storage_, param, grad, state);
  // Also for a pending slot, so that a bad setting is refused before anything is written.
  if (!has_kernels(slot.device)) return obstacle;
  if (settings_.empty() || !settings_.front().group.is(slot.group) ||
      settings_.front().device != slot.device) {
    settings_.push_front(algorithm_.read(slot.group, storage_.options, slot.device, scaling_));
  }
  if (obstacle == nullptr) {
    slot.settings = &settings_.front();
    slot.task.settings = &slot.settings->settings;
  }
  return obstacle;
}

void WorkList::release(size_t slot) { slots_.at(slot) = Slot({}); }

void WorkList::run(size_t begin, size_t end) {
  if (begin > end || end > slots_.size()) throw py::index_error("no such slots");
  const std::span<Slot> slots(slots_.data() + begin, end - begin);

  DeviceTasks tasks(slots.size(), algorithm_.sums);
  py::list params;
  for (const Slot& slot : slots) {
    if (slot.settings == nullptr) continue;
    tasks.add(slot.task, slot.settings->device, slot.settings->bars_capture, slot.dtensor);
    params.append(slot.param);
    if (slot.dtensor) params.append(slot.dtensor);
  }
  tasks.run();
  // So that autograd rejects a graph that saved the old weights.
  checked(PyObject_CallOneArg(torch->increment_version.ptr(), params.ptr()));
}

}  // namespace fused::bindings
