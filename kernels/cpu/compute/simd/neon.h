// 64-bit Arm, with or without the dot product extension. vector.h says what each name must do.
#pragma once

constexpr Index kLanes = 4;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }

INLINE Vec load_f16(const void* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const std::uint8_t*)p)));
}

INLINE void store_f16(void* p, Vec v) {
  vst1_u8((std::uint8_t*)p, vreinterpret_u8_f16(vcvt_f16_f32(v)));
}

using Halves = std::uint16_t __attribute__((vector_size(8)));

INLINE Halves load_signed_bytes(const void* p) {
  std::uint32_t bytes;
  __builtin_memcpy(&bytes, p, sizeof bytes);
  return (Halves)vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(bytes))));
}

INLINE Ints load_u16(const void* p) {
  return (Ints)vmovl_u16(vreinterpret_u16_u8(vld1_u8((const std::uint8_t*)p)));
}

INLINE Ints look_up_window(Ints table, Ints places) {
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)places);
}

constexpr int kInt8Zero = 0;

INLINE Ints load_quad(const void* p) {
#ifdef __ARM_FEATURE_DOTPROD
  // The dot product reads only the first lane, so nothing need be copied to the others.
  Ints quad;
  asm("ldr %s0, %1" : "=w"(quad) : "m"(*(const std::int32_t*)p));
  return quad;
#else
  return vld1q_dup_s32((const std::int32_t*)p);
#endif
}

INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_laneq_s32(sum, a, b, 0);
#else
  // Two products of at most 128 * 127 fit in 16 bits.
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
}

INLINE Ints dot_short(Ints sums, Ints w, Ints x) { return dot_int8(sums, w, x); }
INLINE Ints short_sums(Ints first, Ints second) { return first + second; }
INLINE Ints total_short(Ints sums) { return sums; }

INLINE Ints low_bytes_times_128(Ints v) { return (Ints)((int16x8_t)v << 8 >> 1); }

INLINE Ints look_up_bytes(const std::uint8_t* table, Ints places) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)places);
}
