// The kernels for any processor: SSE2 on x86-64, NEON on Arm.
#include "cpu/kernels.h"

namespace fused::cpu {
namespace {

struct Baseline {
  template <auto kLoop, class... Arguments>
  [[gnu::noinline, gnu::flatten]] static auto run(Arguments... arguments)
      -> decltype(kLoop(arguments...)) {
    return kLoop(arguments...);
  }

  static void widen_float16(const uint16_t* from, float* to) {
    for (int i = 0; i < kBlock; ++i) to[i] = Float16::load(from[i]);
  }

  static void narrow_float16(const float* from, uint16_t* to) {
    for (int i = 0; i < kBlock; ++i) to[i] = static_cast<uint16_t>(Float16::nearest(from[i]));
  }
};

}  // namespace

const InstructionSet kBaseline = {"baseline", KernelsFor<Baseline>::update,
                                  KernelsFor<Baseline>::squares};

}  // namespace fused::cpu
