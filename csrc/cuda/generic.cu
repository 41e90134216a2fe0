#include "cuda/launchers.cuh"

namespace fused::cuda {

size_t launch_generic(Batch batch, cudaStream_t stream) {
  return Kernels::find<Launchers<false>>(batch.front()->kind)(batch, stream);
}

}  // namespace fused::cuda
