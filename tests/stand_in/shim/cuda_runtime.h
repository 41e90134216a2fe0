// Stands in for CUDA's header, so that the real kernels and launch code compile for the host.
// It catches mistakes of indexing, alignment and packing. It says nothing of a real device.
#pragma once

#include <functional>
#include <memory>
#include <span>

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time
#define __builtin_assume(condition)

// A __grid_constant__ argument is one object that all threads read, as through a reference.
#define FUSED_GRID_CONSTANT(Type) const Type&

struct dim3 {
  dim3() = default;
  explicit dim3(unsigned size) : x(size) {}
  unsigned x = 1;
};

// Aligned as on the device, so that UBSan reports the accesses that would fault there.
struct alignas(8) [[gnu::may_alias]] uint2 {
  unsigned x, y;
};

struct alignas(16) [[gnu::may_alias]] uint4 {
  unsigned x, y, z, w;
};

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();

// Returns what the thread `threadIdx.x ^ lane` passes.
double exchange_in_warp(double value, int lane);

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane) {
  return static_cast<T>(exchange_in_warp(value, lane));
}

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }

using cudaStream_t = struct CUstream_st*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorAssert,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorECCUncorrectable,
  cudaErrorHardwareStackError,
  cudaErrorIllegalAddress,
  cudaErrorIllegalInstruction,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidAddressSpace,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDeviceFunction,
  cudaErrorInvalidKernelImage,
  cudaErrorInvalidPc,
  cudaErrorLaunchFailure,
  cudaErrorLaunchTimeout,
  cudaErrorMisalignedAddress,
  cudaErrorNoKernelImageForDevice,
  cudaErrorNotSupported,
  cudaErrorUnsupportedPtxVersion
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

struct Launch {
  cudaLaunchConfig_t config;
  const void* kernel;
  std::span<std::byte> argument;
  std::function<void()> thread;  // owns the argument, so that a graph can keep it
};

// Defined by on_device.cpp or by as_cpu_back_end.cpp. Both end in run_grid.
void submit(const Launch& launch);
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

inline constexpr unsigned kMaxThreadsPerBlock = 1024;

template <class Argument>
[[gnu::noinline]] cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                                                 void (*kernel)(const Argument&),
                                                 const Argument& argument) {
  static_assert(sizeof argument <= 32764);
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (blocks == 0 || blocks >> 31 || threads == 0 || threads > kMaxThreadsPerBlock) {
    return cudaErrorInvalidConfiguration;
  }
  const auto copy = std::make_shared<Argument>(argument);
  submit({*config, reinterpret_cast<const void*>(kernel),
          std::as_writable_bytes(std::span(copy.get(), 1)), [kernel, copy] { kernel(*copy); }});
  return cudaSuccess;
}
