// Integer weights and activations, in groups of kGroup values along K.
//
// A weight is `scale * (stored - zero)`. A panel repeats a header, of a scale (and zero) for each
// output, and the groups that share it. In a group, each lane's next four steps along K, which are
// a quad, lie together.
#pragma once

constexpr Index kPanelWidth = 2 * kLanes;

// One group of one token's activations: `scale * values`, each from -127 to 127.
struct QuantizedGroup {
  float scale;
  std::int32_t total;  // cancels the weights' zero point; their format's `total` computes it
  std::int8_t values[kGroup];
};

// The greatest Euclidean length of a strand, before rounding. A strand is the 16 values of a group
// that meet in one half of a lane: every other pair. Rounding adds at most 2 to the length, so the
// product of two strands is at most 181 * 181, and fits in 16 bits.
constexpr float kStrandLength = 179;

INLINE int strand_of(Index k) { return k / 2 % 2; }

// The length of the longer strand of `x * factor`, over kStrandLength. Each lane is a group.
template <class Values>
INLINE Vec strand_excess(Values x, Vec factor) {
  Vec squares[2] = {};
  UNROLL for (Index k = 0; k < kGroup; ++k) {
    const Vec t = x(k) * factor;
    squares[strand_of(k)] = fma(t, t, squares[strand_of(k)]);
  }
  Vec length = larger(squares[0], squares[1]);
  for (Index i = 0; i < kLanes; ++i) length[i] = __builtin_sqrtf(length[i]);
  return length / kStrandLength;
}

// The f16 scales, then the f16 zeros. GPTQ's and AWQ's groups fit this exactly.
struct AffineHeader {
  static constexpr Index kHeaderBytes = kPanelWidth * 4;
  static constexpr bool kHasZero = true;

  static INLINE void load_header(const char* header, Vec* scales, Vec* zeros) {
    F16::load_pair(header, scales);
    F16::load_pair(header + kHeaderBytes / 2, zeros);
  }

  // Minus the sum of the activations, as a float.
  static INLINE Ints total(const Ints (&strands)[2]) {
    return (Ints)to_floats(-strands[0] - strands[1]);
  }
};

// The bf16 scales.
struct SymmetricHeader {
  static constexpr Index kHeaderBytes = kPanelWidth * 2;
  static constexpr bool kHasZero = false;

  static INLINE void load_header(const char* header, Vec* scales, Vec* zeros) {
    BF16::load_pair(header, scales);
    zeros[0] = zeros[1] = splat(kInt8Zero);
  }

  // What a sum starts from, so that kInt8Zero drops out of it.
  static INLINE Ints total(const Ints (&strands)[2]) {
    return short_sums(strands[0] * -kInt8Zero, strands[1] * -kInt8Zero);
  }
};

// A format's `weights` gives a quad for each lane. With kShort, the product of two strands fits in
// 16 bits. With kFullBytes, the activations must be made small enough for 8-bit weights.
template <class Header, bool kFits>
struct Bytes : Header {
  static constexpr bool kIsInteger = true, kShort = kFits, kFullBytes = true;
  static constexpr Index kGroupBytes = kPanelWidth * kGroup;
  static constexpr int kLevelShift = kInt8Zero - 128;  // from a level to what is stored

  static INLINE Index offset(Index column, Index k) {
    return (k / 4 * kPanelWidth + column) * 4 + k % 4;
  }

  static INLINE int stored(const char* group, Index column, Index k) {
    const char* p = group + offset(column, k);
    return kInt8Zero ? read<std::uint8_t>(p) : read<std::int8_t>(p);
  }

  static INLINE void store_levels(char* group, Index column, const std::uint8_t* levels) {
    for (Index k = 0; k < kGroup; k += 4) {
      write(group + offset(column, k),
            read<std::uint32_t>(levels + k) ^ (kInt8Zero ? 0 : 0x80808080));
    }
  }

  static INLINE Ints weights(const char* group, int half, Index quad, const Masks&) {
    return read<Ints>(group + offset(half * kLanes, 4 * quad));
  }
};

using Affine8 = Bytes<AffineHeader, false>;
using Int8 = Bytes<SymmetricHeader, true>;

