// Takes the place of the CPU back end, so that tensors on the CPU go through the CUDA source.
// Each has an allocation of its own, so AddressSanitizer sees where it ends.
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>

#include "cpu/instruction_set.h"
#include "cpu/step.h"
#include "cuda/step.h"

static std::atomic<long> launches = 0;

extern "C" [[gnu::visibility("default")]] long launches_so_far() { return launches; }

void submit(const Launch& launch) {
  ++launches;
  run_grid(launch.config, launch.thread);
}

namespace fused::cpu {

void step(Tasks tasks, Passes passes, int) { cuda::step(tasks, passes, nullptr); }

void convert(const Conversion& conversion, int) { cuda::convert(conversion, nullptr); }

void add_squares(std::span<const Gradient> gradients, bool in_double, double* total, int) {
  std::vector<double> parts(kNormParts);
  cuda::add_squares(gradients, in_double, parts.data(), nullptr);
  for (const double part : parts) *total += part;
}

std::string instruction_set() { return "cuda-on-host"; }
std::vector<std::string> instruction_sets() { return {instruction_set()}; }

void use_instruction_set(const std::string& name) {
  if (name != instruction_set()) throw std::invalid_argument(name);
}

}  // namespace fused::cpu
