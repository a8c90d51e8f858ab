// Integer weights and activations, in groups of kGroup values along K.
//
// A weight is `scale * (stored - zero)`. A panel repeats a header, of a scale (and zero) per output,
// and the groups that share it. In a group, each lane's next few steps along K lie together.
#pragma once

constexpr Index kPanelWidth = 2 * kLanes;

// One group of one token's activations: `scale * values`, each from -127 to 127.
template <class Operand>
struct QuantizedGroup {
  float scale;
  float sum;  // of the values, which pays for the weights' zero
  Operand values[kGroup];
};

// The f16 scales, then the f16 zeros. GPTQ's and AWQ's groups fit this exactly.
struct AffineHeader {
  static constexpr Index kHeaderBytes = kPanelWidth * 4;
  static constexpr bool kHasZero = true;

  static INLINE void load_header(const char* header, Vec* scales, Vec* zeros) {
    F16::load_pair(header, scales);
    F16::load_pair(header + kHeaderBytes / 2, zeros);
  }
};

// The bf16 scales.
struct SymmetricHeader {
  static constexpr Index kHeaderBytes = kPanelWidth * 2;
  static constexpr bool kHasZero = kInt8Zero != 0;

  static INLINE void load_header(const char* header, Vec* scales, Vec* zeros) {
    BF16::load_pair(header, scales);
    zeros[0] = zeros[1] = splat(kInt8Zero);
  }
};

template <class Header>
struct Bytes : Header {
  using Group = QuantizedGroup<Int8Operand>;
  static constexpr Index kDepth = 4 / sizeof(Int8Operand);
  static constexpr Index kGroupBytes = kPanelWidth * kGroup;
  static constexpr int kLevelShift = kInt8Zero - 128;  // from a level to what is stored
  using Word = std::conditional_t<kDepth == 2, std::uint16_t, std::uint32_t>;

  static INLINE Index offset(Index column, Index k) {
    return (k / kDepth * kPanelWidth + column) * kDepth + k % kDepth;
  }

  static INLINE int stored(const char* group, Index column, Index k) {
    const char* p = group + offset(column, k);
    return kInt8Zero ? read<std::uint8_t>(p) : read<std::int8_t>(p);
  }

  static INLINE void store_levels(char* group, Index column, const std::uint8_t* levels) {
    for (Index k = 0; k < kGroup; k += kDepth) {
      write(group + offset(column, k), Word(read<Word>(levels + k) ^ (kInt8Zero ? 0 : 0x80808080)));
    }
  }

  template <int R, int P>
  static INLINE void dot(const char* w, Index gap_bytes, const Group* const* x,
                         Ints (&sums)[R][2 * P]) {
    UNROLL for (Index k = 0; k < kGroup; k += kDepth) {
      Ints weights[2 * P];
      UNROLL for (int v = 0; v < 2 * P; ++v) {
        weights[v] = load_int8(w + v / 2 * gap_bytes + offset(v % 2 * kLanes, k));
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints input = read<std::int32_t>(x[r]->values + k) + Ints{};
        UNROLL for (int v = 0; v < 2 * P; ++v) sums[r][v] = dot_int8(sums[r][v], weights[v], input);
      }
    }
  }

  static INLINE Ints total(Ints sum) { return sum; }
};

using Affine8 = Bytes<AffineHeader>;
using Int8 = Bytes<SymmetricHeader>;

struct Int4 : AffineHeader {
  using Group = QuantizedGroup<std::int8_t>;
  static constexpr Index kHalf = kGroup / 2;  // a byte holds steps k and k + kHalf
  static constexpr Index kGroupBytes = kPanelWidth * kHalf;
  static constexpr int kLevelShift = 0;

  static INLINE Index offset(Index column, Index k) {
    return (k / 4 * kPanelWidth + column) * 4 + k % 4;
  }

  static INLINE int stored(const char* group, Index column, Index k) {
    return read<std::uint8_t>(group + offset(column, k % kHalf)) >> (k / kHalf * 4) & 15;
  }

