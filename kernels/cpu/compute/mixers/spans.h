// Attention both ways within whole sequences, which have no pages. Keys and values are copied from
// the step's own rows, kSpan at a time, and meet the queries as in attention_block.h.
#pragma once

// The greatest score of a query that has seen no key. An infinity less itself would give NaN.
constexpr float kNoTop = -__FLT_MAX__;

// Norms and rotates a row's heads in place, and scales its queries. `job` has `queries_only` set.
void prepare_row(const Attention& job, Index row, Index position) {
  store_token(job, {nullptr, row, position, 0});
  const Index dim = job.cache.head_dim, kv_heads = job.cache.kv_heads;
  float* key = job.qkv.data + row * job.qkv.stride + job.heads * dim;
  for (Index h = 0; h < kv_heads; ++h, key += dim) {
    float* value = key + kv_heads * dim;
    prepare_head(job, job.k_norm, position, key);
    if (job.v_norm.weight) normalize(job.v_norm, value, nullptr, value, dim);
  }
}

Index bundle_scratch_bytes(const Attention& job, Index queries) {
  const Index span = kSpan * (job.cache.head_dim + padded_dim(job));
  return (span + round_up(queries, kLanes) * block_rows(job)) * sizeof(float);
}

// Some neighbouring keys of a sequence, from position `first` on.
struct KeyRun {
  WideSpan wide;  // its values are `count` deep
  Index first, count;
};

void copy_keys(const Attention& job, const Bundle& bundle, const KeyRun& run) {
  const Index dim = job.cache.head_dim, stride = job.qkv.stride;
  const Index column = (job.heads + bundle.head / group_size(job)) * dim;
  const float* first = job.qkv.data + (bundle.first_row + run.first) * stride + column;
  const float* keys[kSpan + kLanes];
  for (Index i = 0; i < round_up(run.count, kLanes) + kLanes; ++i) {
    keys[i] = first + min(i, run.count - 1) * stride;
  }
  for (Index i = 0; i < run.count; i += kLanes) {
    transpose_keys(keys + i, keys + i + kLanes, dim, run.wide.keys + i * dim);
  }
  for (Index i = 0; i < run.count; ++i) {
    const float* value = keys[i] + job.cache.kv_heads * dim;
    for (Index d = 0; d < dim; d += kLanes) {
      write(run.wide.values + d * run.count + i * kLanes, load_up_to(value + d, dim - d));
    }
  }
}

// `scores` has `width` queries for each key. The first key lies `ahead` of the first query.
void bias_and_mask(const Attention& job, const Bundle& bundle, float* scores, Index keys,
                   Index width, Index ahead) {
  const Index far = bundle.far;
  for (Index key = 0; key < keys; ++key, ++ahead, scores += width) {
    for (Index q = 0; bundle.bias && q < width; ++q) {
      scores[q] += bundle.bias[far + max(-far, min(ahead - q, far))];
    }
    for (Index q = 0; q < min(width, ahead - job.window + 1); ++q) scores[q] = -kInfinity;
    for (Index q = max(0, ahead + job.window); q < width; ++q) scores[q] = -kInfinity;
  }
}

// A head's rows lie too far apart for the hardware to fetch them, and a short sequence would spend
// much of its time waiting for them. Its thread is likely to take its next head next.
INLINE void fetch_next_head(const Attention& job, const Bundle& bundle, Index first, Index end) {
  const Index dim = job.cache.head_dim, head = bundle.head + 1;
  const Index key = (job.heads + head / group_size(job)) * dim, to_value = job.cache.kv_heads * dim;
  for (Index row = bundle.first_row + first; row < bundle.first_row + end; ++row) {
    const float* qkv = job.qkv.data + row * job.qkv.stride;
    for (Index d = 0; d < dim; d += kCacheLine / sizeof(float)) {
      fetch(qkv + head * dim + d), fetch(qkv + key + d), fetch(qkv + key + to_value + d);
      __builtin_prefetch(job.out.data + row * job.out.stride + head * dim + d, 1);
    }
  }
}

