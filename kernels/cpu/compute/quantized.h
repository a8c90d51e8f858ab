// Integer weights and activations, in groups of kGroup values along K.
//
// A weight is `scale * (stored - zero)`, with a scale per output and group. One group of a panel
// is its scales (and zeros), then its values with each lane's next few steps along K together.
#pragma once

constexpr Index kPanelWidth = 2 * kLanes;

// One group of one token's activations: `scale * values`, each from -127 to 127.
template <class Operand>
struct QuantizedGroup {
  float scale;
  float sum;  // of the values, which pays for the weights' zero
  Operand values[kGroup];
};

// One group of a panel before quantization.
using FloatGroup = Vec[kGroup][2];

// NaN if a value is not finite, so that a broken checkpoint does not turn into plausible integers.
INLINE Vec poison(const FloatGroup& w, int half) {
  Vec total = {};
  for (Index k = 0; k < kGroup; ++k) total += w[k][half] * 0.0f;
  return total;
}

struct Int8 {
  using Group = QuantizedGroup<Int8Operand>;
  static constexpr Index kDepth = 4 / sizeof(Int8Operand);
  static constexpr Index kHeaderBytes = kPanelWidth * 2;  // bf16 scales
  static constexpr Index kBytes = kHeaderBytes + kPanelWidth * kGroup;

  static INLINE Index offset(Index column, Index k) {
    return kHeaderBytes + (k / kDepth * kPanelWidth + column) * kDepth + k % kDepth;
  }

  static INLINE void load_header(const char* group, Vec* scales, Vec* zeros) {
    BF16::load_pair(group, scales);
    zeros[0] = zeros[1] = splat(kInt8Zero);
  }

  static INLINE int stored(const char* group, Index column, Index k) {
    const char* p = group + offset(column, k);
    return kInt8Zero ? read<std::uint8_t>(p) : read<std::int8_t>(p);
  }

  static void quantize(const FloatGroup& w, char* group) {
    using Word = std::conditional_t<kDepth == 2, std::uint16_t, std::uint32_t>;
    typedef Word Words __attribute__((vector_size(kLanes * kDepth)));
    Bits scales[2];
    for (int half = 0; half < 2; ++half) {
      Vec top = {};
      for (Index k = 0; k < kGroup; ++k) top = larger(top, magnitude(w[k][half]));
      // Rounded up to a bf16, so that no value is clipped.
      const Vec scale = (Vec)(((Bits)larger(top / 127.0f, splat(1e-30f)) + 0xffff) & 0xffff0000);
      const Vec inverse = 1.0f / scale;
      scales[half] = (Bits)(scale + poison(w, half)) >> 16;
      for (Index k = 0; k < kGroup; k += kDepth) {
        Bits word = {};
        for (Index i = 0; i < kDepth; ++i) {
          word |= ((Bits)(nearest_ints(w[k + i][half] * inverse) + kInt8Zero) & 0xff) << (8 * i);
        }
        write(group + offset(half * kLanes, k), __builtin_convertvector(word, Words));
      }
    }
    write(group, scales[0] | scales[1] << 16);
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
        const Ints inputs = read<std::int32_t>(x[r]->values + k) + Ints{};
        UNROLL for (int v = 0; v < 2 * P; ++v) sums[r][v] = dot_int8(sums[r][v], weights[v], inputs);
      }
    }
  }

  static constexpr bool kHasZero = kInt8Zero != 0;
  static INLINE Ints total(Ints sum) { return sum; }
};

// The scale and the zero are both f16, so GPTQ's and AWQ's groups fit this layout exactly.
struct Int4 {
  using Group = QuantizedGroup<std::int8_t>;
  static constexpr Index kHalf = kGroup / 2;  // a byte holds steps k and k + kHalf
  static constexpr Index kHeaderBytes = kPanelWidth * 4;
  static constexpr Index kBytes = kHeaderBytes + kPanelWidth * kHalf;

  static INLINE Index offset(Index column, Index k) {
    return kHeaderBytes + (k / 4 * kPanelWidth + column) * 4 + k % 4;
  }

