// A few queries against one span of keys and values.
//
// A score is one FMA chain along the head, and an output one chain along the positions that its
// query sees. Neither depends on which queries share the tile.
#pragma once

struct Query {
  const float* values;
  Index first, end;  // the slots of the span that it sees; never empty
  float* state;      // where its result belongs
};

template <class T>
struct Span {
  const typename T::Element* keys[kSpan / kLanes];  // each [dim][kLanes]
  const typename T::Element* values[kSpan];         // each [dim]
  // Pages are too short for the hardware to fetch ahead. So a span's first tile fetches its values
  // while it scores, and the keys of the span to come while it mixes.
  bool fetching;
  Index dim, keys_to_values;
  const typename T::Element* coming_keys[kSpan / kLanes];
};

// A partial result is its weighted values, padded to whole vectors, then these two.
enum { kPartialMax, kPartialSum };

INLINE Index padded_dim(const Attention& job) { return round_up(job.cache.value_dim, kLanes); }
Index partial_floats(const Attention& job) { return padded_dim(job) + kLanes; }

template <int R>
constexpr int kTileVectors = kRegisters == 32 || R <= kTileRows / 2 ? 4 : 2;

// Adds `row(r) * column(v)` to each sum, holding the shorter side in registers.
template <int R, int V, class Row, class Column>
INLINE void add_outer_product(Vec (&sums)[R][V], Row row, Column column) {
  constexpr bool kHoldRows = R < V;
  constexpr int kHeld = min(R, V), kPassing = max(R, V);
  Vec held[kHeld];
  UNROLL for (int i = 0; i < kHeld; ++i) held[i] = kHoldRows ? row(i) : column(i);
  UNROLL for (int j = 0; j < kPassing; ++j) {
    const Vec passing = kHoldRows ? column(j) : row(j);
    UNROLL for (int i = 0; i < kHeld; ++i) {
      add_product(kHoldRows ? sums[i][j] : sums[j][i], held[i], passing);
    }
  }
}

// Slots that a query does not see get any score at all, NaN included.
template <class T, int R>
NOINLINE void score(const Span<T>& span, const Query* queries, Index dim, Index first, Index end,
                    float (*scores)[kSpan]) {
  constexpr int V = kTileVectors<R>;
  constexpr Index kDimsPerLine = kCacheLine / (kLanes * sizeof(typename T::Element));
  const bool fetching = span.fetching;
  const Index first_vector = first / kLanes, last_vector = (end - 1) / kLanes;
  const float* q[R];
  UNROLL for (int r = 0; r < R; ++r) q[r] = queries[r].values;
  for (Index at = first_vector / V * V; at <= last_vector; at += V) {
    const typename T::Element* keys[V];
    UNROLL for (int v = 0; v < V; ++v) {
      keys[v] = span.keys[min(max(at + v, first_vector), last_vector)];
    }
    Vec sums[R][V];
    clear(sums);
    _Pragma("GCC unroll 2") for (Index d = 0; d < dim; ++d) {
      if (fetching && d % kDimsPerLine == 0) {
        UNROLL for (int v = 0; v < V; ++v) fetch(keys[v] + d * kLanes + span.keys_to_values);
      }
      add_outer_product(sums, [&](int r) { return splat(q[r][d]); },
                        [&](int v) { return T::load(keys[v] + d * kLanes); });
    }
    UNROLL for (int i = 0; i < R * V; ++i) {
      write(scores[i / V] + (at + i % V) * kLanes, sums[i / V][i % V]);
    }
  }
}

// Turns the scores that the query sees into weights of at most 1.
NOINLINE void exponentiate(const Query& query, float cap, float* scores, float* totals) {
  const Index first = query.first / kLanes * kLanes, end = round_up(query.end, kLanes);
  if (cap != 0) softcap(scores + first, end - first, cap);
  const auto hide = [&](Index at) {
    const Ints slot = lane_numbers() + std::int32_t(at);
    const Ints seen = (slot >= std::int32_t(query.first)) & (slot < std::int32_t(query.end));
    write(scores + at, seen ? load(scores + at) : splat(-kInfinity));
  };
  if (first != query.first) hide(first);
  if (end != query.end) hide(end - kLanes);
  Vec top = splat(-kInfinity);
  for (Index at = first; at < end; at += kLanes) top = larger(top, load(scores + at));
  const float highest = lane_max(top);
  totals[kPartialSum] = row_sum(first, end, [&](Vec sum, Index at) ALWAYS_INLINE {
    const Vec weight = exp(load(scores + at) - highest);
    write(scores + at, weight);
    return sum + weight;
  });
  totals[kPartialMax] = highest;
}