template <int V>
NOINLINE void attend_keys(const Attention& job, const Bundle& bundle, const KeyRun& run,
                          Index first_query, float* block) {
  constexpr Index kWidth = V * kLanes;
  const Index dim = job.cache.head_dim, slots = round_up(run.count, 4);
  const Index ahead = run.first - first_query;
  if (ahead - kWidth + 1 >= job.window || ahead + run.count - 1 <= -job.window) return;
  alignas(kCacheLine) float scores[kSpan * kWidth];
  const bool fetching = first_query == 0 && bundle.queries == bundle.rows;
  for (Index slot = 0; slot < run.count; slot += kBlockRows) {
    if (fetching && bundle.head + 1 < job.heads) {
      const Index first = run.first + slot;
      fetch_next_head(job, bundle, first, min(first + kBlockRows, bundle.rows));
    }
    multiply_block<V>(run.wide.keys, slot, dim, block, scores + slot * kWidth);
  }
  if (job.softcap != 0) softcap(scores, run.count * kWidth, job.softcap);
  if (bundle.bias || job.window < bundle.rows) {
    bias_and_mask(job, bundle, scores, run.count, kWidth, ahead);
  }
  for (Index i = run.count * kWidth; i < slots * kWidth; ++i) scores[i] = -kInfinity;
  float *results = block + dim * kWidth, *totals = results + padded_dim(job) * kWidth;
  Joining joinings[V];
  _Pragma("GCC unroll 1") for (int v = 0; v < V; ++v) {
    joinings[v] = weigh_lanes(scores + v * kLanes, slots, kWidth, kNoTop, totals + v * kLanes);
  }
  SpanFetcher nothing = {};
  mix_block<V>(job, run.wide.values, run.count, scores, joinings, results, nothing);
}

// Lanes past the last query repeat it, and are never read back.
void start_block(const Attention& job, const float* first, Index queries, Index width,
                 float* block) {
  const Index dim = job.cache.head_dim;
  for (Index lane = 0; lane < width; lane += kLanes) {
    for (Index d = 0; d < dim; d += kLanes) {
      Bits square[kLanes];
      UNROLL for (Index i = 0; i < kLanes; ++i) {
        const float* query = first + min(lane + i, queries - 1) * job.qkv.stride;
        square[i] = (Bits)load_up_to(query + d, dim - d);
      }
      transpose_square(square);
      // Rows past the head's end fall among the results, which are cleared below.
      UNROLL for (Index i = 0; i < kLanes; ++i) write(block + (d + i) * width + lane, square[i]);
    }
  }
  __builtin_memset(block + dim * width, 0, (block_rows(job) - dim) * width * sizeof(float));
  float* tops = block + (dim + padded_dim(job) + kPartialMax) * width;
  for (Index lane = 0; lane < width; ++lane) tops[lane] = kNoTop;
}

void end_block(const Attention& job, const float* block, Index queries, Index width, float* out) {
  const Index dim = job.cache.head_dim;
  const float* results = block + dim * width;
  const Index stride = job.out.stride;
  for (Index lane = 0; lane < width; lane += kLanes) {
    const Vec inverse = 1.0f / load(results + (padded_dim(job) + kPartialSum) * width + lane);
    for (Index d = 0; d < dim; d += kLanes) {
      Bits square[kLanes];
      UNROLL for (Index i = 0; i < kLanes; ++i) {
        square[i] = (Bits)(load(results + (d + i) * width + lane) * inverse);
      }
      transpose_square(square);
      UNROLL for (Index i = 0; i < kLanes; ++i) {
        if (lane + i < queries) store_up_to(out + (lane + i) * stride + d, dim - d, (Vec)square[i]);
      }
    }
  }
}

void attend_bundle(const Attention& job, const Bundle& bundle, char* scratch) {
  const Index dim = job.cache.head_dim, rows = block_rows(job), queries = bundle.queries;
  const Index row = bundle.first_row + bundle.first_query, column = bundle.head * dim;
  const WideSpan wide = {(float*)scratch, (float*)scratch + kSpan * dim};
  float* blocks = wide.values + kSpan * padded_dim(job);
  for_each_block(queries, [&](Index first, Index vectors) {
    const float* query = job.qkv.data + (row + first) * job.qkv.stride + column;
    start_block(job, query, queries - first, vectors * kLanes, blocks + first * rows);
  });
  const Index end = min(bundle.rows, bundle.first_query + queries - 1 + job.window);
  for (Index start = first_span_start(job, bundle.first_query); start < end; start += kSpan) {
    const KeyRun run = {wide, start, min(kSpan, bundle.rows - start)};
    copy_keys(job, bundle, run);
    for_each_block(queries, [&](Index first, Index vectors) {
      with_count<kBlockVectors>(vectors, [&](auto size) {
        attend_keys<size.value>(job, bundle, run, bundle.first_query + first,
                                blocks + first * rows);
      });
    });
  }
  for_each_block(queries, [&](Index first, Index vectors) {
    float* out = job.out.data + (row + first) * job.out.stride + column;
    end_block(job, blocks + first * rows, queries - first, vectors * kLanes, out);
  });
}