  static INLINE void store_levels(char* group, Index column, const std::uint8_t* levels) {
    for (Index k = 0; k < kHalf; k += 4) {
      const auto four = [&](Index at) { return read<std::uint32_t>(levels + at) & 0x0f0f0f0f; };
      write(group + offset(column, k), four(k) | four(k + kHalf) << 4);
    }
  }

  template <int R, int P>
  static INLINE void dot(const char* w, Index gap_bytes, const Group* const* x,
                         Ints (&sums)[R][2 * P]) {
    UNROLL for (Index step = 0; step < kGroup / 4; ++step) {
      const Index k = step / 2 * 4, upper = step % 2;
      Ints weights[2 * P];
      UNROLL for (int v = 0; v < 2 * P; ++v) {
        const Bits both = read<Bits>(w + v / 2 * gap_bytes + offset(v % 2 * kLanes, k));
        weights[v] = (Ints)(both >> (4 * upper) & 0x0f0f0f0f);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints input = read<std::int32_t>(x[r]->values + k + upper * kHalf) + Ints{};
        UNROLL for (int v = 0; v < 2 * P; ++v) sums[r][v] = dot_int4(sums[r][v], weights[v], input);
      }
    }
  }

  static INLINE Ints total(Ints sum) { return total_int4(sum); }
};

// Where in a panel the group that begins at step `k` lies, and its header.
template <class T>
INLINE Index group_offset(const Panels& w, Index k) {
  return (k / kGroup / w.header_groups + 1) * T::kHeaderBytes + k / kGroup * T::kGroupBytes;
}

template <class T>
INLINE Index header_offset(const Panels& w, Index k) {
  return k / kGroup / w.header_groups * (T::kHeaderBytes + w.header_groups * T::kGroupBytes);
}

INLINE bool is_integer(Format format) { return format > Format::kF16; }

template <class Body>
INLINE auto with_integer_format(Format format, Body body) {
  if (format == Format::kAffine8) return body(Affine8());
  return format == Format::kInt8 ? body(Int8()) : body(Int4());
}

template <class Operand>
INLINE void quantize_group(const float* x, Index n, QuantizedGroup<Operand>& out) {
  Vec values[kGroup / kLanes];
  Ints top = {};  // compared as integers, among which NaN is the largest and reaches the scale
  UNROLL for (Index i = 0; i < kGroup / kLanes; ++i) {
    values[i] = load_up_to(x + i * kLanes, n - i * kLanes);
    top = larger(top, (Ints)magnitude(values[i]));
  }
  // An infinity becomes NaN too. Its level is arbitrary, and would decide the sign of a product.
  const std::int32_t top_bits = lane_max(top);
  out.scale = top_bits < 0x7f800000 ? larger(1e-30f, read<float>(&top_bits) / 127)
                                    : __builtin_nanf("");
  const float inverse = 1 / out.scale;
  Bits sum = {};
  std::int32_t levels[kGroup];
  UNROLL for (Index i = 0; i < kGroup / kLanes; ++i) {
    const Ints q = nearest_ints(values[i] * inverse);
    sum += (Bits)q;
    write(levels + i * kLanes, q);
  }
  for (Index k = 0; k < kGroup; ++k) out.values[k] = Operand(levels[k]);
  out.sum = float(std::int32_t(lane_sum(sum)));
}

Index quantized_row_bytes(const Panels& w) {
  return with_integer_format(w.format, [&](auto format) {
    return ceil_div(w.inputs, kGroup) * Index(sizeof(typename decltype(format)::Group));
  });
}

void quantize_row(const Panels& w, const float* x, char* out) {
  with_integer_format(w.format, [&](auto format) {
    auto* group = (typename decltype(format)::Group*)out;
    for (Index k = 0; k < w.inputs; k += kGroup) {
      const Index n = min(kGroup, w.inputs - k);
      float gathered[kGroup];
      for (Index i = 0; w.order && i < n; ++i) gathered[i] = x[w.order[k + i]];
      quantize_group(w.order ? gathered : x + k, n, *group++);
    }
  });
}
