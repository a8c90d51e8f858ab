// The first half of attention: norm and rotate a token's heads, and write K and V to their page.
#pragma once

// Where a head's keys begin in a page. Any values follow them.
template <class T>
INLINE typename T::Element* page_keys(const Pages& cache, Index page, Index kv_head) {
  const Index head_elements = (cache.latent ? 1 : 2) * cache.page_size * cache.head_dim;
  return (typename T::Element*)cache.data + page * cache.page_elements + kv_head * head_elements;
}

// The elements of one half of `a` and of `b`, by turns.
template <int kHalf, class V, int... kLane>
INLINE V zip(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int kSize = sizeof...(kLane);
  return __builtin_shufflevector(a, b, (kHalf * kSize / 2 + kLane / 2 + kLane % 2 * kSize)...);
}

// Copies kLanes keys, each [dim], to `out`, which is [dim][kLanes]. It fetches the `coming` keys.
template <class Element>
NOINLINE void transpose_keys(const Element* const* keys, const Element* const* coming, Index dim,
                             Element* out) {
  constexpr int kSide = min(kLanes, 16 / sizeof(Element));
  constexpr auto kLaneNumbers = std::make_integer_sequence<int, kSide>();
  typedef Element Row __attribute__((vector_size(kSide * sizeof(Element))));
  Index d = 0;
  for (; d + kSide <= dim; d += kSide) {
    if (d * sizeof(Element) % kCacheLine == 0) {
      UNROLL for (int i = 0; i < kLanes; ++i) fetch(coming[i] + d);
    }
    UNROLL for (int first = 0; first < kLanes; first += kSide) {
      Row rows[kSide], zipped[kSide];
      UNROLL for (int i = 0; i < kSide; ++i) rows[i] = read<Row>(keys[first + i] + d);
      UNROLL for (int round = 0; round < __builtin_ctz(kSide); ++round) {
        UNROLL for (int i = 0; i < kSide / 2; ++i) {
          zipped[2 * i] = zip<0>(rows[i], rows[i + kSide / 2], kLaneNumbers);
          zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kSide / 2], kLaneNumbers);
        }
        UNROLL for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
      }
      UNROLL for (int i = 0; i < kSide; ++i) write(out + (d + i) * kLanes + first, rows[i]);
    }
  }
  for (; d < dim; ++d) {
    for (Index i = 0; i < kLanes; ++i) out[d * kLanes + i] = keys[i][d];
  }
}

template <int kStride>
INLINE void rotate_pairs(float* __restrict a, float* __restrict b, const float* cos,
                         const float* sin, Index pairs) {
  for (Index i = 0; i < pairs; ++i) {
    const float first = a[i * kStride], second = b[i * kStride];
    a[i * kStride] = first * cos[i] - second * sin[i];
    b[i * kStride] = second * cos[i] + first * sin[i];
  }
}

void prepare_head(const Attention& job, const Norm& norm, Index position, float* head) {
  if (norm.weight) normalize(norm, head, nullptr, head, job.cache.head_dim);
  const Index pairs = job.cos.cols;
  if (pairs == 0) return;
  const float* cos = job.cos.data + position * job.cos.stride;
  const float* sin = job.sin.data + position * job.sin.stride;
  job.interleaved ? rotate_pairs<2>(head, head + 1, cos, sin, pairs)
                  : rotate_pairs<1>(head, head + pairs + job.rotary_gap, cos, sin, pairs);
}

template <class T>
INLINE void store_head(const float* head, Index dim, typename T::Element* to, Index stride) {
  for (Index first = 0; first < dim; first += kLanes) {
    typename T::Element rounded[kLanes];
    T::store(rounded, load_up_to(head + first, dim - first));
    if (stride == 1 && first + kLanes <= dim) {
      __builtin_memcpy(to + first, rounded, sizeof rounded);
      continue;
    }
    for (Index i = 0; i < min(kLanes, dim - first); ++i) to[(first + i) * stride] = rounded[i];
  }
}

// Leaves the queries in place, already scaled. The rotation is in row `angle` of the job's tables.
void store_turned(const Attention& job, const Token& token, Index angle) {
  const Pages& cache = job.cache;
  const Index dim = cache.head_dim, tile = cache.key_tile, slot = token.position % cache.page_size;
  const float scale = job.query_scales ? job.scale * job.query_scales[token.position] : job.scale;
  float* head = job.qkv.data + token.row * job.qkv.stride;
  for (Index i = 0; job.clip != 0 && i < job.qkv.cols; i += kLanes) {
    const Index n = job.qkv.cols - i;
    store_up_to(head + i, n, clamp(load_up_to(head + i, n), -job.clip, job.clip));
  }
  for (Index h = 0; h < job.heads; ++h, head += dim) {
    prepare_head(job, job.q_norm, angle, head);
    for (Index d = 0; d < dim; ++d) head[d] *= scale;
  }
  if (job.queries_only) return;
  for (Index h = 0; h < cache.kv_heads; ++h, head += dim) {
    float* value = head + cache.kv_heads * dim;
    prepare_head(job, job.k_norm, angle, head);
    if (job.v_norm.weight) normalize(job.v_norm, value, nullptr, value, dim);
    with_page_format(cache.format, [&](auto format) {
      using T = decltype(format);
      auto* keys = page_keys<T>(cache, token.pages[token.position / cache.page_size], h);
      store_head<T>(head, dim, keys + slot / tile * tile * dim + slot % tile, tile);
      if (!cache.latent) store_head<T>(value, dim, keys + (cache.page_size + slot) * dim, 1);
    });
  }
}

// Under M-RoPE each pair's angle has a row of its own, so they are first gathered into one.
void store_token(const Attention& job, const Token& token) {
  if (!job.axes || !token.places) return store_turned(job, token, token.position);
  float cos[kMostHeadDim / 2], sin[kMostHeadDim / 2];
  for (Index i = 0; i < job.cos.cols; ++i) {
    const Index place = token.places[job.axes[i]];
    cos[i] = job.cos.data[place * job.cos.stride + i];
    sin[i] = job.sin.data[place * job.sin.stride + i];
  }
  Attention gathered = job;
  gathered.cos.data = cos, gathered.sin.data = sin;
  store_turned(gathered, token, 0);
}
