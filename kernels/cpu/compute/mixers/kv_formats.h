// The formats of KV pages: those of vector.h, and two of 8 bits that have no scale.
#pragma once

// The nearest float of 8 bits, with ties to even. What is beyond `largest` becomes that.
template <int kMantissa, int kBias>
INLINE void store_minifloats(void* p, Vec v, float largest) {
  constexpr int kShift = 23 - kMantissa;
  // Adding this leaves the count of subnormal steps in the low bits.
  constexpr float kSubnormalRounder = float(1 << (24 - kBias - kMantissa));
  const Ints size = (Ints)smaller(splat(largest), magnitude(v));
  const Ints rebiased = size - ((127 - kBias) << 23);
  const Ints normal = (rebiased + ((1 << (kShift - 1)) - 1) + ((size >> kShift) & 1)) >> kShift;
  const Ints subnormal = (Ints)((Vec)size + kSubnormalRounder) - (Ints)splat(kSubnormalRounder);
  const Ints code = (size < ((128 - kBias) << 23) ? subnormal : normal) | (((Ints)v >> 24) & 0x80);
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  write(p, __builtin_convertvector(v == v ? code : Ints{} + 0x7f, Bytes));
}

struct E4M3 {
  using Element = std::uint8_t;
  static INLINE void store(void* p, Vec v) { store_minifloats<3, 7>(p, v, 448); }
  // The shift makes an f16 of 1/256 of the value, but for a second copy of the sign at the top of
  // its exponent. That bit must be clear, except in NaN, which alone carries into it.
  static INLINE Vec load(const void* p) {
    const Halves shifted = load_signed_bytes(p) << 7;
    const Halves halves = shifted ^ ((shifted + 0x80) & 0x4000);
    return load_f16(&halves) * 256.0f;
  }
};

// It is the upper half of an f16.
struct E5M2 {
  using Element = std::uint8_t;
  static INLINE void store(void* p, Vec v) { store_minifloats<2, 15>(p, v, 57344); }
  static INLINE Vec load(const void* p) {
    const Halves halves = load_signed_bytes(p) << 8;
    return load_f16(&halves);
  }
};

template <class Body>
INLINE void with_page_format(Format format, Body body) {
  if (format == Format::kFp8) return body(E4M3());
  if (format == Format::kE5M2) return body(E5M2());
  with_float_format(format, body);
}
