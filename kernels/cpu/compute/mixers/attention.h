// Attention over pages. Each span of kSpan absolute positions gives a partial result of its own,
// and a query's partials are merged in order, so it does not matter who computed which.
#pragma once

struct AttentionScratch {
  char* keys;       // a span's keys, where pages do not hold whole vectors of them
  float* partials;  // [kTileRows]
  float* states;    // [queries]: the merge so far
  WideSpan wide;
  float* blocks;
  Query* queries;
};

INLINE Index group_size(const Attention& job) { return job.heads / job.cache.kv_heads; }

Index attention_scratch_bytes(const Attention& job, Index tokens) {
  const Index queries = tokens * group_size(job);
  const Index floats = kSpan * job.cache.head_dim + (kTileRows + queries) * partial_floats(job);
  return (floats + block_scratch_floats(job, queries)) * sizeof(float) + queries * sizeof(Query);
}

INLINE AttentionScratch carve(const Attention& job, Index tokens, char* scratch) {
  float* partials = (float*)scratch + kSpan * job.cache.head_dim;
  float* states = partials + kTileRows * partial_floats(job);
  const Index queries = tokens * group_size(job);
  float* keys = states + queries * partial_floats(job);
  Query* list = (Query*)(keys + block_scratch_floats(job, queries));
  if (queries < kFewestBlockQueries) return {scratch, partials, states, {}, nullptr, list};
  float* values = keys + kSpan * job.cache.head_dim;
  return {scratch, partials, states, {keys, values}, values + kSpan * padded_dim(job), list};
}

// A span of one sequence, for one KV head.
struct Place {
  const Token* token;
  Index kv_head, start;
};

INLINE Index first_span_start(const Attention& job, Index position) {
  return max(position + 1 - job.window, 0) / kSpan * kSpan;
}

INLINE Index last_seen(const Attention& job, const Token& token) {
  return token.position + (job.sees_ahead ? token.ahead : 0);
}

// Finds the vectors of keys that hold slots [first, end), where pages hold whole vectors.
template <class T>
INLINE void find_keys(const Pages& cache, const Place& place, Index first, Index end,
                      const typename T::Element** keys) {
  const Index size = cache.page_size, position = place.start + first / kLanes * kLanes;
  const std::int32_t* page = place.token->pages + position / size;
  for (Index v = first / kLanes, slot = position % size; v * kLanes < end; ++v, slot += kLanes) {
    if (slot == size) slot = 0, ++page;
    keys[v] = page_keys<T>(cache, *page, place.kv_head) + slot * cache.head_dim;
  }
}

template <class T>
void find_span(const Pages& cache, const Place& place, const Reach& reach, const Place& coming,
               Span<T>& span) {
  const Index dim = span.dim = cache.head_dim, to_values = cache.page_size * dim;
  span.keys_to_values = to_values, span.fetching = true;
  find_keys<T>(cache, place, reach.first, reach.end, span.keys);
  for (Index v = reach.first / kLanes; v * kLanes < reach.end; ++v) {
    const auto* values = span.keys[v] + to_values;
    UNROLL for (Index i = 0; i < kLanes; ++i) span.values[v * kLanes + i] = values + i * dim;
  }
  for (auto& keys : span.coming_keys) keys = span.keys[reach.first / kLanes];
  if (!coming.token || coming.token->position < coming.start) return;
  const Index slots = min(coming.token->position + 1 - coming.start, kSpan);
  find_keys<T>(cache, coming, 0, slots, span.coming_keys);
}

// For any other page size, and from latent pages, keys are copied into the same shape.
template <class T>
void gather_span(const Pages& cache, const Place& place, const Reach& reach, char* scratch,
                 Span<T>& span) {
  const Index dim = span.dim = cache.head_dim, size = cache.page_size;
  span.keys_to_values = 0, span.fetching = false;
  const Index to_value = cache.latent ? dim - cache.value_dim : size * dim;
  const Index first = reach.first / kLanes * kLanes, end = round_up(reach.end, kLanes);
  const typename T::Element* keys[kSpan + kLanes];
  // A slot that no query sees may have no page, so the nearest one that is seen stands in.
  for (Index at = first; at < end + kLanes; ++at) {
    const Index position = place.start + min(max(at, reach.first), reach.end - 1);
    const Index page = place.token->pages[position / size];
    keys[at] = page_keys<T>(cache, page, place.kv_head) + position % size * dim;
  }
  for (Index at = first; at < end; at += kLanes) {
    auto* vector = (typename T::Element*)scratch + at * dim;
    transpose_keys(keys + at, keys + at + kLanes, dim, vector);
    span.keys[at / kLanes] = vector;
    for (Index i = at; i < at + kLanes; ++i) span.values[i] = keys[i] + to_value;
  }
}

