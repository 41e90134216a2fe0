// Launches. Ours run on the host. Torch's are machine code for a GPU, and cannot run.
#include <stdexcept>

#include "runtime/internal.h"

namespace stand_in {

thread_local bool dry_run = false;
Stream (*torch_stream)() = nullptr;

void launch(const std::string& name, Stream stream, std::vector<const void*> addresses,
            Work kernel) {
  if (stream != torch_stream() || (!is_default(stream) && stream->device != current_device())) {
    throw std::runtime_error("Stand-in: a launch is not on torch's stream for the current device");
  }
  run(name, stream, [addresses, kernel] { with_memory_open(addresses, kernel); });
}

}  // namespace stand_in

using namespace stand_in;

namespace {

// An operator that the router has missed would leave its result unwritten. An error code would not
// do, since torch does not check after every launch.
cudaError_t skip_torch_kernel() {
  if (dry_run) return cudaSuccess;
  throw std::runtime_error("Stand-in: this CUDA kernel of torch's has no route in operators.py");
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return skip_torch_kernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return skip_torch_kernel();
}

// nvcc turns <<<...>>> into a call of this, and launches only if it returns 0.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) {
  skip_torch_kernel();
  return 1;
}

}  // extern "C"
