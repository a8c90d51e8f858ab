// Vector loads, stores and maths, over the few things that each file in simd/ defines:
//
//   Vec, Ints              kLanes floats or 32-bit integers, with the usual operators
//   fma, add_product       a * b + c, rounded once; the second is for the inner loops of tiles
//   load_f16, store_f16    conversion, to nearest; stored values are within f16's range or NaN
//   load_u16               zero extension
//   load_signed_bytes      kLanes bytes, each with its sign extended to 16 bits, as `Halves`
//   look_up_window         each byte from 0 to 15 picks from its own 16 bytes of a table, whose
//                          entry `i` is entry 0 plus `i % 8`, plus 128 from 8 on
//   low_bytes_times_128    of each 16 bits, the low byte with its sign, times 128
//   look_up_bytes          each byte, from 0 to 15, picks one of a table's 16
//   load_quad              four activations, for every lane of the products below
//   dot_int8               each lane adds the products of four weights, stored with kInt8Zero
//                          added, and four activations, of which each pair is within ±128 together
//   dot_short              the same where each pair's running sum ends within 16 bits. Its sums
//                          start from zero or `short_sums`, and `total_short` gives their value.
//
// docs/kernels.md defines every result, and none may depend on kLanes.
#pragma once

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));

constexpr float kInfinity = __builtin_inff();
constexpr Index kCacheLine = 64;

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Unlike memcpy, this takes no value's address, which would keep a tile's sums out of registers.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T>
INLINE T read(const void* p) {
  return static_cast<const Unaligned<T>*>(p)->value;
}

template <class T>
INLINE void write(void* p, T value) {
  static_cast<Unaligned<T>*>(p)->value = value;
}

template <class V, int kRows, int kColumns>
INLINE void clear(V (&tile)[kRows][kColumns]) {
  UNROLL for (int i = 0; i < kRows * kColumns; ++i) tile[i / kColumns][i % kColumns] = V{};
}

INLINE void fetch(const void* p) { __builtin_prefetch(p, 0, 2); }

// A tile's sums fill the registers, and the compiler would sooner spill one of them than a constant
// or a value that it has already read. So a tile hides its constants with `in_memory`, and after
// `reload` everything that lies in memory is read again.
template <class T>
INLINE void in_memory(T& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

INLINE void reload() { asm volatile("" : : : "memory"); }

struct Masks {
  Bits nibbles = Bits{} + 0x0f0f0f0f, upper = Bits{} + 0xffff0000;
};

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* p) { return read<Vec>(p); }

// The first n floats, if there are fewer than a vector. Tails so take the same path as the rest.
INLINE Vec load_up_to(const float* p, Index n, float fill = 0) {
  if (n >= kLanes) return load(p);
  Vec v = splat(fill);
  __builtin_memcpy(&v, p, max(n, 0) * sizeof(float));
  return v;
}

INLINE void store_up_to(float* p, Index n, Vec v) {
  if (n >= kLanes) return write(p, v);
  const Vec tail = v;
  __builtin_memcpy(p, &tail, max(n, 0) * sizeof(float));
}

INLINE Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// A NaN in `b` comes through, and one in `a` does not.
template <class V>
INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec clamp(Vec x, float low, float high) {
  return smaller(splat(high), larger(splat(low), x));
}
INLINE Vec magnitude(Vec x) { return (Vec)((Ints)x & 0x7fffffff); }
INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Vec nearest(Vec x) { return (x + kRounder) - kRounder; }
INLINE Ints nearest_ints(Vec x) { return (Ints)((Bits)(x + kRounder) - (Bits)splat(kRounder)); }

template <int kDistance, class V, int... kLane>
INLINE V swap_lanes(V v, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(v, Ints{(kLane ^ kDistance)...});
#endif
}

// Exchanges the blocks of kDistance lanes that lie off the diagonal, and then the smaller ones.
template <int kDistance = kLanes / 2, int... kLane>
INLINE void transpose_square(Bits (&rows)[kLanes], std::integer_sequence<int, kLane...> lanes) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Bits a = rows[i], b = rows[i + kDistance];
    rows[i] =
        __builtin_shufflevector(a, b, (kLane & kDistance ? kLanes + kLane - kDistance : kLane)...);
    rows[i + kDistance] =
        __builtin_shufflevector(a, b, (kLane & kDistance ? kLanes + kLane : kLane + kDistance)...);
  }
  if constexpr (kDistance > 1) transpose_square<kDistance / 2>(rows, lanes);
}

