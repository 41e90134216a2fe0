// The devices, their contexts, and each thread's last error.
#include <atomic>
#include <cstring>
#include <utility>

#include "runtime/internal.h"

namespace {

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> has_context[stand_in::kDevices];

cudaError_t answer(int* out, int value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

namespace stand_in {

std::unique_lock<std::recursive_mutex> lock() {
  return std::unique_lock(immortal<std::recursive_mutex>());
}

cudaError_t fail(cudaError_t error) { return last_error = error; }
int current_device() { return current; }
void create_context() { has_context[current] = true; }

}  // namespace stand_in

using namespace stand_in;

extern "C" {

// The one function of the driver that torch needs.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, has_context[device]);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = nullptr;
  if (result) *result = cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 0); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice);
  current = device;
  create_context();  // as CUDA does since 12.0
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Stand-in (no GPU)");
  card->major = 8;
  card->totalGlobalMem = kDeviceBytes;
  card->l2CacheSize = 4 << 20;
  card->multiProcessorCount = 4;
  card->warpSize = 32;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  card->maxBlocksPerMultiProcessor = 32;
  card->sharedMemPerBlock = card->sharedMemPerBlockOptin = 48 << 10;
  card->sharedMemPerMultiprocessor = 48 << 10;
  card->regsPerBlock = card->regsPerMultiprocessor = 64 << 10;
  for (int axis = 0; axis < 3; ++axis) {
    card->maxThreadsDim[axis] = 1024;
    card->maxGridSize[axis] = axis == 0 ? INT32_MAX : UINT16_MAX;
  }
  return cudaSuccess;
}

}  // extern "C"
