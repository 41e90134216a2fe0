#include "bindings/work_list.h"

#include "bindings/devices.h"
#include "bindings/groups.h"
#include "bindings/prefetch.h"

namespace fused::bindings {

WorkList::WorkList(const Algorithm& algorithm, py::handle groups, py::handle state, Scaling scaling,
                   py::handle only)
    : algorithm_(algorithm), scaling_(std::move(scaling)) {
  DictCursor states(state);
  const auto take = [&](const py::object& group, bool differentiable, py::handle param,
                        size_t group_index, size_t index) {
    const py::object grad = torch->grad_of(param);
    if (grad.is_none()) return states.skip_if_next(param);
    Slot& slot = slots_.emplace_back(group);
    if (!differentiable && read(param, grad, states.find_next(param), false, slot)) return;
    if (pending_.empty() || pending_.back().group != group_index) algorithm_.check(group);
    pending_.push_back({slots_.size() - 1, group_index, index});
  };

  if (!only.is_none()) {
    slots_.reserve(py::len(only));
    for_each_item(only, [&](py::handle place, size_t) {
      const auto [group_index, index] = place.cast<std::pair<size_t, size_t>>();
      const py::object group = groups[py::int_(group_index)],
                       param = params_of(group)[py::int_(index)];
      take(group, is_on(group, torch->differentiable), param, group_index, index);
    });
    return;
  }
  size_t params = 0;
  for_each_item(groups, [&](py::handle group, size_t) { params += py::len(params_of(group)); });
  slots_.reserve(params);
  StatePrefetcher prefetcher(state);
  for_each_item(groups, [&](const py::object& group, size_t group_index) {
    const bool differentiable = is_on(group, torch->differentiable);
    for_each_item(params_of(group), [&](py::handle param, size_t index) {
      prefetcher.before_each_param();
      take(group, differentiable, param, group_index, index);
    });
  });
}

bool WorkList::fill(size_t slot, py::handle param, py::handle grad, py::handle state, bool fresh) {
  slots_.at(slot).task.fresh = fresh;
  return read(param, grad, state, true, slots_[slot]);
}

bool WorkList::read(py::handle param, py::handle grad, py::handle state, bool vetted, Slot& slot) {
  const Shards shards(param, vetted);
  if (shards.are_wrapped()) slot.wrapper = py::reinterpret_borrow<py::object>(param);
  slot.param = shards.part(py::reinterpret_borrow<py::object>(param));
  slot.grad = shards.part(py::reinterpret_borrow<py::object>(grad));
  View weights, gradient;
  if (!weights.read(slot.param) || !has_kernels(weights.device())) return false;
  const GroupSettings& settings = settings_for(slot.group, weights.device());
  if (algorithm_.takes_sparse && !torch->is_strided(grad)) return false;
  return gradient.read(slot.grad) &&
         slot.read(algorithm_, settings, shards, weights, gradient, state);
}

const GroupSettings& WorkList::settings_for(py::handle group, dlpack::Device device) {
  if (settings_.empty() || !settings_.front().group.is(group) ||
      settings_.front().device != device) {
    settings_.push_front(algorithm_.read(group, device, scaling_));
  }
  return settings_.front();
}

void WorkList::release(size_t slot) { slots_.at(slot) = Slot({}); }

void WorkList::run(size_t begin, size_t end) {
  if (begin > end || end > slots_.size()) throw py::index_error("no such slots");
  const std::span<Slot> slots(slots_.data() + begin, end - begin);

  DeviceTasks tasks(slots.size());
  py::list params;
  for (const Slot& slot : slots) {
    if (slot.settings == nullptr) continue;
    tasks.add(slot.task, slot.settings->device, slot.settings->bars_capture);
    params.append(slot.param);
    if (slot.wrapper) params.append(slot.wrapper);
  }
  tasks.run();
  // So that autograd rejects a graph that saved the old weights.
  checked(PyObject_CallOneArg(torch->increment_version.ptr(), params.ptr()));
}

}  // namespace fused::bindings
