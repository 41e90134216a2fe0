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

// On the host a kernel could read any memory. So each word of its argument that points outside the
// current device's allocations is made to fault when it is used. To refuse the launch would be
// wrong, since padding often holds an old address.
void spoil_foreign_addresses(std::span<std::byte> argument) {
  for (size_t at = 0; at + sizeof(uintptr_t) <= argument.size(); at += sizeof(uintptr_t)) {
    uintptr_t word;
    memcpy(&word, &argument[at], sizeof word);
    const bool looks_like_address = word >> 40 != 0 && word >> 48 == 0;
    if (!looks_like_address) continue;
    const int device = stand_in::device_of(reinterpret_cast<void*>(word));
    if (device == stand_in::current_device() || !is_mapped(word)) continue;
    word |= uintptr_t{1} << 55;
    memcpy(&argument[at], &word, sizeof word);
  }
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
  spoil_foreign_addresses(launch.argument);
  stand_in::launch(location_of(launch.kernel), launch.config.stream,
                   [config = launch.config, thread = launch.thread] { run_grid(config, thread); });
}
