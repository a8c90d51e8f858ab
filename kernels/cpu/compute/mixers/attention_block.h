// Many queries against spans that all of them see whole, with a query in each lane.
//
// The sums are those of attention_tile.h, in the same order. But a span is widened to f32 once for
// all the queries, and nothing is reduced across lanes, so nearly all the time goes to the products.
#pragma once

// A tile is kBlockRows keys, or dimensions of the values, by up to kBlockVectors vectors of queries.
constexpr int kBlockRows = min(kLanes, kRegisters / 4);
constexpr int kBlockVectors = kRegisters * 3 / 4 / kBlockRows;
// With fewer queries or spans than these, the change of layout costs more than it saves.
constexpr Index kFewestBlockQueries = 32, kFewestBlockSpans = 3;

// Each is [width / kLanes][depth][kLanes], where `depth` is the side that a product sums over.
struct WideSpan {
  float* keys;    // kSpan wide, and as deep as a head
  float* values;  // as wide as a padded head, and kSpan deep
};

// Asks for the span to come, a few cache lines at a time.
struct SpanFetcher {
  const char* const* runs;  // of `run_bytes` each
  Index run_bytes, runs_left, done_bytes;

  INLINE void fetch_some() {
    for (int i = 0; i < 8 && runs_left > 0; ++i) {
      fetch(*runs + done_bytes);
      if ((done_bytes += kCacheLine) >= run_bytes) done_bytes = 0, ++runs, --runs_left;
    }
  }
};

// A block's rows of lanes are its queries' dimensions, their results' dimensions, and two totals.
INLINE Index block_rows(const Attention& job) { return job.cache.head_dim + padded_dim(job) + 2; }

INLINE Index block_scratch_floats(const Attention& job, Index queries) {
  if (queries < kFewestBlockQueries) return 0;
  const Index span = kSpan * (job.cache.head_dim + padded_dim(job));
  return span + round_up(queries, kLanes) * block_rows(job);
}

// Calls `body(first query, vectors)` for blocks of nearly equal sizes.
template <class Body>
INLINE void for_each_block(Index queries, Body body) {
  const Index vectors = ceil_div(queries, kLanes), blocks = ceil_div(vectors, kBlockVectors);
  for (Index block = 0, first = 0; block < blocks; ++block) {
    const Index size = vectors / blocks + (block < vectors % blocks);
    body(first, size);
    first += size * kLanes;
  }
}

// Lanes past the last query repeat it, and are never read back.
void fill_blocks(const Attention& job, const Query* queries, Index count, float* blocks) {
  const Index dim = job.cache.head_dim, rows = block_rows(job);
  for_each_block(count, [&](Index first, Index vectors) {
    const Index width = vectors * kLanes;
    for (Index lane = 0; lane < width; ++lane) {
      const Query& query = queries[min(first + lane, count - 1)];
      float* column = blocks + first * rows + lane;
      for (Index d = 0; d < dim; ++d) column[d * width] = query.values[d];
      for (Index d = dim; d < rows; ++d) column[d * width] = query.state[d - dim];
    }
  });
}

void empty_blocks(const Attention& job, const Query* queries, Index count, const float* blocks) {
  const Index dim = job.cache.head_dim, rows = block_rows(job);
  for_each_block(count, [&](Index first, Index vectors) {
    const Index width = vectors * kLanes;
    for (Index lane = 0; lane < min(width, count - first); ++lane) {
      const float* column = blocks + first * rows + lane;
      for (Index d = dim; d < rows; ++d) queries[first + lane].state[d - dim] = column[d * width];
    }
  });
}

template <class T>
void widen_span(const Attention& job, const Span<T>& span, const WideSpan& wide) {
  const Index run = job.cache.head_dim * kLanes, width = padded_dim(job);
  for (Index v = 0; v < kSpan / kLanes; ++v) {
    const auto* keys = span.keys[v];
    for (Index i = 0; i < run; i += kLanes) write(wide.keys + v * run + i, T::load(keys + i));
  }
  for (Index d = 0; d < width; d += kLanes) {
    float* to = wide.values + d * kSpan;
    for (Index slot = 0; slot < kSpan; ++slot) {
      write(to + slot * kLanes, T::load(span.values[slot] + d));
    }
  }
}

