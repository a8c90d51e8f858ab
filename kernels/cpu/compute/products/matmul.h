// Matrix products. Each output is one chain of FMAs along K, so the shape of the tile that it
// falls in, and with it the row count and the thread count, cannot change a bit.
#pragma once

// Weights to fetch while a tile runs: `step` bytes further for each cache line that it reads, in
// streams that lie `gap_bytes` apart.
struct Lookahead {
  const char* at;
  Index step, gap_bytes;
};

// Activates `count` vectors that lie `step` apart.
NOINLINE void activate_sums(Activation activation, Vec* sums, Index count, Index step) {
  constexpr int kTogether = 4;
  for (; count >= kTogether; count -= kTogether, sums += kTogether * step) {
    Vec some[kTogether];
    UNROLL for (int i = 0; i < kTogether; ++i) some[i] = sums[i * step];
    activate_each(activation, some);
    UNROLL for (int i = 0; i < kTogether; ++i) sums[i * step] = some[i];
  }
  for (Index i = 0; i < count; ++i) sums[i * step] = activate(activation, sums[i * step]);
}

// Adds the bias, activates, gates and stores `sums`, which is [rows][panels][2] and is used up.
// Each of these is a pass of its own, so that its loop has nothing to decide.
NOINLINE void finish_tile(const Product& job, Index row, Index rows, Index panel, Index panels,
                          Vec* __restrict sums) {
  const Panels& w = job.weight;
  const Index stride = 2 * panels, count = rows * stride;
  const auto by_column = [&](const float* values, auto apply) ALWAYS_INLINE {
    for (Index i = 0; values && i < panels; ++i) {
      const float* own = values + (panel + i * job.gap) * kPanelWidth;
      const Vec first = load(own), second = load(own + kLanes);
      for (Index at = 2 * i; at < count; at += stride) {
        sums[at] = apply(sums[at], first), sums[at + 1] = apply(sums[at + 1], second);
      }
    }
  };
  by_column(w.column_scales, [](Vec sum, Vec scale) { return sum * scale; });
  by_column(w.bias, [](Vec sum, Vec bias) { return sum + bias; });
  const Index halves = w.gated ? 1 : 2;
  if (w.clamp.limit > 0) {
    for (Index i = 0; i < count; i += 2) sums[i] = clamped_swiglu(w.clamp, sums[i], sums[i + 1]);
  } else {
    if (w.activation != Activation::kNone) {
      activate_sums(w.activation, sums, count / 2 * halves, w.gated ? 2 : 1);
    }
    for (Index i = 0; w.gated && i < count; i += 2) sums[i] *= sums[i + 1];
  }
  const Matrix out = job.out;
  const std::int32_t* out_rows = job.out_rows;
  for (Index i = 0; i < panels; ++i) {
    const Index column = (panel + i * job.gap) * halves * kLanes, left = w.outputs - column;
    const bool is_plain = halves == 2 && left >= kPanelWidth && !job.accumulate;
    const Vec* y = sums + 2 * i;
    for (Index r = row; r < row + rows; ++r, y += stride) {
      float* to = out.data + (out_rows ? out_rows[r] : r) * out.stride + column;
      if (is_plain) {
        write(to, y[0]), write(to + kLanes, y[1]);
        continue;
      }
      for (Index half = 0; half < halves; ++half, to += kLanes) {
        const Index n = left - half * kLanes;
        store_up_to(to, n, job.accumulate ? load_up_to(to, n) + y[half] : y[half]);
      }
    }
  }
}

// Fetches a panel's scales and biases, for which `finish_tile` would otherwise wait.
INLINE void fetch_columns(const Product& job, Index panel) {
  const float* const by_column[] = {job.weight.column_scales, job.weight.bias};
  for (const float* columns : by_column) {
    for (Index byte = 0; columns && byte <= kPanelWidth * 4; byte += kCacheLine) {
      fetch((const char*)(columns + panel * kPanelWidth) + byte);
    }
  }
}

// Fetches where a tile's outputs go. Its rows lie too far apart for the hardware to do so.
INLINE void fetch_outputs(const Product& job, Index row, Index rows, Index panel, Index panels) {
  const Index width = job.weight.gated ? kLanes : kPanelWidth;
  for (Index r = row; r < row + rows; ++r) {
    const float* out = job.out.data + (job.out_rows ? job.out_rows[r] : r) * job.out.stride;
    for (Index i = 0; i < panels; ++i) __builtin_prefetch(out + (panel + i * job.gap) * width, 1);
  }
}

