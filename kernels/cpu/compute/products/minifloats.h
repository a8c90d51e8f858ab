// Weights in FP8 and FP4: their panels, and the tiles that decode them in registers.
#pragma once

// Decoding leaves a core little room to run ahead of a late line, so codes are fetched early.
constexpr Index kCodesAheadBytes = 1536;

// Calls `pack(column, source, row)` for each column of a panel that lies within its matrix.
template <class Pack>
INLINE void for_each_column(const Codes& weight, const Codes* gate, Index panel, Pack pack) {
  for (Index column = 0; column < kPanelWidth; ++column) {
    const Codes& source = gate && column < kLanes ? *gate : weight;
    const Index row = source_row(gate, panel, column);
    if (row < source.rows) pack(column, source, row);
  }
}

// E4M3. A panel repeats an f32 scale for each column, and the codes of the inputs that share it.
// A vector of codes has 16 bits for each column, which hold two steps along K.
struct Fp8 {
  static constexpr Index kHeaderBytes = 2 * sizeof(Vec);
  static constexpr bool kOwnTile = true;
  static constexpr Index kSteps = 8;     // in a turn of the inner loop
  static constexpr float kFactor = 256;  // Read as an f16, a code has 1/256 of its value.

  static Index group_bytes(Index inputs) {
    return kHeaderBytes + round_up(inputs, kSteps) * kPanelWidth;
  }

  static Index panel_bytes(const Panels& w) {
    const Index whole = (w.inputs - 1) / w.scaled_inputs;
    return whole * group_bytes(w.scaled_inputs) + group_bytes(w.inputs - whole * w.scaled_inputs);
  }

  static void pack(const Codes& weight, const Codes* gate, const Panels& w, Index panel) {
    char* out = w.data + panel * w.panel_bytes;
    for (Index group = 0; group < weight.groups; ++group) {
      const Index first = group * w.scaled_inputs, count = min(w.scaled_inputs, w.inputs - first);
      for_each_column(weight, gate, panel, [&](Index column, const Codes& source, Index row) {
        write(out + 4 * column, ((const float*)source.scales)[row * source.groups + group]);
        const std::uint8_t* from = source.codes + row * w.inputs + first;
        char* to = out + kHeaderBytes + 2 * column;
        _Pragma("GCC unroll 8") for (Index k = 0; k + 1 < count; k += 2) {
          write(to + k * kPanelWidth, read<std::uint16_t>(from + k));
        }
        if (count % 2) write(to + (count - 1) * kPanelWidth, from[count - 1]);
      });
      out += group_bytes(count);
    }
  }

  // Writes a vector of codes as two steps of f16s. A shift leaves a sign twice, so one is cleared.
  static INLINE void to_halves(const char* codes, Bits* halves) {
    using Shorts = std::int16_t __attribute__((vector_size(sizeof(Vec))));
    const Ints both = read<Ints>(codes);
    halves[0] = (Bits)low_bytes_times_128(both) & 0xbf80bf80;
    halves[1] = (Bits)((Shorts)both >> 1) & 0xbf80bf80;
  }

  static void panel_to_halves(const Panels& w, Index panel, Bits* halves) {
    const char* codes = w.data + panel * w.panel_bytes;
    for (Index k = 0; k < w.inputs;) {
      const Index end = min(k + w.scaled_inputs, w.inputs);
      for (codes += kHeaderBytes; k < end; k += kSteps) {
        UNROLL for (Index i = 0; i < kSteps; i += 2, codes += sizeof(Vec)) {
          to_halves(codes, halves + k + i);
        }
      }
    }
  }

  template <int R, int P>
  static INLINE void step(const Bits* halves, Index gap, const float* const* x, Index k,
                          Vec (&sums)[R][2 * P]) {
    Vec weights[2 * P];
    UNROLL for (int p = 0; p < P; ++p) {
      F16::load_pair((const char*)(halves + p * gap), weights + 2 * p);
    }
    accumulate(weights, x, k, sums);
  }

