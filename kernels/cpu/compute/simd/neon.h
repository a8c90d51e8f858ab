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

INLINE Ints load_u16(const void* p) {
  return (Ints)vmovl_u16(vreinterpret_u16_u8(vld1_u8((const std::uint8_t*)p)));
}

INLINE Ints look_up_window(Ints table, Ints places) {
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)places);
}

using Int8Operand = std::int8_t;
constexpr int kInt8Zero = 0;

INLINE Ints load_int8(const void* p) { return (Ints)vld1q_s8((const std::int8_t*)p); }

INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sum, a, b);
#else
  // Two products of at most 128 * 127 fit in 16 bits.
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
}

INLINE Ints dot_int4(Ints sum, Ints w, Ints x) { return dot_int8(sum, w, x); }
INLINE Ints total_int4(Ints sum) { return sum; }

INLINE Ints low_bytes_times_128(Ints v) { return (Ints)((int16x8_t)v << 8 >> 1); }

INLINE Ints look_up_bytes(const std::uint8_t* table, Ints places) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)places);
}
