// Hands tasks to the back end of their device.
#pragma once

#include <vector>

#include "bindings/dlpack.h"
#include "bindings/objects.h"
#include "core/conversion.h"
#include "core/norm.h"
#include "core/work.h"

namespace fused::bindings {

bool has_kernels(dlpack::Device device);

void add_squares_on(dlpack::Device device, std::span<const Gradient> gradients, bool in_double,
                    double* parts);

void convert_on(dlpack::Device device, const Conversion& conversion);

class DeviceTasks {
 public:
  DeviceTasks(size_t expected, int sums) : expected_(expected), sums_(sums) {}

  // `dtensor` is null unless the task is for its shard.
  void add(const Task& task, dlpack::Device device, const char* bars_capture, py::handle dtensor);

  // The result is that of running each device's tasks one by one, in the order added.
  void run() const;

 private:
  struct Queue {
    dlpack::Device device;
    std::vector<Task> tasks;
    std::vector<py::handle> dtensors;  // one for each task, if the rule has sums
  };

  void run_disjoint(const Queue& queue, Tasks tasks) const;

  size_t expected_;
  int sums_;  // for each task
  std::vector<Queue> queues_;
  const char* bars_capture_ = nullptr;
};

}  // namespace fused::bindings