// A byte holds steps k and k + 4.
struct Int4 : AffineHeader {
  static constexpr bool kIsInteger = true, kShort = true, kFullBytes = false;
  static constexpr Index kGroupBytes = kPanelWidth * kGroup / 2;
  static constexpr int kLevelShift = 0;

  static INLINE Index offset(Index column, Index k) {
    return (k / 8 * kPanelWidth + column) * 4 + k % 4;
  }

  static INLINE int stored(const char* group, Index column, Index k) {
    return read<std::uint8_t>(group + offset(column, k)) >> (k & 4) & 15;
  }

  static INLINE void store_levels(char* group, Index column, const std::uint8_t* levels) {
    for (Index k = 0; k < kGroup; k += 8) {
      const auto four = [&](Index at) { return read<std::uint32_t>(levels + at) & 0x0f0f0f0f; };
      write(group + offset(column, k), four(k) | four(k + 4) << 4);
    }
  }

  static INLINE Ints weights(const char* group, int half, Index quad, const Masks& masks) {
    const Bits both = read<Bits>(group + offset(half * kLanes, quad / 2 * 8));
    return (Ints)(both >> (quad % 2 * 4) & masks.nibbles);
  }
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

// Quantizes up to kLanes groups, one in each lane. `x` has kLanes whole groups.
template <class T>
void quantize_groups(const float* x, Index count, QuantizedGroup* out) {
  Bits values[kGroup / kLanes][kLanes];
  UNROLL for (Index i = 0; i < kGroup / kLanes; ++i) {
    UNROLL for (Index g = 0; g < kLanes; ++g) {
      values[i][g] = read<Bits>(x + g * kGroup + i * kLanes);
    }
    transpose_square(values[i]);
  }
  const auto value = [&](Index k) { return (Vec)values[k / kLanes][k % kLanes]; };
  Ints top = {};  // compared as integers, among which NaN is the largest
  UNROLL for (Index k = 0; k < kGroup; ++k) top = larger(top, (Ints)magnitude(value(k)));
  Vec scale = larger(splat(1e-30f), (Vec)top / 127.0f);
  if constexpr (T::kFullBytes) {
    // A pair of levels then adds up to at most 128, whose product with 255 fits in 16 bits.
    const Vec inverse = 1.0f / scale;
    Vec pair = splat(127);
    UNROLL for (Index k = 0; k < kGroup; k += 2) {
      pair = larger(pair, magnitude(value(k) * inverse + value(k + 1) * inverse));
    }
    scale *= larger(pair / 127.0f, strand_excess(value, inverse));
  }
  // An infinity becomes NaN too. Its level is arbitrary, and would decide the sign of a product.
  const Ints finite = top < 0x7f800000;
  scale = finite ? scale : splat(__builtin_nanf(""));
  const Vec inverse = 1.0f / scale;
  Ints strands[2] = {};
  Bits words[kGroup / 4] = {};
  UNROLL for (Index k = 0; k < kGroup; ++k) {
    const Ints level = nearest_ints(value(k) * inverse) & finite;
    strands[strand_of(k)] += level;
    words[k / 4] |= ((Bits)level & 0xff) << (k % 4 * 8);
  }
  const Ints total = T::total(strands);
  for (Index g = 0; g < count; ++g) {
    out[g].scale = scale[g], out[g].total = total[g];
    UNROLL for (Index i = 0; i < kGroup / 4; ++i) write(out[g].values + 4 * i, words[i][g]);
  }
}

Index quantized_row_bytes(const Panels& w) {
  return ceil_div(w.inputs, kGroup) * sizeof(QuantizedGroup);
}

void quantize_row(const Panels& w, const float* x, char* out) {
  constexpr Index kPiece = kLanes * kGroup;
  for (Index k = 0; k < w.inputs; k += kPiece) {
    const Index n = min(kPiece, w.inputs - k);
    const float* piece = x + k;
    float gathered[kPiece];
    if (w.order || n < kPiece) {
      for (Index i = 0; i < n; ++i) gathered[i] = x[w.order ? w.order[k + i] : k + i];
      for (Index i = n; i < kPiece; ++i) gathered[i] = 0;
      piece = gathered;
    }
    with_integer_format(w.format, [&](auto format) {
      auto* groups = (QuantizedGroup*)out + k / kGroup;
      quantize_groups<decltype(format)>(piece, ceil_div(n, kGroup), groups);
    });
  }
}