INLINE void transpose_square(Bits (&rows)[kLanes]) {
  transpose_square(rows, std::make_integer_sequence<int, kLanes>());
}

// Combines the lanes in a fixed tree.
template <int kDistance = kLanes / 2, class V, class Combine>
INLINE auto fold(V v, Combine combine) {
  v = combine(v, swap_lanes<kDistance>(v, std::make_integer_sequence<int, kLanes>()));
  if constexpr (kDistance == 1) {
    return +v[0];
  } else {
    return fold<kDistance / 2>(v, combine);
  }
}

// With floats the result depends on kLanes, so kernels sum those through `row_sum`.
template <class V>
INLINE auto lane_sum(V v) {
  return fold(v, [](V a, V b) { return a + b; });
}

template <class V>
INLINE auto lane_max(V v) {
  return fold(v, [](V a, V b) { return larger(a, b); });
}

// The one order of a sum along a row: term `i` joins running sum `i % kSumLanes`, and those are
// folded in halves. `add(sums, i)` adds the vector of terms from `i` on, with zeros past `end`.
// `first` may be any index, since turning the running sums round only swaps the sides of additions.
template <class Add>
INLINE float row_sum(Index first, Index end, Add add) {
  constexpr Index kVectors = kSumLanes / kLanes;
  Vec sums[kVectors] = {};
  for (Index at = first; at < end; at += kSumLanes) {
    UNROLL for (Index v = 0; v < kVectors; ++v) {
      if (v == 0 || at + v * kLanes < end) sums[v] = add(sums[v], at + v * kLanes);
    }
  }
  UNROLL for (Index half = kVectors / 2; half > 0; half /= 2) {
    UNROLL for (Index v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return lane_sum(sums[0]);
}

// For x up to 88, within 2 ulp. Exactly 1 at 0, and 0 below -87. Each step waits for the one
// before, so several vectors take theirs in turn.
template <int N>
INLINE void exp_each(Vec (&x)[N]) {
  Vec shifted[N], r[N], p[N];
  UNROLL for (int i = 0; i < N; ++i) {
    shifted[i] = fma(x[i], splat(1.44269504f), splat(kRounder + 127));
  }
  UNROLL for (int i = 0; i < N; ++i) {
    const Vec n = shifted[i] - (kRounder + 127);
    r[i] = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x[i]));
    p[i] = splat(1.38146e-3f);
  }
  constexpr float kSeries[] = {8.36871e-3f, 4.166839e-2f, 0.16666521f, 0.49999994f, 1, 1};
  UNROLL for (const float term : kSeries) {
    UNROLL for (int i = 0; i < N; ++i) p[i] = fma(p[i], r[i], splat(term));
  }
  UNROLL for (int i = 0; i < N; ++i) {
    x[i] = x[i] < -87.0f ? Vec{} : p[i] * (Vec)((Bits)shifted[i] << 23);
  }
}

INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
}

// Each `x` becomes x * sigmoid(y), and `y` is used up.
template <int N>
INLINE void times_sigmoid_each(Vec (&x)[N], Vec (&y)[N]) {
  UNROLL for (Vec& v : y) v = smaller(splat(80), -v);
  exp_each(y);
  UNROLL for (int i = 0; i < N; ++i) x[i] /= 1.0f + y[i];
}

INLINE Vec times_sigmoid(Vec x, Vec y) {
  Vec one[] = {x}, by[] = {y};
  times_sigmoid_each(one, by);
  return one[0];
}

INLINE Vec tanh(Vec x) {
  // Near 0 the exponential form cancels, and a large softcap would magnify that.
  const Vec s = x * x;
  const Vec series = fma(fma(fma(s, splat(-17 / 315.0f), splat(2 / 15.0f)), s, splat(-1 / 3.0f)),
                         s * x, x);
  return s < 0.04f ? series : times_sigmoid(splat(2), x + x) - 1.0f;
}

