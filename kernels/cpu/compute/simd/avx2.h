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

using Halves = std::uint16_t __attribute__((vector_size(16)));

INLINE Halves load_signed_bytes(const void* p) {
  return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)p));
}

INLINE Ints load_u16(const void* p) {
  return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
}

INLINE Ints look_up_window(Ints table, Ints places) {
  return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}

// The product of bytes is of unsigned by signed ones, so weights are stored with 128 added. It adds
// up each pair in 16 bits, and would saturate on a pair of activations beyond ±128.
constexpr int kInt8Zero = 128;

INLINE Ints load_quad(const void* p) {
  std::int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return quad + Ints{};
}

INLINE Ints total_short(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  sum += total_short((Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)x));
  // Left free, the compiler regroups integer sums into trees that do not fit in the registers.
  asm("" : "+x"(sum));
  return sum;
}

// These sums wrap around, which does no harm to one that ends within 16 bits.
INLINE Ints dot_short(Ints sums, Ints w, Ints x) {
  sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
  asm("" : "+x"(sums));
  return sums;
}

INLINE Ints short_sums(Ints first, Ints second) { return (first & 0xffff) | second << 16; }

INLINE Ints low_bytes_times_128(Ints v) {
  return (Ints)_mm256_maddubs_epi16(_mm256_set1_epi16(128), (__m256i)v);
}

INLINE Ints look_up_bytes(const std::uint8_t* table, Ints places) {
  const __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Ints)_mm256_shuffle_epi8(repeated, (__m256i)places);
}
