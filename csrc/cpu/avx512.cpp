#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/kernels.h"

namespace fused::cpu {
namespace {

struct Avx512 {
  template <auto kLoop, class... Arguments>
  [[gnu::noinline, gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] static auto
  run(Arguments... arguments) -> decltype(kLoop(arguments...)) {
    return kLoop(arguments...);
  }

  // These convert 16 at a time, because a 512-bit load of two 256-bit stores would stall. They take
  // the masked forms only because GCC 12 warns falsely of the plain ones.
  static constexpr __mmask16 kAll = 0xffff;

  [[gnu::target("avx512f")]] static void widen_float16(const uint16_t* from, float* to) {
    for (int i = 0; i < kBlock; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
      _mm512_store_ps(to + i, _mm512_maskz_cvtph_ps(kAll, halves));
    }
  }

  [[gnu::target("avx512f")]] static void narrow_float16(const float* from, uint16_t* to) {
    for (int i = 0; i < kBlock; i += 16) {
      const __m256i halves =
          _mm512_maskz_cvtps_ph(kAll, _mm512_load_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), halves);
    }
  }
};

}  // namespace

const InstructionSet kAvx512 = {"avx512", KernelsFor<Avx512>::update, KernelsFor<Avx512>::squares};

}  // namespace fused::cpu

#endif
