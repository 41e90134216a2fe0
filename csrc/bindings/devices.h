// Hands tasks to the back end of their device.
#pragma once

#include <vector>

#include "bindings/dlpack.h"
#include "core/norm.h"
#include "core/work.h"

namespace fused::bindings {

bool has_kernels(dlpack::Device device);

void add_squares_on(dlpack::Device device, std::span<const Gradient> gradients, bool in_double,
                    double* parts);

class DeviceTasks {
 public:
  explicit DeviceTasks(size_t expected) : expected_(expected) {}

  void add(const Task& task, dlpack::Device device, const char* bars_capture);

  // The result is that of running each device's tasks one by one, in the order added.
  void run() const;

 private:
  struct Queue {
    dlpack::Device device;
    std::vector<Task> tasks;
  };

  size_t expected_;
  std::vector<Queue> queues_;
  const char* bars_capture_ = nullptr;
};

}  // namespace fused::bindings