  // One chain of FMAs within a group, and another across the groups. With kKept, `kept` has the
  // whole strip as f16s. Otherwise they pass through a small ring, a turn of the loop ahead of
  // their use: x86 widens an f16 twice as fast from memory, but not from a store that is under way.
  template <int R, int P, bool kKept>
  NOINLINE static void run(const Product& job, Index row, Index panel, Lookahead ahead, Vec* out,
                           const Bits* kept) {
    const Index inputs = job.weight.inputs, gap_bytes = ahead.gap_bytes;
    const Index gap = kKept ? round_up(inputs, kSteps) : kSteps;
    const char* w = job.weight.data + panel * job.weight.panel_bytes;
    const float* x[R];
    Bits ring[P * kSteps];
    const auto stage = [&](const char* codes, Index i) ALWAYS_INLINE {
      UNROLL for (int p = 0; p < P && !kKept; ++p) {
        to_halves(codes + p * gap_bytes + i * kPanelWidth, ring + p * kSteps + i);
      }
    };
    const auto fetch_line = [&]() ALWAYS_INLINE {
      UNROLL for (int p = 0; p < P; ++p) fetch(ahead.at + p * gap_bytes);
      ahead.at += ahead.step;
    };
    UNROLL for (int r = 0; r < R; ++r) x[r] = (const float*)input_row(job, row + r);
    UNROLL for (int i = 0; i < R * 2 * P; ++i) out[i] = Vec{};
    UNROLL for (Index i = 0; i < kSteps; i += 2) stage(w + kHeaderBytes, i);
    for (Index k = 0; k < inputs;) {
      const Index end = min(k + job.weight.scaled_inputs, inputs);
      const char* header = w;
      w += kHeaderBytes;
      UNROLL for (Index byte = 0; byte < kHeaderBytes; byte += kCacheLine) fetch_line();
      if (kHeaderBytes < kCacheLine) ahead.at -= ahead.step / 2;
      Vec sums[R][2 * P];
      clear(sums);
      for (; k + kSteps <= end; k += kSteps) {
        // After the last codes there is nothing to decode, so those are decoded again.
        w += k + kSteps < inputs ? kSteps * kPanelWidth : 0;
        const char* next = k + kSteps == end && end < inputs ? w + kHeaderBytes : w;
        if (!kKept) asm("" : "+m"(ring));
        UNROLL for (Index i = 0; i < kSteps; ++i) {
          if (i * kPanelWidth % kCacheLine == 0) fetch_line();
          step<R, P>(kKept ? kept + k + i : ring + i, gap, x, k + i, sums);
          if (i % 2) stage(next, i - 1);
        }
      }
      for (; k < end; ++k) step<R, P>(kKept ? kept + k : ring + k % kSteps, gap, x, k, sums);
      UNROLL for (int i = 0; i < R * 2 * P; ++i) {
        const int v = i % (2 * P);
        const Vec scale = read<Vec>(header + v / 2 * gap_bytes + v % 2 * sizeof(Vec));
        out[i] = fma(sums[i / (2 * P)][v], scale, out[i]);
      }
    }
  }

  // Where a strip has several tiles, it is decoded once for them all.
  template <int R, int P>
  static INLINE void tile(const Product& job, Index row, Index panel, Lookahead ahead, Vec* out,
                          Index tile, Index tiles, char* scratch) {
    if (tiles == 1) {
      if (P > 1) ahead.at = job.weight.data + panel * job.weight.panel_bytes + kCodesAheadBytes;
      return run<R, P, false>(job, row, panel, ahead, out, nullptr);
    }
    Bits* kept = (Bits*)scratch;
    const Index steps = round_up(job.weight.inputs, kSteps);
    for (Index p = 0; tile == 0 && p < P; ++p) {
      panel_to_halves(job.weight, panel + p * job.gap, kept + p * steps);
    }
    run<R, P, true>(job, row, panel, ahead, out, kept);
  }
};

// Some of one token's activations, as `scale * values`. Of each eight, the four even ones come
// first, since the low halves of four bytes of codes multiply those.
struct Fp4Inputs {
  float scale;
  std::int32_t offset;  // undoes what `Fp4::kRaise` adds to a sum
  std::int8_t values[kFp4Group];
};

// E2M1. Twice a code's value is a small integer, so sums within a group are exact. A panel repeats
// a vector of E5M3 scales for the next two groups, and their codes, eight steps along K to a lane.
struct Fp4 {
  static constexpr int kRaise = 12;  // Byte products take their weights without a sign.
  static constexpr Index kCodeBytes = kPanelWidth * kFp4Group / 2;
  static constexpr Index kMostRows = 16;

  static Index stretch_bytes(Index scaled_inputs) {
    return sizeof(Vec) + scaled_inputs * kPanelWidth;
  }

  static Index panel_bytes(const Panels& w) {
    return ceil_div(w.inputs, 2 * w.scaled_inputs) * stretch_bytes(w.scaled_inputs);
  }

