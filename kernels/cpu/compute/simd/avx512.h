// AVX-512 with VNNI. vector.h says what each name must do.
#pragma once

constexpr Index kLanes = 16;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }

INLINE Vec load_f16(const void* p) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p));
}

INLINE void store_f16(void* p, Vec v) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

using Halves = std::uint16_t __attribute__((vector_size(32)));

INLINE Halves load_signed_bytes(const void* p) {
  return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p));
}

INLINE Ints load_u16(const void* p) {
  return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p));
}

INLINE Ints look_up_window(Ints table, Ints places) {
  return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
}

// VNNI multiplies unsigned by signed bytes, so weights are stored with 128 added.
constexpr int kInt8Zero = 128;

INLINE Ints load_quad(const void* p) {
  std::int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return quad + Ints{};
}

INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

INLINE Ints dot_short(Ints sums, Ints w, Ints x) { return dot_int8(sums, w, x); }
INLINE Ints short_sums(Ints first, Ints second) { return first + second; }
INLINE Ints total_short(Ints sums) { return sums; }

INLINE Ints low_bytes_times_128(Ints v) {
  return (Ints)_mm512_maddubs_epi16(_mm512_set1_epi16(128), (__m512i)v);
}

INLINE Ints look_up_bytes(const std::uint8_t* table, Ints places) {
  const __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return (Ints)_mm512_shuffle_epi8(repeated, (__m512i)places);
}