INLINE const char* input_row(const Product& job, Index row) {
  return job.x + (job.x_rows ? job.x_rows[row] : row) * job.x_stride_bytes;
}

template <int R, int V>
INLINE void accumulate(const Vec (&weights)[V], const float* const* x, Index k, Vec (&sums)[R][V]) {
  UNROLL for (int r = 0; r < R; ++r) {
    const Vec input = splat(x[r][k]);
    UNROLL for (int v = 0; v < V; ++v) add_product(sums[r][v], input, weights[v]);
  }
}

template <class T, int R, int P>
INLINE void accumulate_step(const char* w, Index gap_bytes, const float* const* x, Index k,
                            Vec (&sums)[R][2 * P]) {
  Vec weights[2 * P];
  UNROLL for (int p = 0; p < P; ++p) T::load_pair(w + p * gap_bytes, weights + 2 * p);
  accumulate(weights, x, k, sums);
}

// Does `finish_tile`'s work from the registers, if that is only to add a bias and store.
template <int R, int V>
INLINE bool finish_plain_tile(const Product& job, Index row, Index panel, Vec (&sums)[R][V]) {
  const Panels& w = job.weight;
  const Index step = job.gap * kPanelWidth, first = panel * kPanelWidth;
  if (w.gated || w.activation != Activation::kNone || w.column_scales || job.accumulate ||
      job.out_rows || first + (V / 2 - 1) * step + kPanelWidth > w.outputs) {
    return false;
  }
  const Matrix out = job.out;
  const float* biases = w.bias;
  UNROLL for (int v = 0; v < V; ++v) {
    const Index column = first + v / 2 * step + v % 2 * kLanes;
    if (biases) {
      const Vec bias = load(biases + column);
      UNROLL for (int r = 0; r < R; ++r) sums[r][v] += bias;
    }
    float* to = out.data + row * out.stride + column;
    UNROLL for (int r = 0; r < R; ++r) write(to + r * out.stride, sums[r][v]);
  }
  return true;
}

// When this many tiles share the fetching, each fetches only one line in this many that it reads.
constexpr Index kManyTiles = 4;

// Gives true if it has stored the tile's outputs itself. Otherwise it leaves the sums in `out`.
template <class T, int R, int P, Index kLinesPerFetch = 1>
NOINLINE bool float_tile(const Product& job, Index row, Index panel, Lookahead ahead, Vec* out) {
  constexpr Index kStepBytes = kPanelWidth * sizeof(typename T::Element);
  constexpr Index kSteps = max(2, kLinesPerFetch) * kCacheLine / kStepBytes;
  const Index inputs = job.weight.inputs, gap_bytes = job.gap * job.weight.panel_bytes;
  const char* w = job.weight.data + panel * job.weight.panel_bytes;
  const float* x[R];
  Vec sums[R][2 * P];
  UNROLL for (int r = 0; r < R; ++r) x[r] = (const float*)input_row(job, row + r);
  clear(sums);
  Index k = 0;
  for (; k + kSteps <= inputs; k += kSteps) {
    UNROLL for (Index i = 0; i < kSteps; ++i, w += kStepBytes) {
      UNROLL for (Index byte = i * kStepBytes; byte < (i + 1) * kStepBytes; byte += kCacheLine) {
        if (byte % (kLinesPerFetch * kCacheLine) != 0) continue;
        UNROLL for (int p = 0; p < P; ++p) fetch(ahead.at + p * ahead.gap_bytes);
        ahead.at += ahead.step;
      }
      accumulate_step<T, R, P>(w, gap_bytes, x, k + i, sums);
    }
  }
  for (; k < inputs; ++k, w += kStepBytes) accumulate_step<T, R, P>(w, gap_bytes, x, k, sums);
  if (kLinesPerFetch > 1 && finish_plain_tile(job, row, panel, sums)) return true;
  UNROLL for (int i = 0; i < R * 2 * P; ++i) out[i] = sums[i / (2 * P)][i % (2 * P)];
  return false;
}

