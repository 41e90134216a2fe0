// Sends each launch to the stand-in's runtime.
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "runtime/runtime.h"

namespace {

bool is_mapped(uintptr_t word) {
  unsigned char is_resident;
  return mincore(reinterpret_cast<void*>(word - word % getpagesize()), 1, &is_resident) == 0;
}

// Returns the words of a kernel's argument that point into the current device. On the host a kernel
// could follow any other pointer too, so those are made to fault when used. To refuse the launch
// would be wrong, since padding often holds an old address.
std::vector<const void*> confine_to_device(std::span<std::byte> argument) {
  std::vector<const void*> on_device;
  for (size_t at = 0; at + sizeof(uintptr_t) <= argument.size(); at += sizeof(uintptr_t)) {
    uintptr_t word;
    memcpy(&word, &argument[at], sizeof word);
    const bool looks_like_address = word >> 40 != 0 && word >> 48 == 0;
    if (!looks_like_address) continue;
    const auto* address = reinterpret_cast<const void*>(word);
    if (stand_in::device_of(address) == stand_in::current_device()) {
      on_device.push_back(address);
    } else if (is_mapped(word)) {
      word |= uintptr_t{1} << 55;  // beyond the address space
      memcpy(&argument[at], &word, sizeof word);
    }
  }
  return on_device;
}

// profiler.py looks this up among the library's symbols.
std::string location_of(const void* kernel) {
  Dl_info library;
  dladdr(kernel, &library);
  const auto offset = static_cast<const char*>(kernel) - static_cast<char*>(library.dli_fbase);
  return std::string(library.dli_fname) + '+' + std::to_string(offset);
}

}  // namespace

void submit(const Launch& launch) {
  stand_in::launch(location_of(launch.kernel), launch.config.stream,
                   confine_to_device(launch.argument),
                   [config = launch.config, thread = launch.thread] { run_grid(config, thread); });
}
