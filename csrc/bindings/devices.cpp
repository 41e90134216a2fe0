#include "bindings/devices.h"

#include "bindings/sums.h"
#include "core/overlap.h"
#include "cpu/step.h"
#include "cuda/step.h"

namespace fused::bindings {
namespace {

constexpr bool kBuiltWithCuda = sizeof(FUSED_CUDA_TARGETS) > 1;

// Calls run() with a GPU current.
template <class Run>
void on_gpu(dlpack::Device device, Run run) {
  const py::object previous = torch->exchange_device(device.device_id);
  try {
    run();
  } catch (...) {
    torch->restore_device(previous);
    throw;
  }
  torch->restore_device(previous);
}

// Calls on_cpu(threads) or on_cuda(stream), without the GIL.
template <class OnCpu, class OnCuda>
void run_on(dlpack::Device device, OnCpu on_cpu, OnCuda on_cuda) {
  if (device.device_type == dlpack::kCpu) {
    const int threads = py::cast<int>(torch->get_num_threads());
    const py::gil_scoped_release release;
    return on_cpu(threads);
  }
  on_gpu(device, [&] {
    void* stream = nullptr;
    if (torch->dlpack->current_work_stream(device.device_type, device.device_id, &stream) != 0) {
      throw py::error_already_set();
    }
    const py::gil_scoped_release release;
    if constexpr (kBuiltWithCuda) on_cuda(stream);
  });
}

}  // namespace

bool has_kernels(dlpack::Device device) {
  return device.device_type == dlpack::kCpu ||
         (device.device_type == dlpack::kCuda && kBuiltWithCuda);
}

void DeviceTasks::add(const Task& task, dlpack::Device device, const char* bars_capture,
                      py::handle dtensor) {
  auto queue = std::ranges::find(queues_, device, &Queue::device);
  if (queue == queues_.end()) {
    queue = queues_.insert(queue, {device, {}, {}});
    queue->tasks.reserve(expected_);
  }
  queue->tasks.push_back(task);
  if (sums_ != 0) queue->dtensors.push_back(dtensor ? dtensor : Py_None);
  if (bars_capture != nullptr) bars_capture_ = bars_capture;
}

void DeviceTasks::run() const {
  for (const Queue& queue : queues_) {
    if (bars_capture_ == nullptr || queue.device.device_type != dlpack::kCuda) continue;
    on_gpu(queue.device, [&] {
      if (!is_true(torch->is_capturing())) return;
      throw std::runtime_error(std::string("Attempting CUDA graph capture of step(), but ") +
                               bars_capture_ + ".");
    });
  }
  for (const Queue& queue : queues_) {
    in_disjoint_parts(queue.tasks, [&](Tasks part) { run_disjoint(queue, part); });
  }
}

void DeviceTasks::run_disjoint(const Queue& queue, Tasks tasks) const {
  const auto run = [&](Passes passes) {
    run_on(
        queue.device, [&](int threads) { cpu::step(tasks, passes, threads); },
        [&](auto stream) { cuda::step(tasks, passes, stream); });
  };
  if (sums_ == 0) return run(Passes::kAll);
  const Sums sums(tasks, sums_, queue.device);
  const auto dtensors =
      std::span(queue.dtensors).subspan(tasks.data() - queue.tasks.data(), tasks.size());
  if (std::ranges::all_of(dtensors, &py::handle::is_none)) return run(Passes::kAll);
  run(Passes::kUpToSums);
  py::list listed;
  for (const py::handle dtensor : dtensors) listed.append(dtensor);
  sums.add_across_ranks(listed);
  run(Passes::kAfterSums);
}

void convert_on(dlpack::Device device, const Conversion& conversion) {
  run_on(
      device, [&](int threads) { cpu::convert(conversion, threads); },
      [&](auto stream) { cuda::convert(conversion, stream); });
}

void add_squares_on(dlpack::Device device, std::span<const Gradient> gradients, bool in_double,
                    double* parts) {
  run_on(
      device, [&](int threads) { cpu::add_squares(gradients, in_double, parts, threads); },
      [&](auto stream) { cuda::add_squares(gradients, in_double, parts, stream); });
}

}  // namespace fused::bindings
