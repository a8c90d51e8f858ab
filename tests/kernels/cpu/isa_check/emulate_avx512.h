// Sends every intrinsic of compute/simd/avx512.h to SIMDe. One that is missing fails to compile.
#include <immintrin.h>
#include <simde/x86/avx512.h>

#undef _mm512_cvtps_ph
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

// SIMDe 0.7 lacks the conversions, which are their 256-bit forms on each half.
template <class To, class HalfTo, class From, class HalfFrom>
static inline To by_halves(From from, HalfTo (*convert)(HalfFrom)) {
  HalfFrom in[2];
  __builtin_memcpy(in, &from, sizeof in);
  const HalfTo out[2] = {convert(in[0]), convert(in[1])};
  To to;
  __builtin_memcpy(&to, out, sizeof to);
  return to;
}

#pragma GCC diagnostic ignored "-Wignored-attributes"
#define _mm512_cvtph_ps(v) \
  by_halves<__m512>(       \
      v, +[](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(v, mode) \
  by_halves<__m256i>(            \
      v, +[](__m256 h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_cvtepu16_epi32(v) \
  by_halves<__m512i>(            \
      v, +[](__m128i h) { return _mm256_cvtepu16_epi32(h); })
