// What to tell the user when a launch fails.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace fused::cuda {

inline std::string launch_failure(cudaError_t error) {
  const std::string cause = cudaGetErrorString(error);
  const std::string failure = "fused_optim could not launch its CUDA kernel: " + cause + ".";
  switch (error) {
    // Only a running kernel causes these, and every later call returns them again.
    case cudaErrorAssert:
    case cudaErrorECCUncorrectable:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
      return "CUDA error: " + cause +
             ". It comes from an earlier kernel, which CUDA reports only now. Run again with "
             "CUDA_LAUNCH_BLOCKING=1 to find that kernel.";
    // These mean that the build does not suit the card or the driver.
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorInsufficientDriver:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorInvalidKernelImage:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorNotSupported:
    case cudaErrorUnsupportedPtxVersion:
      return failure +
             " It needs compute capability 7.0 and driver 530 or newer, and `python -m "
             "fused_optim` "
             "shows what it was built for.";
    default: return failure;
  }
}

}  // namespace fused::cuda
