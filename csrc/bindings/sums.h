// The memory of a rule's sums, and their way across ranks.
#pragma once

#include "bindings/view.h"

namespace fused::bindings {

class Sums {
 public:
  // Points each task at its sums. Torch's allocator keeps them valid for the current stream.
  Sums(Tasks tasks, int sums_per_task, dlpack::Device device)
      : shape_(py::make_tuple(tasks.size(), sums_per_task)) {
    totals_ = static_cast<int64_t>(tasks.size()) * sums_per_task;
    int64_t size = totals_;
    for (const Task& task : tasks) size += spans_in(task.size) * sums_per_task;
    memory_ = torch->empty(size, py::arg("dtype") = torch->dtype_of(Format::kFloat64),
                           py::arg("device") = name_of(device));
    View view;
    if (!view.read(memory_))
      throw std::runtime_error("fused_optim cannot reach the memory for its sums");
    double *total = static_cast<double*>(view.data()), *partial = total + totals_;
    for (const Task& task : tasks) {
      task.rule_state->sums = std::exchange(total, total + sums_per_task);
      task.rule_state->partial_sums =
          std::exchange(partial, partial + spans_in(task.size) * sums_per_task);
    }
  }

  // `dtensors` has each task's DTensor, or None.
  void add_across_ranks(const py::list& dtensors) const {
    torch->add_across_ranks(memory_[py::slice(0, totals_, 1)].attr("view")(shape_), dtensors);
  }

 private:
  py::tuple shape_;
  int64_t totals_;
  py::object memory_;
};

}  // namespace fused::bindings
