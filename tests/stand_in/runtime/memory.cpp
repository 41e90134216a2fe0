// Device memory is one file in RAM, mapped twice. Its device addresses are closed outside a launch,
// so host code that reads one crashes, as with a real card. Copies go through the other mapping.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "runtime/internal.h"

namespace stand_in {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kSpan = size_t{16} << 30;  // of one device's addresses, with room for holes
constexpr size_t kPoisonedBytes = 2 << 20;  // more would make unused memory resident

// The sizes of allocations, by their first address.
using Allocations = std::map<char*, size_t, std::less<>>;

// Null unless one of them holds the address.
const Allocations::value_type* holder(const Allocations& allocations, const void* address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const auto& before = *--after;
  return address < before.first + before.second ? &before : nullptr;
}

struct Memory {
  Memory() {
    if (ftruncate(file, kDevices * kSpan) != 0 || device == MAP_FAILED || host == MAP_FAILED) {
      perror("The stand-in could not map its memory");
      abort();
    }
  }

  char* map(int protection) const {
    return static_cast<char*>(mmap(nullptr, kDevices * kSpan, protection, MAP_SHARED, file, 0));
  }

  size_t offset_of(const void* address) const { return static_cast<const char*>(address) - device; }

  char* first_fit(int index, size_t size) const {
    char* begin = device + index * kSpan;
    for (auto next = live.lower_bound(begin); next != live.end() && next->first < begin + size;
         ++next) {
      begin = next->first + next->second;
    }
    return begin;
  }

  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  char* const device = map(PROT_NONE);
  char* const host = map(PROT_READ | PROT_WRITE);
  Allocations live, pinned;
  size_t used[kDevices] = {};
};

Memory& memory() { return immortal<Memory>(); }
bool is_on_host(const void* address) { return host_view(address) == address; }
size_t whole_pages(size_t size) { return (size + kPage - 1) / kPage * kPage; }

}  // namespace

void* host_view(const void* address) {
  const size_t offset = memory().offset_of(address);
  return offset < kDevices * kSpan ? memory().host + offset : const_cast<void*>(address);
}

int device_of(const void* address) {
  const auto held = lock();
  return holder(memory().live, address) ? memory().offset_of(address) / kSpan : kNoDevice;
}

// To open a whole device would take time in proportion to all the memory in use.
void with_memory_open(const std::vector<const void*>& addresses, const Work& work) {
  const auto held = lock();
  Allocations opened;
  for (const void* address : addresses) {
    if (const auto* allocation = holder(memory().live, address)) opened.insert(*allocation);
  }
  for (const auto& [begin, size] : opened) mprotect(begin, size, PROT_READ | PROT_WRITE);
  work();
  for (const auto& [begin, size] : opened) mprotect(begin, size, PROT_NONE);
}

Snapshot save_memory() {
  Snapshot snapshot;
  for (const auto& [address, size] : memory().live) {
    char* const bytes = static_cast<char*>(host_view(address));
    snapshot[bytes].assign(bytes, size);
  }
  return snapshot;
}

void restore_memory(const Snapshot& snapshot) {
  for (const auto& [address, bytes] : snapshot) bytes.copy(address, bytes.size());
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kDeviceBytes;
  *free = kDeviceBytes - memory().used[current_device()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  const auto held = lock();
  if (capture_forbids_allocation()) return invalidate_capture(cudaErrorStreamCaptureUnsupported);
  size = whole_pages(size);
  size_t& used = memory().used[current_device()];
  if (used + size > kDeviceBytes) return fail(cudaErrorMemoryAllocation);
  create_context();
  char* const begin = memory().first_fit(current_device(), size);
  memory().live[begin] = size;
  used += size;
  memset(host_view(begin), 0xff, std::min(size, kPoisonedBytes));  // NaN in every float format
  *address = begin;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const auto held = lock();
  create_context();
  if (address == nullptr) return cudaSuccess;
  const auto freed = memory().live.extract(static_cast<char*>(address));
  if (!freed) return fail(cudaErrorInvalidValue);
  const size_t offset = memory().offset_of(address);
  fallocate(memory().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, freed.mapped());
  memory().used[offset / kSpan] -= freed.mapped();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  const auto held = lock();
  *address = aligned_alloc(kPage, whole_pages(size));
  memory().pinned[static_cast<char*>(*address)] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  const auto held = lock();
  memory().pinned.erase(static_cast<char*>(address));
  free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const auto held = lock();
  *attributes = {};
  if (holder(memory().pinned, address)) attributes->type = cudaMemoryTypeHost;
  if (const int device = device_of(address); device != kNoDevice) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = device;
    attributes->devicePointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (dry_run && !is_on_host(to)) return cudaSuccess;
  const char* kind = is_on_host(to) ? "DtoH" : is_on_host(from) ? "HtoD" : "DtoD";
  run(std::string("Memcpy ") + kind, stream,
      [=] { memmove(host_view(to), host_view(from), size); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemsetAsync(void* address, int byte, size_t size, cudaStream_t stream) {
  if (!dry_run) run("Memset", stream, [=] { memset(host_view(address), byte, size); });
  return cudaSuccess;
}

}  // extern "C"