// The tile from `row` on of a side of a wide span, times `lanes`, which is [depth][V]. Inlined, it
// would share its registers with its caller's values, and spill its sums.
template <int V>
NOINLINE void multiply_block(const float* side, Index row, Index depth, const float* lanes,
                             float* out) {
  const float* a = side + (row & -kLanes) * depth + (row & (kLanes - 1));
  Vec sums[kBlockRows][V];
  clear(sums);
  _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
    add_outer_product(sums, [&](int r) { return splat(a[k * kLanes + r]); },
                      [&](int v) { return load(lanes + (k * V + v) * kLanes); });
  }
  UNROLL for (int i = 0; i < kBlockRows * V; ++i) write(out + i * kLanes, sums[i / V][i % V]);
}

// How a span's results join the running ones, as in `merge`.
struct Joining {
  Ints span_is_higher;
  Vec decay;
};

// Turns one vector's scores into weights, and joins their totals to the running ones. `slots` is a
// multiple of 4.
INLINE Joining weigh_lanes(float* scores, Index slots, Index stride, float lowest, float* totals) {
  Vec tops[4];
  UNROLL for (Vec& top : tops) top = splat(lowest);
  for (Index slot = 0; slot < slots; slot += 4) {
    UNROLL for (int i = 0; i < 4; ++i) {
      tops[i] = larger(tops[i], load(scores + (slot + i) * stride));
    }
  }
  const Vec top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
  Vec sums[kSumLanes] = {};
  for (Index slot = 0; slot < slots; slot += 4) {
    Vec weights[4];
    UNROLL for (int i = 0; i < 4; ++i) weights[i] = load(scores + (slot + i) * stride) - top;
    exp_each(weights);
    UNROLL for (int i = 0; i < 4; ++i) {
      write(scores + (slot + i) * stride, weights[i]);
      sums[(slot & (kSumLanes - 1)) + i] += weights[i];
    }
  }
  for (Index half = kSumLanes / 2; half > 0; half /= 2) {
    for (Index lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  float *top_at = totals + kPartialMax * stride, *sum_at = totals + kPartialSum * stride;
  const Vec old_top = load(top_at), old_sum = load(sum_at), decay = exp(-magnitude(old_top - top));
  const Ints higher = top > old_top;
  write(sum_at, (higher ? old_sum : sums[0]) * decay + (higher ? sums[0] : old_sum));
  write(top_at, higher ? top : old_top);
  return {higher, decay};
}

// Weighs the values of so many slots, and joins their sums to the running results.
template <int V>
INLINE void mix_block(const Attention& job, const float* values, Index slots, const float* weights,
                      const Joining* joinings, float* results, SpanFetcher& fetcher) {
  constexpr Index kWidth = V * kLanes;
  for (Index d = 0, padded = padded_dim(job); d < padded; d += kBlockRows) {
    alignas(kCacheLine) float tile[kBlockRows * kWidth];
    fetcher.fetch_some();
    multiply_block<V>(values, d, slots, weights, tile);
    UNROLL for (int i = 0; i < kBlockRows * V; ++i) {
      float* result = results + d * kWidth + i * kLanes;
      const Vec old = load(result), mixed = load(tile + i * kLanes);
      const auto& [higher, decay] = joinings[i % V];
      write(result, fma(higher ? old : mixed, decay, higher ? mixed : old));
    }
  }
}

template <int V>
NOINLINE void attend_block(const Attention& job, const WideSpan& span, float* block,
                           SpanFetcher& fetcher) {
  constexpr Index kWidth = V * kLanes;
  const Index dim = job.cache.head_dim, padded = padded_dim(job);
  float* results = block + dim * kWidth;
  alignas(kCacheLine) float scores[kSpan * kWidth];
  for (Index slot = 0; slot < kSpan; slot += kBlockRows) {
    fetcher.fetch_some();
    multiply_block<V>(span.keys, slot, dim, block, scores + slot * kWidth);
  }
  if (job.softcap != 0) softcap(scores, kSpan * kWidth, job.softcap);
  Joining joinings[V];
  _Pragma("GCC unroll 1") for (int v = 0; v < V; ++v) {
    float* totals = results + padded * kWidth + v * kLanes;
    joinings[v] = weigh_lanes(scores + v * kLanes, kSpan, kWidth, -kInfinity, totals);
  }
  mix_block<V>(job, span.values, kSpan, scores, joinings, results, fetcher);
}

void attend_blocks(const Attention& job, const WideSpan& span, float* blocks, Index queries,
                   SpanFetcher fetcher) {
  for_each_block(queries, [&](Index first, Index vectors) {
    with_count<kBlockVectors>(vectors, [&](auto size) {
      attend_block<size.value>(job, span, blocks + first * block_rows(job), fetcher);
    });
  });
}
