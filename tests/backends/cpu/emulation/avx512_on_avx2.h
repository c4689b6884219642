// Included before the kernels, this lets an AVX2 processor run their code for AVX-512 and VNNI. SIMDe implements the
// intrinsics. Those that it lacks or only approximates are written here, after the pseudocode in Intel's guide.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

inline __m512i model_cvtepu8_epi32(__m128i bytes) {
  return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(_mm256_cvtepu8_epi32(bytes)),
                                 _mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8)), 1);
}
#define _mm512_cvtepu8_epi32 model_cvtepu8_epi32

inline __m256i model_cvtepi32_epi16(__m512i words) { return __m256i(__builtin_convertvector(__v16si(words), __v16hi)); }
#define _mm512_cvtepi32_epi16 model_cvtepi32_epi16

template <int kRounding>
inline __m256i model_cvtps_ph(__m512 values) {
  const simde__m512_private halves = simde__m512_to_private(values);
  return _mm256_set_m128i(_mm256_cvtps_ph(halves.m256[1], kRounding), _mm256_cvtps_ph(halves.m256[0], kRounding));
}
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(values, rounding) model_cvtps_ph<rounding>(values)

// Two fused steps, the high halves first, which read and write subnormal numbers as zero. SIMDe's keeps them.
inline __m512 model_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const unsigned control = _mm_getcsr();
  _mm_setcsr((control & ~_MM_ROUND_MASK) | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  asm volatile("" : "+m"(sum));
  sum = simde_mm512_fmadd_ps(__m512(__v16su(a) & 0xFFFF0000), __m512(__v16su(b) & 0xFFFF0000), sum);
  sum = simde_mm512_fmadd_ps(__m512(__v16su(a) << 16), __m512(__v16su(b) << 16), sum);
  asm volatile("" : "+m"(sum));
  _mm_setcsr(control);
  return sum;
}
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps model_dpbf16_ps

// The kernels' `asm` is empty, and only pins values in registers, of which there is none that wide.
#define asm(...)