// The states of some tokens' queries before their first span. A sink is a score that has no value.
INLINE void start_states(const Attention& job, Index kv_head, float* states, Index tokens) {
  const Index group = group_size(job), stride = partial_floats(job);
  __builtin_memset(states, 0, tokens * group * stride * sizeof(float));
  for (Index i = 0; i < tokens * group; ++i) {
    float* totals = states + i * stride + padded_dim(job);
    totals[kPartialMax] = job.sinks ? job.sinks[kv_head * group + i % group] : -kInfinity;
    totals[kPartialSum] = job.sinks ? 1 : 0;
  }
}

INLINE void merge(float* state, const float* partial, Index dim) {
  const float old_max = state[dim + kPartialMax], new_max = partial[dim + kPartialMax];
  const Vec decay = exp(-magnitude(splat(old_max - new_max)));
  const float* higher = new_max > old_max ? partial : state;
  const float* lower = new_max > old_max ? state : partial;
  for (Index d = 0; d < dim; d += kLanes) {
    write(state + d, fma(load(lower + d), decay, load(higher + d)));
  }
  state[dim + kPartialSum] = lower[dim + kPartialSum] * decay[0] + higher[dim + kPartialSum];
  state[dim + kPartialMax] = higher[dim + kPartialMax];
}

void write_outputs(const Attention& job, const Token& token, Index kv_head, const float* state) {
  const Index dim = job.cache.value_dim, group = group_size(job);
  float* out = job.out.data + token.row * job.out.stride + kv_head * group * dim;
  for (Index h = 0; h < group; ++h, out += dim, state += partial_floats(job)) {
    const float inverse = 1 / state[padded_dim(job) + kPartialSum];
    for (Index d = 0; d < dim; d += kLanes) {
      store_up_to(out + d, dim - d, load(state + d) * inverse);
    }
  }
}

// Lists the token's queries for one KV head, unless they see nothing of the span.
INLINE Index list_queries(const Attention& job, const Token& token, Index kv_head, Index start,
                          float* states, Query* out) {
  const Index first = max(token.position + 1 - job.window - start, 0);
  const Index end = min(last_seen(job, token) + 1 - start, kSpan);
  if (first >= end) return 0;
  const Index group = group_size(job), dim = job.cache.head_dim;
  const float* q = job.qkv.data + token.row * job.qkv.stride + kv_head * group * dim;
  for (Index h = 0; h < group; ++h) {
    out[h] = {q + h * dim, first, end, states + h * partial_floats(job)};
  }
  return group;
}

// Attends the listed queries to one span, whose pages they share. With `merging`, each one's
// partial result is merged into its state. Otherwise it is written in the state's place.
template <class T>
void attend_run(const Attention& job, const Place& place, const Place& coming,
                const AttentionScratch& scratch, Index count, bool merging) {
  const Query* queries = scratch.queries;
  const Reach reach = reach_of(queries, count);
  Span<T> span;
  job.cache.key_tile == kLanes ? find_span(job.cache, place, reach, coming, span)
                               : gather_span(job.cache, place, reach, scratch.keys, span);
  const Index tiles = ceil_div(count, kTileRows);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index height = count / tiles + (tile < count % tiles);
    attend_tile(job, span, queries, height, merging ? scratch.partials : queries->state);
    for (Index r = 0; merging && r < height; ++r) {
      merge(queries[r].state, scratch.partials + r * partial_floats(job), padded_dim(job));
    }
    queries += height, span.fetching = false;
  }
}

// The listed queries against the spans from `place` up to `end`, which each of them sees whole.
template <class T>
void attend_whole_spans(const Attention& job, Place place, Index end,
                        const AttentionScratch& scratch, Index count) {
  constexpr Index kVectors = kSpan / kLanes;
  constexpr Reach kWhole = {0, 0, kSpan, kSpan};
  fill_blocks(job, scratch.queries, count, scratch.blocks);
  for (; place.start < end; place.start += kSpan) {
    const Place coming = {place.token, place.kv_head, place.start + kSpan};
    Span<T> span;
    job.cache.key_tile == kLanes ? find_span(job.cache, place, kWhole, coming, span)
                                 : gather_span(job.cache, place, kWhole, scratch.keys, span);
    widen_span(job, span, scratch.wide);
    const char* runs[2 * kVectors];
    for (Index v = 0; span.fetching && v < kVectors; ++v) {
      runs[v] = (const char*)span.coming_keys[v];
      runs[kVectors + v] = (const char*)(span.coming_keys[v] + span.keys_to_values);
    }
    const Index run_bytes = span.dim * kLanes * sizeof(typename T::Element);
    const SpanFetcher fetcher = {runs, run_bytes, span.fetching ? 2 * kVectors : 0, 0};
    attend_blocks(job, scratch.wide, scratch.blocks, count, fetcher);
  }
  empty_blocks(job, scratch.queries, count, scratch.blocks);
}