  static INLINE void load_header(const char* group, Vec* scales, Vec* zeros) {
    F16::load_pair(group, scales);
    F16::load_pair(group + kHeaderBytes / 2, zeros);
  }

  static INLINE int stored(const char* group, Index column, Index k) {
    return read<std::uint8_t>(group + offset(column, k % kHalf)) >> (k / kHalf * 4) & 15;
  }

  struct Grid {
    Vec scale, zero;
  };

  // Tries a few grids around the group's range, refits each to the levels that it gave by least
  // squares, and keeps the one with the least error.
  static Grid search(const FloatGroup& w, int half) {
    Vec low = {}, high = {}, sum_w = {};
    for (Index k = 0; k < kGroup; ++k) {
      low = smaller(low, w[k][half]), high = larger(high, w[k][half]), sum_w += w[k][half];
    }
    const Vec range = larger(high - low, splat(1e-6f)), mean_w = sum_w / float(kGroup);
    Grid best = {range / 15.0f, -low * 15.0f / range};
    Vec best_gain = {};
    static constexpr float kTrials[][2] = {{15, 0},       {14.6, -0.2}, {15.4, 0}, {15.4, 0.4},
                                           {15.8, 0.4},   {16, 0.2},    {16, 0.8}, {16.6, 0.8}};
    for (const auto& [levels, clipped] : kTrials) {
      const Vec inverse = levels / range, zero = -low * inverse - clipped;
      Vec sum_q = {}, sum_qq = {}, sum_qw = {};
      for (Index k = 0; k < kGroup; ++k) {
        const Vec q = nearest(clamp(fma(w[k][half], inverse, zero), 0, 15));
        sum_q += q, sum_qq = fma(q, q, sum_qq), sum_qw = fma(q, w[k][half], sum_qw);
      }
      const Vec mean_q = sum_q / float(kGroup), covariance = sum_qw - sum_q * mean_w;
      const Vec variance = sum_qq - sum_q * mean_q;
      const Vec scale = covariance / variance, gain = scale * covariance;
      const Ints better = (variance > 0.5f) & (gain > best_gain);
      best = {better ? scale : best.scale, better ? mean_q - mean_w / scale : best.zero};
      best_gain = better ? gain : best_gain;
    }
    return best;
  }

  static void quantize(const FloatGroup& w, char* group) {
    for (int half = 0; half < 2; ++half) {
      const Grid grid = search(w, half);
      char *scale = group + half * kLanes * 2, *zero = scale + kHeaderBytes / 2;
      F16::store(scale, larger(grid.scale, splat(0x1p-24f)) + poison(w, half));
      F16::store(zero, grid.zero);
      const Vec inverse = 1.0f / F16::load(scale), shift = F16::load(zero);
      const auto level = [&](Index k) {
        return (Bits)nearest_ints(clamp(fma(w[k][half], inverse, shift), 0, 15)) & 15;
      };
      for (Index k = 0; k < kHalf; k += 4) {
        Bits word = {};
        for (Index i = 0; i < 4; ++i) word |= (level(k + i) | level(k + i + kHalf) << 4) << (8 * i);
        write(group + offset(half * kLanes, k), word);
      }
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
        const Ints inputs = read<std::int32_t>(x[r]->values + k + upper * kHalf) + Ints{};
        UNROLL for (int v = 0; v < 2 * P; ++v) sums[r][v] = dot_int4(sums[r][v], weights[v], inputs);
      }
    }
  }

  static constexpr bool kHasZero = true;
  static INLINE Ints total(Ints sum) { return total_int4(sum); }
};

INLINE bool is_integer(Format format) { return format == Format::kInt8 || format == Format::kInt4; }

template <class Body>
INLINE auto with_integer_format(Format format, Body body) {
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
  const std::int32_t top_bits = lane_max(top);
  out.scale = larger(1e-30f, read<float>(&top_bits) / 127);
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
    for (Index k = 0; k < w.inputs; k += kGroup) quantize_group(x + k, w.inputs - k, *group++);
  });
}
