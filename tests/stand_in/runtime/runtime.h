// What the runtime offers to the router and to the shim. All work is done as it is queued.
#pragma once

#include <functional>
#include <string>
#include <vector>

struct CUstream_st;

#pragma GCC visibility push(default)
namespace stand_in {

using Stream = CUstream_st*;
using Work = std::function<void()>;

inline constexpr int kDevices = 2, kNoDevice = -1;

int current_device();

// Where the host can read the bytes of a device address. Any other address is returned as it is.
void* host_view(const void* address);

// The device of the live allocation that holds this address, or kNoDevice.
int device_of(const void* address);

bool is_capturing(Stream stream);

// While this is set, the thread's launches and its writes to a device do nothing.
extern thread_local bool dry_run;

// The router sets this, so that a launch can be checked against torch's stream.
extern Stream (*torch_stream)();

// Logs work that has been done, and adds `replay` to the graph if the stream is capturing.
void record(const std::string& name, Stream stream, Work replay);

// Runs and records a kernel. It can reach only the allocations that hold these device addresses.
void launch(const std::string& name, Stream stream, std::vector<const void*> addresses,
            Work kernel);

}  // namespace stand_in
#pragma GCC visibility pop