// By formula 7.1.26 of Abramowitz and Stegun for erfc, which is within 1.5e-7.
template <int N>
INLINE void gelu_each(Vec (&x)[N]) {
  Vec t[N], e[N], p[N];
  UNROLL for (int i = 0; i < N; ++i) {
    const Vec z = magnitude(x[i]) * 0.70710678f;
    t[i] = 1.0f / fma(z, splat(0.3275911f), splat(1));
    e[i] = -z * z, p[i] = splat(1.061405429f);
  }
  exp_each(e);
  constexpr float kSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  UNROLL for (const float term : kSeries) {
    UNROLL for (int i = 0; i < N; ++i) p[i] = fma(p[i], t[i], splat(term));
  }
  UNROLL for (int i = 0; i < N; ++i) {
    const Vec tail = 0.5f * p[i] * t[i] * e[i];
    x[i] *= x[i] < 0.0f ? tail : 1.0f - tail;
  }
}

// As in `exp_each`, several vectors take their steps in turn.
template <int N>
INLINE void activate_each(Activation activation, Vec (&x)[N]) {
  Vec y[N];
  UNROLL for (int i = 0; i < N; ++i) y[i] = x[i];
  switch (activation) {
    case Activation::kNone: return;
    case Activation::kGelu: return gelu_each(x);
    case Activation::kRelu:
      UNROLL for (Vec& v : x) v = larger(Vec{}, v);
      return;
    case Activation::kRelu2:
      UNROLL for (Vec& v : x) v = larger(Vec{}, v) * larger(Vec{}, v);
      return;
    case Activation::kSilu: break;
    case Activation::kSigmoid:
      UNROLL for (Vec& v : x) v = splat(1);
      break;
    case Activation::kGeluTanh:
      UNROLL for (Vec& v : y) v *= fma(v * v, splat(0.0713548163f), splat(1.59576912f));
      break;
  }
  times_sigmoid_each(x, y);
}

INLINE Vec activate(Activation activation, Vec x) {
  Vec one[] = {x};
  activate_each(activation, one);
  return one[0];
}

INLINE Vec clamped_swiglu(Clamp by, Vec gate, Vec y) {
  gate = smaller(splat(by.limit), gate);
  return times_sigmoid(gate, gate * by.alpha) * (clamp(y, -by.limit, by.limit) + 1.0f);
}

// The float formats. `load_pair` reads one step of a panel, whose columns lie at `pair_slot`.

struct F32 {
  using Element = std::uint32_t;
  static INLINE Vec load(const void* p) { return read<Vec>(p); }
  static INLINE void store(void* p, Vec v) { write(p, v); }
  static INLINE Index pair_slot(Index column) { return column; }
  static INLINE void load_pair(const char* p, Vec* w) {
    w[0] = load(p), w[1] = load(p + sizeof(Vec));
  }
};

struct F16 {
  using Element = std::uint16_t;
  static INLINE Vec load(const void* p) { return load_f16(p); }
  static INLINE void store(void* p, Vec v) { store_f16(p, clamp(v, -65504, 65504)); }
  static INLINE Index pair_slot(Index column) { return column; }
  static INLINE void load_pair(const char* p, Vec* w) {
    w[0] = load(p), w[1] = load(p + sizeof(Vec) / 2);
  }
};

struct BF16 {
  using Element = std::uint16_t;
  static INLINE Vec load(const void* p) { return (Vec)((Bits)load_u16(p) << 16); }
  static INLINE void store(void* p, Vec v) {
    const Bits rounded = (Bits)v + 0x7fff + (((Bits)v >> 16) & 1);
    write(p, __builtin_convertvector(v == v ? rounded >> 16 : Bits{} + 0x7fc0, Halves));
  }
  // The two vectors are interleaved, so that a shift and a mask widen them.
  static INLINE Index pair_slot(Index column) { return column % kLanes * 2 + column / kLanes; }
  static INLINE void load_pair(const char* p, Vec* w) { widen_pair(read<Bits>(p), w); }
  static INLINE void widen_pair(Bits both, Vec* w) {
    w[0] = (Vec)(both << 16), w[1] = (Vec)(both & 0xffff0000);
  }
};

template <class Body>
INLINE void with_float_format(Format format, Body body) {
  if (format == Format::kF32) return body(F32());
  if (format == Format::kF16) return body(F16());
  body(BF16());
}

// Calls `body` with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
INLINE void with_count(Index count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}
