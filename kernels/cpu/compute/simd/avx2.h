// AVX2 with FMA and F16C. vector.h says what each name must do.
#pragma once

constexpr Index kLanes = 8;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// Spelled out, since a tile fills all 16 registers and the compiler would otherwise spill some.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

INLINE Vec load_f16(const void* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }

INLINE void store_f16(void* p, Vec v) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_u16(const void* p) {
  return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
}

INLINE Ints look_up_window(Ints table, Ints places) {
  return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}

// The byte product saturates on full-range int8, so both sides are widened to 16 bits.
using Int8Operand = std::int16_t;
constexpr int kInt8Zero = 0;

INLINE Ints load_int8(const void* p) {
  return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p));
}

INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  sum += (Ints)_mm256_madd_epi16((__m256i)w, (__m256i)x);
  // Left free, the compiler regroups integer sums into trees that do not fit in the registers.
  asm("" : "+x"(sum));
  return sum;
}

// A group fits in 16 bits: 16 products of at most 15 * 127 go to each half of a lane.
INLINE Ints dot_int4(Ints sum, Ints w, Ints x) {
  sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
  asm("" : "+x"(sum));
  return sum;
}

INLINE Ints total_int4(Ints sum) {
  return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
}

INLINE Ints low_bytes_times_128(Ints v) {
  return (Ints)_mm256_maddubs_epi16(_mm256_set1_epi16(128), (__m256i)v);
}

INLINE Ints look_up_bytes(const std::uint8_t* table, Ints places) {
  const __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Ints)_mm256_shuffle_epi8(repeated, (__m256i)places);
}
