// Any little-endian CPU, through the compiler's generic vectors. vector.h says what each name
// must do.
#pragma once

constexpr Index kLanes = 4;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

#ifdef __FP_FAST_FMAF

INLINE Vec fma(Vec a, Vec b, Vec c) {
  UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

#else

// A product of floats is exact as a double. The sum is rounded to whichever neighbouring double is
// odd, which is never halfway between two floats, so rounding it again gives the nearest float.
NOINLINE __attribute__((const)) Vec fma_by_odd_rounding(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kLanes; ++i) {
    const double product = double(a[i]) * b[i], sum = product + c[i];
    const double taken = sum - product, error = (product - (sum - taken)) + (c[i] - taken);
    std::uint64_t bits = __builtin_bit_cast(std::uint64_t, sum);
    if (error > 0 || error < 0) bits = (bits - ((error < 0) != (sum < 0))) | 1;
    c[i] = float(__builtin_bit_cast(double, bits));
  }
  return c;
}

#ifdef __SSE2__

// Rounding to the nearest double first is harmless, unless it lands halfway between two floats.
// The low 29 bits show that, except for a subnormal result.
INLINE Vec fma(Vec a, Vec b, Vec c) {
  using Words = std::uint32_t __attribute__((vector_size(16)));
  const auto upper = [](Vec v) { return _mm_cvtps_pd((Vec)_mm_shuffle_epi32((__m128i)v, 0xee)); };
  const __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  const __m128d high = upper(a) * upper(b) + upper(c);
  const Vec sum = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  const Ints halfway = (Words)_mm_shuffle_ps((Vec)low, (Vec)high, 0x88) << 3 == 0x80000000;
  const Ints tiny = (Ints)(0x80000000 - ((Words)sum << 1)) > 0x7effffff;  // 0 < |sum| <= 2^-126
  if (__builtin_expect(_mm_movemask_ps((Vec)(halfway | tiny)), 0)) {
    return fma_by_odd_rounding(a, b, c);
  }
  return sum;
}

#else

INLINE Vec fma(Vec a, Vec b, Vec c) { return fma_by_odd_rounding(a, b, c); }

#endif  // __SSE2__
#endif  // __FP_FAST_FMAF

INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }

using Halves = std::uint16_t __attribute__((vector_size(8)));

INLINE Halves load_signed_bytes(const void* p) {
  std::int8_t __attribute__((vector_size(4))) bytes;
  __builtin_memcpy(&bytes, p, sizeof bytes);
  return __builtin_convertvector(bytes, Halves);
}

INLINE Ints load_u16(const void* p) {
  std::uint16_t h[kLanes];
  __builtin_memcpy(h, p, sizeof h);
  return Ints{h[0], h[1], h[2], h[3]};
}

INLINE Vec load_f16(const void* p) {
  const Ints half = load_u16(p), size = half & 0x7fff;
  const Ints normal = (size << 13) + (112 << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Vec) * 0x1p-24f);
  const Ints bits = size < 0x400 ? subnormal : size >= 0x7c00 ? normal | 0x7f800000 : normal;
  return half > 0x7fff ? -(Vec)bits : (Vec)bits;
}

INLINE void store_f16(void* p, Vec v) {
  const Ints size = (Ints)v & 0x7fffffff;
  const Ints normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Ints subnormal = (Ints)((Vec)size + 0.5f) - 0x3f000000;
  const Ints bits = size > 0x7f800000 ? 0x7e00 : size < (113 << 23) ? subnormal : normal;
  const Ints half = bits | (((Ints)v >> 16) & 0x8000);
  const Halves halves = __builtin_convertvector(half, Halves);
  __builtin_memcpy(p, &halves, sizeof halves);
}

// Not every CPU can shuffle bytes by a variable, so the entries are worked out.
INLINE Ints look_up_window(Ints table, Ints places) {
  return ((places & 0x07070707) + (table[0] & 0xff) * 0x01010101) | (places & 0x08080808) << 4;
}

constexpr int kInt8Zero = 0;

INLINE Ints load_quad(const void* p) {
  std::int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return quad + Ints{};
}

// Two products of at most 128 * 127 fit in 16 bits. Longer sums may wrap around on their way.
INLINE Ints dot_short(Ints sums, Ints w, Ints x) {
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  using Wrapping = std::uint16_t __attribute__((vector_size(16)));
  const auto even = [](Ints v) { return (Shorts)v << 8 >> 8; };
  const auto odd = [](Ints v) { return (Shorts)v >> 8; };
  return (Ints)((Wrapping)sums + (Wrapping)(even(w) * even(x) + odd(w) * odd(x)));
}

INLINE Ints short_sums(Ints first, Ints second) { return (first & 0xffff) | second << 16; }
INLINE Ints total_short(Ints sums) { return (sums << 16 >> 16) + (sums >> 16); }
INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  return sum + total_short(dot_short(Ints{}, w, x));
}

INLINE Ints low_bytes_times_128(Ints v) {
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  return (Ints)((Shorts)v << 8 >> 1);
}

// A call for each vector keeps this out of the unrolled tiles, where it would take much room.
NOINLINE Ints look_up_bytes(const std::uint8_t* table, Ints places) {
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  Bytes found = (Bytes)places;
  UNROLL for (int i = 0; i < 16; ++i) found[i] = table[found[i]];
  return (Ints)found;
}