  static void pack(const Codes& weight, const Codes* gate, const Panels& w, Index panel) {
    const Index row_bytes = w.inputs / 2, stretch = w.scaled_inputs;  // bytes of a row's codes
    for_each_column(weight, gate, panel, [&](Index column, const Codes& source, Index row) {
      const std::uint8_t* codes = source.codes + row * row_bytes;
      const auto* scales = (const std::uint8_t*)source.scales + row * source.groups;
      char* out = w.data + panel * w.panel_bytes;
      for (Index group = 0, at = 0; at < row_bytes; group += 2, out += stretch_bytes(stretch)) {
        char* header = out + column % kLanes * 4 + column / kLanes;
        header[0] = scales[group], header[2] = scales[min(group + 1, source.groups - 1)];
        char* to = out + sizeof(Vec) + 4 * column;
        const Index end = min(at + stretch, row_bytes);
        for (; at + 4 <= end; at += 4, to += 2 * sizeof(Vec)) write(to, read<int>(codes + at));
        while (at < end) *to++ = codes[at++];
      }
    });
  }

  static void quantize(const float* x, Index n, Fp4Inputs& out) {
    Vec values[kFp4Group / kLanes];
    Ints top = {};
    UNROLL for (Index i = 0; i < kFp4Group / kLanes; ++i) {
      values[i] = load_up_to(x + i * kLanes, n - i * kLanes);
      top = larger(top, (Ints)magnitude(values[i]));
    }
    const std::int32_t top_bits = lane_max(top);
    const bool finite = top_bits < 0x7f800000;
    out.scale = finite ? larger(1e-30f, read<float>(&top_bits) / 127) : __builtin_nanf("");
    const float inverse = 1 / out.scale;
    Ints sum = {};
    std::int32_t levels[kFp4Group];
    UNROLL for (Index i = 0; i < kFp4Group / kLanes; ++i) {
      const Ints q = finite ? nearest_ints(values[i] * inverse) : Ints{};
      sum += q;
      write(levels + i * kLanes, q);
    }
    out.offset = -kRaise * lane_sum(sum);
    UNROLL for (Index k = 0; k < kFp4Group; ++k) {
      out.values[k / 8 * 8 + k % 2 * 4 + k % 8 / 2] = std::int8_t(levels[k]);
    }
  }