// The steps from `first` to `end` of P compact panels, and what it takes to unpack them.
template <int P>
struct Stretch {
  Index first = 0, end;
  const Exception* exceptions[P];  // the next of each panel
  Ints tables[P];
  Bits* kept = nullptr;  // the weights as bf16, in the order in which a tile reads them

  Stretch(const Product& job, Index panel) : end(job.weight.inputs) {
    UNROLL for (int p = 0; p < P; ++p) {
      exceptions[p] = exceptions_of(job.weight, panel + p * job.gap);
      tables[p] = table_of(job.weight, panel + p * job.gap);
    }
  }
};

enum TileWork { kUnpack, kUnpackAndKeep, kReadKept };

// Carries on the sums in `out` over a stretch of compact panels.
template <int R, int P, TileWork kWork>
NOINLINE void compact_tile(const Product& job, Index row, Index panel, Lookahead ahead, Vec* out,
                           Stretch<P>& stretch) {
  constexpr Index kSteps = 4 * kCacheLine / sizeof(Vec);  // these fill three lines
  const Index gap_bytes = ahead.gap_bytes, end = stretch.end;
  const char* w = job.weight.data + panel * job.weight.panel_bytes + compact_bytes(stretch.first);
  Bits* kept = stretch.kept;
  const float* x[R];
  const Exception* exceptions[P];
  Vec sums[P][R][2];
  Masks masks;
  UNROLL for (int r = 0; r < R; ++r) x[r] = (const float*)input_row(job, row + r);
  UNROLL for (int p = 0; p < P; ++p) exceptions[p] = stretch.exceptions[p];
  UNROLL for (int i = 0; i < R * 2 * P; ++i) sums[i / 2 % P][i / (2 * P)][i % 2] = out[i];
  in_memory(masks);
  for (Index first = stretch.first; first < end; first += kSteps, w += 3 * kCacheLine) {
    UNROLL for (Index i = 0; i < kSteps; i += 2) {
      UNROLL for (Index line = 0; line < 3; ++line) {
        if (line * kSteps / 6 * 2 != i) continue;
        UNROLL for (int p = 0; p < P; ++p) fetch(ahead.at + p * gap_bytes);
        ahead.at += ahead.step;
      }
      UNROLL for (int p = 0; p < P; ++p) {
        const Index k = first + i;
        Bits steps[2];
        if (kWork != kReadKept) {
          read_steps(w + p * gap_bytes, i, k, stretch.tables[p], masks, exceptions[p], steps);
        }
        UNROLL for (int j = 0; j < 2; ++j) {
          if (kWork == kReadKept) steps[j] = *kept++;
          const Vec weights[] = {(Vec)(steps[j] << 16), (Vec)(steps[j] & masks.upper)};
          if (kWork == kUnpackAndKeep) *kept++ = steps[j];
          accumulate(weights, x, k + j, sums[p]);
          reload();
        }
      }
    }
  }
  UNROLL for (int p = 0; p < P; ++p) stretch.exceptions[p] = exceptions[p];
  UNROLL for (int i = 0; i < R * 2 * P; ++i) out[i] = sums[i / 2 % P][i / (2 * P)][i % 2];
}

