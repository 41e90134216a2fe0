// What the files of the runtime share.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "runtime/runtime.h"

struct CUstream_st {
  int device, priority;
  unsigned long long capture = 0;  // the last one that it joined
};

namespace stand_in {

inline constexpr size_t kDeviceBytes = size_t{3} << 30;

// Autograd calls from one thread for each device.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

// Torch frees memory and events in its static destructors, so the runtime's state outlives them.
template <class State>
State& immortal() {
  static State* state = new State;
  return *state;
}

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

void create_context();

// The null, legacy and per-thread streams are the handles 0 to 2.
inline bool is_default(Stream stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

void log(const std::string& name, Stream stream);

// Does the work, and records it.
void run(const std::string& name, Stream stream, Work work);

void with_memory_open(const std::vector<const void*>& addresses, const Work& work);

// The bytes of the live allocations, by their host view.
using Snapshot = std::map<char*, std::string>;
Snapshot save_memory();
void restore_memory(const Snapshot& snapshot);

// The number of the capture under way, or 0.
unsigned long long current_capture();
bool capture_forbids_allocation();
cudaError_t invalidate_capture(cudaError_t error);

}  // namespace stand_in
