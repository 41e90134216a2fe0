// Why a kernel cannot take a parameter as it is, and what Python can do about that.
#pragma once

namespace fused::bindings {

enum class Remedy {
  kCompleteState,  // create an entry, or convert it to its format
  kStage,          // run the kernel on dense copies
  kSparse,         // stage the gradient's rows, or use torch's code
  kForeign,        // use torch's code, or stage plain copies on a device that has kernels
  kTorch,          // only torch's code can take it
  kNone
};

struct Obstacle {
  Remedy remedy;
  const char* reason;  // a format string, for `param`, `grad` and the name of a `subclass`
};

// In the order in which they are looked for.
inline constexpr Obstacle kDifferentiable = {Remedy::kTorch, "differentiable=True"};
inline constexpr Obstacle kSubclass = {Remedy::kForeign, "tensor subclass {subclass}"};
inline constexpr Obstacle kOtherDevice = {Remedy::kForeign, "device {param.device.type}"};
inline constexpr Obstacle kOtherLayout = {Remedy::kTorch, "layout {param.layout}"};
inline constexpr Obstacle kOtherDtype = {Remedy::kTorch, "dtype {param.dtype}"};
inline constexpr Obstacle kNotBuilt = {
    Remedy::kNone,
    "it is on a GPU, but fused_optim was built without CUDA. Rebuild it with "
    "`FUSED_OPTIM_CUDA=ON pip install --force-reinstall --no-deps .`"};
inline constexpr Obstacle kFloat16Master = {
    Remedy::kNone,
    "master_weights needs bfloat16: float16 is not half of a float32. Cast the model to bfloat16, "
    "or keep it in float32 and use torch.autocast"};
inline constexpr Obstacle kSparseGrad = {Remedy::kSparse, "sparse gradient"};
inline constexpr Obstacle kNotDense = {Remedy::kStage, "the parameter is not dense"};
inline constexpr Obstacle kGradPlacement = {Remedy::kStage,
                                            "the gradient is placed as {grad.placements}"};
inline constexpr Obstacle kGradDtype = {Remedy::kStage, "the gradient is {grad.dtype}"};
inline constexpr Obstacle kGradLayout = {Remedy::kStage, "the gradient has another layout"};
inline constexpr Obstacle kIncompleteState = {Remedy::kCompleteState, "the state is incomplete"};
inline constexpr Obstacle kStateLayout = {Remedy::kStage, "the state has another layout"};

}  // namespace fused::bindings
