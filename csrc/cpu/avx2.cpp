#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/kernels.h"

namespace fused::cpu {
namespace {

struct Avx2 {
  template <auto kLoop, class... Arguments>
  [[gnu::noinline, gnu::flatten, gnu::target("avx2,f16c")]] static auto run(Arguments... arguments)
      -> decltype(kLoop(arguments...)) {
    return kLoop(arguments...);
  }

  [[gnu::target("f16c")]] static void widen_float16(const uint16_t* from, float* to) {
    for (int i = 0; i < kBlock; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_store_ps(to + i, _mm256_cvtph_ps(halves));
    }
  }

  [[gnu::target("f16c")]] static void narrow_float16(const float* from, uint16_t* to) {
    for (int i = 0; i < kBlock; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_load_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
  }
};

}  // namespace

const InstructionSet kAvx2 = {"avx2", KernelsFor<Avx2>::update, KernelsFor<Avx2>::squares};

}  // namespace fused::cpu

#endif