// All of attention for a bundle of tokens and one KV head. Neighbours that hold a span in the same
// pages, as one sequence's tokens and sequences with a common prefix do, read it once.
// `next`, if there is one, begins the bundle that this thread is likely to take afterwards.
void attend(const Attention& job, const Token* tokens, Index count, Index kv_head,
            const Token* next, char* memory) {
  const AttentionScratch scratch = carve(job, count, memory);
  const Index token_floats = group_size(job) * partial_floats(job);
  start_states(job, kv_head, scratch.states, count);
  Index lowest = tokens[0].position, highest = lowest, shared = lowest + 1;
  Index furthest = last_seen(job, tokens[0]);
  for (Index t = 1; t < count; ++t) {
    furthest = max(furthest, last_seen(job, tokens[t]));
    lowest = min(lowest, tokens[t].position), highest = max(highest, tokens[t].position);
    shared = min(shared, min(tokens[t].shared, lowest + 1));
  }
  // Between these two, every token sees every position, and in the same pages.
  const Index whole_start = round_up(max(highest + 1 - job.window, 0), kSpan);
  const Index whole_end = scratch.blocks ? shared / kSpan * kSpan : 0;
  const Place last = {next, kv_head, next ? first_span_start(job, next->position) : 0};
  for (Index start = first_span_start(job, lowest); start <= furthest; start += kSpan) {
    if (start == whole_start && start + kFewestBlockSpans * kSpan <= whole_end) {
      Index listed = 0;
      for (Index t = 0; t < count; ++t) {
        listed += list_queries(job, tokens[t], kv_head, start, scratch.states + t * token_floats,
                               scratch.queries + listed);
      }
      with_page_format(job.cache.format, [&](auto format) {
        const Place place = {tokens, kv_head, start};
        attend_whole_spans<decltype(format)>(job, place, whole_end, scratch, listed);
      });
      start = whole_end;
    }
    for (Index t = 0; t < count;) {
      const Place place = {tokens + t, kv_head, start};
      Index listed = 0;
      do {
        listed += list_queries(job, tokens[t], kv_head, start, scratch.states + t * token_floats,
                               scratch.queries + listed);
      } while (++t < count && tokens[t].shared >= start + kSpan);
      if (listed == 0) continue;
      const Place coming = t < count                  ? Place{tokens + t, kv_head, start}
                           : start + kSpan <= highest ? Place{tokens, kv_head, start + kSpan}
                                                      : last;
      with_page_format(job.cache.format, [&](auto format) {
        attend_run<decltype(format)>(job, place, coming, scratch, listed, true);
      });
    }
  }
  for (Index t = 0; t < count; ++t) {
    write_outputs(job, tokens[t], kv_head, scratch.states + t * token_floats);
  }
}

// One span that the token sees, for steps with too few tokens to keep every thread busy.
void attend_span(const Attention& job, const Token& token, Index kv_head, Index span,
                 float* partials, char* memory) {
  const AttentionScratch scratch = carve(job, 1, memory);
  const Index start = span * kSpan;
  const Place place = {&token, kv_head, start}, coming = {&token, kv_head, start + kSpan};
  const Index count = list_queries(job, token, kv_head, start, partials, scratch.queries);
  with_page_format(job.cache.format, [&](auto format) {
    attend_run<decltype(format)>(job, place, coming, scratch, count, false);
  });
}

void merge_spans(const Attention& job, const Token& token, Index kv_head, const float* partials,
                 Index spans, char* memory) {
  float* states = carve(job, 1, memory).states;
  const Index group = group_size(job), stride = partial_floats(job);
  start_states(job, kv_head, states, 1);
  for (Index i = 0; i < spans * group; ++i) {
    merge(states + i % group * stride, partials + i * stride, padded_dim(job));
  }
  write_outputs(job, token, kv_head, states);
}