// Exact integer sums within a group, and one chain of FMAs across the groups.
template <class T, int R, int P>
NOINLINE void integer_tile(const Product& job, Index row, Index panel, Lookahead ahead, Vec* out) {
  constexpr Index kQuads = kGroup / 4;
  constexpr Index kLines = (T::kHeaderBytes + T::kGroupBytes + kCacheLine - 1) / kCacheLine;
  const Index panel_bytes = job.weight.panel_bytes, gap_bytes = ahead.gap_bytes;
  const char *w = job.weight.data + panel * panel_bytes, *end = w + panel_bytes, *header = w;
  const QuantizedGroup* x[R];
  UNROLL for (int r = 0; r < R; ++r) x[r] = (const QuantizedGroup*)input_row(job, row + r);
  UNROLL for (int i = 0; i < R * 2 * P; ++i) out[i] = Vec{};
  Masks masks;
  in_memory(masks);
  const Index header_groups = job.weight.header_groups;
  for (Index left = 0; w < end; w += T::kGroupBytes, --left) {
    const char* line = ahead.at;
    ahead.at += ahead.step * T::kGroupBytes / kCacheLine;
    if (left == 0) {
      header = w, left = header_groups, w += T::kHeaderBytes;
      ahead.at += ahead.step * T::kHeaderBytes / kCacheLine;
    }
    Ints dots[R][2 * P];
    UNROLL for (Index quad = 0; quad < kQuads; ++quad) {
      UNROLL for (Index i = 0; i < kLines; ++i) {
        if (i * kQuads / kLines != quad) continue;
        UNROLL for (int p = 0; p < P; ++p) fetch(line + p * gap_bytes);
        line += ahead.step;
      }
      Ints weights[2 * P];
      UNROLL for (int v = 0; v < 2 * P; ++v) {
        weights[v] = T::weights(w + v / 2 * gap_bytes, v % 2, quad, masks);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints input = load_quad(x[r]->values + 4 * quad);
        UNROLL for (int v = 0; v < 2 * P; ++v) {
          if (quad == 0) dots[r][v] = (T::kHasZero ? 0 : x[r]->total) + Ints{};
          dots[r][v] = (T::kShort ? dot_short : dot_int8)(dots[r][v], weights[v], input);
        }
      }
      reload();
    }
    UNROLL for (int p = 0; p < P; ++p) {
      Vec scales[2], zeros[2], products[R][2];
      T::load_header(header + p * gap_bytes, scales, zeros);
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const Ints sums = dots[r][2 * p + half];
          Vec& dot = products[r][half] = to_floats(T::kShort ? total_short(sums) : sums);
          if (T::kHasZero) dot = fma(zeros[half], splat(read<float>(&x[r]->total)), dot);
        }
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Vec scale = splat(x[r]->scale);
        UNROLL for (int half = 0; half < 2; ++half) {
          Vec& sum = out[(r * P + p) * 2 + half];
          sum = fma(products[r][half], scales[half] * scale, sum);
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) x[r] += 1;
    reload();
  }
}

// As many rows as leave room in the registers for P panels' sums, a step of their weights, an
// input and a mask.
template <int P>
constexpr int kMostRows = max(1, min(kTileRows, (kRegisters - 2 * P - 2) / (2 * P)));

// Four streams, each fetched less far ahead, read faster than three on the AVX2 CPU that was timed.
constexpr int kMostWays = kLanes == 8 ? 4 : 3;

constexpr Index kKeptBytes = 24 << 10;

// Runs P compact panels over several tiles of rows. The first tile unpacks a stretch for the rest,
// and all share the fetching of the next. Whole panels would push the rows out of the L2 cache.
template <int P>
void multiply_by_stretches(const Product& job, Index row, Index rows, Index panel, char* scratch) {
  constexpr Index kSteps = kKeptBytes / (P * sizeof(Vec));
  static_assert(kSteps % kCompactSteps == 0);
  const Index tiles = ceil_div(rows, kTileRows), least = rows / tiles, taller = rows % tiles;
  const char* w = job.weight.data + panel * job.weight.panel_bytes;
  Stretch<P> stretch(job, panel);
  stretch.kept = (Bits*)scratch;
  Vec* sums = (Vec*)(scratch + kKeptBytes);
  for (Index i = 0; i < rows * 2 * P; ++i) sums[i] = Vec{};
  Lookahead ahead = {w, ceil_div(kCacheLine, tiles), job.gap * job.weight.panel_bytes};
  for (; stretch.first < job.weight.inputs; stretch.first = stretch.end) {
    stretch.end = min(job.weight.inputs, stretch.first + kSteps);
    const Index share_bytes = compact_bytes(stretch.end - stretch.first) / tiles;
    ahead.at = w + compact_bytes(stretch.first + kSteps);
    for (Index tile = 0, done = 0; tile < tiles; ++tile, ahead.at += share_bytes) {
      const Index height = least + (tile >= tiles - taller);
      with_count<kTileRows>(height, [&](auto r) {
        if constexpr (2 * r.value >= kTileRows) {  // Lower tiles occur only alone.
          const auto run = tile == 0 ? compact_tile<r.value, P, kUnpackAndKeep>
                                     : compact_tile<r.value, P, kReadKept>;
          run(job, row + done, panel, ahead, sums + done * 2 * P, stretch);
        }
      });
      done += height;
    }
  }
  finish_tile(job, row, rows, panel, P, sums);
}