  // Decodes one group of a panel, and adds its products with each row to that row's `sums`.
  // `scale` says which of the header's two it has.
  static INLINE void add_group(const char* header, int scale, const char* codes,
                               const char* const* x, Index at, Index rows, Vec* sums,
                               Index stride) {
    static constexpr std::uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                              12, 11, 10, 9,  8,  6,  4,  0};
    Ints weights[4][2];
    Vec scales[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      UNROLL for (int quad = 0; quad < 4; ++quad) {
        const Bits both = read<Bits>(codes + (quad / 2 * 2 + v) * sizeof(Vec));
        weights[quad][v] = look_up_bytes(kTable, (Ints)(both >> quad % 2 * 4 & 0x0f0f0f0f));
      }
      // The byte becomes the exponent and the top of the mantissa of half the scale.
      const int bit = 16 * scale + 8 * v;
      const Bits bytes = read<Bits>(header), placed = bit < 20 ? bytes << (20 - bit) : bytes >> 4;
      scales[v] = (Vec)((placed & 0xff << 20) + (111 << 23));
    }
    for (Index r = 0; r < rows; ++r, sums += stride) {
      const Fp4Inputs* own = (const Fp4Inputs*)x[r] + at;
      asm volatile("" : "+r"(own));  // Read once for several panels, the inputs would spill.
      const Fp4Inputs& group = *own;
      Ints dots[2] = {};
      UNROLL for (int quad = 0; quad < 4; ++quad) {
        const Ints input = load_quad(group.values + 4 * quad);
        UNROLL for (int v = 0; v < 2; ++v) dots[v] = dot_short(dots[v], weights[quad][v], input);
      }
      UNROLL for (int v = 0; v < 2; ++v) {
        const Ints dot = total_short(dots[v]) + group.offset;
        sums[v] = fma(to_floats(dot), scales[v] * group.scale, sums[v]);
      }
    }
  }

  // kShared groups of activations meet each scale. kRows is 0 if only `rows` can tell.
  template <int kShared, int kRows>
  NOINLINE static void tile(const Product& job, Index row, Index rows, Index panel, Index panels,
                            Lookahead ahead, Vec* __restrict out) {
    constexpr Index kBytes = sizeof(Vec) + 2 * kShared * kCodeBytes;
    constexpr Index kLines = (kBytes + kCacheLine - 1) / kCacheLine;
    const char *w = job.weight.data + panel * job.weight.panel_bytes, *x[kMostRows];
    const char* end = w + job.weight.panel_bytes;
    rows = kRows ? kRows : rows;
    for (Index r = 0; r < rows; ++r) x[r] = input_row(job, row + r);
    for (Index i = 0; i < rows * 2 * panels; ++i) out[i] = Vec{};
    for (Index at = 0; w < end; w += kBytes, at += 2 * kShared) {
      for (Index p = 0; p < panels; ++p) {
        const char *header = w + p * ahead.gap_bytes, *line = ahead.at + p * ahead.gap_bytes;
        UNROLL for (Index i = 0; i < kLines; ++i) fetch(line + i * ahead.step);
        UNROLL for (int i = 0; i < 2 * kShared; ++i) {
          const char* codes = header + sizeof(Vec) + i * kCodeBytes;
          add_group(header, i / kShared, codes, x, at + i, rows, out + 2 * p, 2 * panels);
        }
      }
      ahead.at += ahead.step * kBytes / kCacheLine;
    }
  }

  static void multiply_strip(const Product& job, Index row, Index rows, Index panel, Index panels) {
    const Index tiles = ceil_div(rows, kMostRows), panel_bytes = job.weight.panel_bytes;
    const char* w = job.weight.data + panel * panel_bytes;
    for (Index p = 0; p < panels; ++p) fetch_columns(job, panel + p * job.gap);
    for (Index i = 0; i < tiles; ++i) {
      const Index height = rows / tiles + (i < rows % tiles);
      const Lookahead ahead = {
          w + (tiles == 1 ? kCodesAheadBytes : panel_bytes + i * panel_bytes / tiles),
          ceil_div(kCacheLine, tiles), job.gap * panel_bytes};
      Vec sums[kMostRows * 2 * 3];
      with_count<2>(job.weight.scaled_inputs / kFp4Group, [&](auto shared) {
        const auto run = height == 1 ? tile<shared.value, 1> : tile<shared.value, 0>;
        run(job, row, height, panel, panels, ahead, sums);
      });
      finish_tile(job, row, height, panel, panels, sums);
      row += height;
    }
  }
};

Index minifloat_panel_bytes(const Panels& w) {
  return w.format == Format::kFp8 ? Fp8::panel_bytes(w) : Fp4::panel_bytes(w);
}

// The panel must be zeroed beforehand.
void pack_codes(const Codes& weight, const Codes* gate, const Panels& w, Index panel) {
  const bool bytes = w.format == Format::kFp8;
  const float unit = bytes ? Fp8::kFactor : 1;
  for_each_column(weight, gate, panel, [&](Index column, const Codes& source, Index row) {
    w.column_scales[panel * kPanelWidth + column] = source.factors[row] * unit;
  });
  bytes ? Fp8::pack(weight, gate, w, panel) : Fp4::pack(weight, gate, w, panel);
}

// A row has enough groups of activations to fill a panel's last stretch, with scales for 16 or 32.
INLINE Index fp4_groups(const Panels& w) { return round_up(w.inputs, 4 * kFp4Group) / kFp4Group; }

// With a spare line, the rows of a tile do not all fall in one set of the cache.
Index fp4_row_bytes(const Panels& w) { return fp4_groups(w) * sizeof(Fp4Inputs) + kCacheLine; }

void quantize_fp4_row(const Panels& w, const float* x, char* out) {
  for (Index i = 0, k = 0; i < fp4_groups(w); ++i, k = min(k + kFp4Group, w.inputs)) {
    Fp4::quantize(x + k, w.inputs - k, ((Fp4Inputs*)out)[i]);
  }
}

void multiply_minifloats(const Product& job, Index row, Index rows, Index strip, char* scratch) {
  const Index ways = strip < job.gap ? job.ways : 1;
  const Index panel = strip < job.gap ? strip : strip + (job.ways - 1) * job.gap;
  if (job.weight.format == Format::kFp4) return Fp4::multiply_strip(job, row, rows, panel, ways);
  with_count<3>(ways,
                [&](auto p) { multiply_strip<Fp8, p.value>(job, row, rows, panel, scratch); });
}