// The slots that some query of a tile sees, and within them those that every one does.
struct Reach {
  Index first, common_first, common_end, end;
};

template <class T, int R, int V, bool kRagged>
INLINE void mix_slots(const Span<T>& span, const Query* queries, const float (*weights)[kSpan],
                      Index first, Index end, Index d, Vec (&sums)[R][V]) {
  constexpr Index kLineElements = kCacheLine / sizeof(typename T::Element);
  constexpr int kLaneBits = __builtin_ctz(kLanes);
  const bool fetching = span.fetching;
  for (Index slot = first; slot < end; ++slot) {
    const auto weight = [&](int r) { return splat(weights[r][slot]); };
    const auto value = [&](int v) { return T::load(span.values[slot] + d + v * kLanes); };
    if constexpr (!kRagged) {
      if (fetching) {
        const auto* coming = span.coming_keys[slot >> kLaneBits] + (slot & (kLanes - 1)) * span.dim;
        UNROLL for (Index i = 0; i < V * kLanes; i += kLineElements) fetch(coming + d + i);
      }
      add_outer_product(sums, weight, value);
      continue;
    }
    UNROLL for (int r = 0; r < R; ++r) {
      // Skipped, not multiplied by zero: the value may be NaN.
      if (slot < queries[r].first || slot >= queries[r].end) continue;
      UNROLL for (int v = 0; v < V; ++v) add_product(sums[r][v], weight(r), value(v));
    }
  }
}

// Lanes past the head's end read the next slot, and are never used.
template <class T, int R, int V>
NOINLINE void mix(const Span<T>& span, const Query* queries, const float (*weights)[kSpan],
                  const Reach& reach, Index d, float* out, Index stride) {
  Vec sums[R][V];
  clear(sums);
  mix_slots<T, R, V, true>(span, queries, weights, reach.first, reach.common_first, d, sums);
  mix_slots<T, R, V, false>(span, queries, weights, reach.common_first, reach.common_end, d, sums);
  mix_slots<T, R, V, true>(span, queries, weights, reach.common_end, reach.end, d, sums);
  UNROLL for (int i = 0; i < R * V; ++i) {
    write(out + i / V * stride + d + i % V * kLanes, sums[i / V][i % V]);
  }
}

INLINE Reach reach_of(const Query* queries, Index count) {
  Reach reach = {kSpan, 0, kSpan, 0};
  for (const Query* q = queries; q < queries + count; ++q) {
    reach = {min(reach.first, q->first), max(reach.common_first, q->first),
             min(reach.common_end, q->end), max(reach.end, q->end)};
  }
  reach.common_end = max(reach.common_end, reach.common_first);
  return reach;
}

// Writes one partial result per query.
template <class T>
void attend_tile(const Attention& job, const Span<T>& span, const Query* queries, Index count,
                 float* partials) {
  const Index dim = padded_dim(job), stride = partial_floats(job);
  const Reach reach = reach_of(queries, count);
  alignas(kCacheLine) float scores[kTileRows][kSpan];
  with_count<kTileRows>(count, [&](auto rows) {
    score<T, rows.value>(span, queries, job.cache.head_dim, reach.first, reach.end, scores);
  });
  for (Index r = 0; r < count; ++r) {
    exponentiate(queries[r], job.softcap, scores[r], partials + r * stride + dim);
  }
  with_count<kTileRows>(count, [&](auto rows) {
    constexpr int R = rows.value, V = kTileVectors<R>;
    Index d = 0;
    for (; d + V * kLanes <= dim; d += V * kLanes) {
      mix<T, R, V>(span, queries, scores, reach, d, partials, stride);
    }
    for (; d < dim; d += kLanes) mix<T, R, 1>(span, queries, scores, reach, d, partials, stride);
  });
}