// Runs P panels over all the rows, in tiles of nearly equal height.
template <class T, int P>
void multiply_strip(const Product& job, Index row, Index rows, Index panel, char* scratch) {
  constexpr Index kStreamAheadBytes = P == 1 ? 4096 : P > 2 && kMostWays == 4 ? 384 : 768;
  const Index tiles = ceil_div(rows, kMostRows<P>), panel_bytes = job.weight.panel_bytes;
  const char* w = job.weight.data + panel * panel_bytes;
  for (Index p = 0; p < P; ++p) fetch_columns(job, panel + p * job.gap);
  if constexpr (std::is_same_v<T, Compact> && kMostRows<P> == kTileRows) {
    if (tiles > 1) return multiply_by_stretches<P>(job, row, rows, panel, scratch);
  }
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index height = rows / tiles + (tile < rows % tiles);
    // A lone tile streams. Several share the fetching of the next strip, which hides all of it.
    const Lookahead ahead = {
        w + (tiles == 1 ? kStreamAheadBytes : panel_bytes + tile * panel_bytes / tiles),
        ceil_div(kCacheLine, tiles), job.gap * panel_bytes};
    Vec sums[kMostRows<P> * 2 * P];
    if (tiles > 1) fetch_outputs(job, row, height, panel, P);
    bool is_finished = false;
    with_count<kMostRows<P>>(height, [&](auto r) {
      if constexpr (requires { T::kIsInteger; }) {
        integer_tile<T, r.value, P>(job, row, panel, ahead, sums);
      } else if constexpr (std::is_same_v<T, Compact>) {
        Stretch<P> whole(job, panel);
        UNROLL for (int i = 0; i < r.value * 2 * P; ++i) sums[i] = Vec{};
        compact_tile<r.value, P, kUnpack>(job, row, panel, ahead, sums, whole);
      } else if constexpr (requires { T::kOwnTile; }) {
        T::template tile<r.value, P>(job, row, panel, ahead, sums, tile, tiles, scratch);
      } else {
        if constexpr (kMostRows<P> == kTileRows && 2 * r.value > kTileRows) {
          if (tiles >= kManyTiles) {
            const Lookahead seldom = {ahead.at, ceil_div(kManyTiles * kCacheLine, tiles),
                                      ahead.gap_bytes};
            is_finished = float_tile<T, r.value, P, kManyTiles>(job, row, panel, seldom, sums);
            return;
          }
        }
        float_tile<T, r.value, P>(job, row, panel, ahead, sums);
      }
    });
    if (!is_finished) finish_tile(job, row, height, panel, P, sums);
    row += height;
  }
}

// With few rows memory is the limit, and a core needs several streams to reach it.
Index strip_ways(const Panels& w, Index rows) {
  // A small matrix would have too few strips of four for its threads to get equal shares.
  if (rows == 1 && w.count >= 128 && w.format <= Format::kAffine8) return kMostWays;
  if (rows <= kMostRows<3>) return 3;
  // A second tile would unpack the weights again.
  const Index tiles = w.windows || w.format == Format::kInt4 ? 1 : 2;
  return rows <= tiles * kMostRows<2> || kMostRows<2> == kTileRows ? 2 : 1;
}

Index strip_scratch_bytes(const Product& job, Index rows) {
  if (job.weight.windows && rows > kTileRows) return kKeptBytes + rows * 2 * job.ways * sizeof(Vec);
  // A panel of FP8 is decoded in whole turns of 8 steps.
  const bool decoded = job.weight.format == Format::kFp8 && rows > 1;
  return decoded ? job.ways * round_up(job.weight.inputs, 8) * sizeof(Vec) : 0;
}

void multiply(const Product& job, Index row, Index rows, Index strip, char* scratch) {
  const auto run = [&](auto format) {
    using T = decltype(format);
    if (strip >= job.gap) {
      return multiply_strip<T, 1>(job, row, rows, strip + (job.ways - 1) * job.gap, scratch);
    }
    with_count<kMostWays>(
        job.ways, [&](auto p) { multiply_strip<T, p.value>(job, row, rows, strip, scratch); });
  };
  if (job.weight.windows) return run(Compact());
  const Format format = job.weight.format;
  is_integer(format) ? with_integer_format(format, run) : with_float_format(format, run);
}
