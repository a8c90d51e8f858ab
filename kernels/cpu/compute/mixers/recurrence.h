// The gated delta net and Mamba2, a token at a time. A strip of a head's matrix stays in the
// first-level cache while a sequence's tokens pass through it.
#pragma once

// A strip is this many vectors wide. With two sums for each, that keeps the FMA units busy.
constexpr int kStateVectors = kLanes == 4 ? 4 : 2;
constexpr Index kStateColumns = kStateVectors * kLanes;

// ln(1 + exp(x)), by the series of 2 atanh(s).
INLINE Vec softplus(Vec x) {
  const Vec e = exp(-magnitude(x)), s = e / (2.0f + e), square = s * s;
  Vec p = splat(1 / 13.0f);
  UNROLL for (int k = 11; k > 0; k -= 2) p = fma(p, square, splat(1 / float(k)));
  return fma(s + s, p, larger(Vec{}, x));
}

// Convolves `kCount` vectors of channels from `at` on. Only the first `n` lanes of each are used.
template <int kCount>
INLINE void convolve_vectors(const Recurrence& job, const float* const* history, Index at, Index n,
                             float* out) {
  const float* bias = job.filter_bias;
  Vec sums[kCount] = {};
  for (Index tap = 0; tap < job.shape.taps; ++tap) {
    const float *x = history[tap] + at, *filter = job.filters.data + tap * job.filters.stride + at;
    UNROLL for (int v = 0; v < kCount; ++v) {
      sums[v] = fma(load_up_to(x + v * kLanes, n), load_up_to(filter + v * kLanes, n), sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kCount; ++v) {
    if (bias) sums[v] += load_up_to(bias + at + v * kLanes, n);
    store_up_to(out + v * kLanes, n, times_sigmoid(sums[v], sums[v]));
  }
}

void convolve(const Recurrence& job, const float* const* history, Index first, Index width,
              float* out) {
  constexpr int kAtOnce = 4;  // Their long chains of operations overlap.
  Index i = 0;
  for (; i + kAtOnce * kLanes <= width; i += kAtOnce * kLanes) {
    convolve_vectors<kAtOnce>(job, history, first + i, kLanes, out + i);
  }
  for (; i < width; i += kLanes) convolve_vectors<1>(job, history, first + i, width - i, out + i);
}

void scale_to_length(float* x, Index width, float length) {
  const float squares = row_sum(0, width, [&](Vec sum, Index i) {
    const Vec v = load_up_to(x + i, width - i);
    return fma(v, v, sum);
  });
  const float factor = length / __builtin_sqrtf(squares + 1e-6f);
  for (Index i = 0; i < width; i += kLanes) {
    store_up_to(x + i, width - i, load_up_to(x + i, width - i) * factor);
  }
}

void prepare_record(const Recurrence& job, const float* const* history, Index group,
                    float* record) {
  const auto [groups, heads, key_dim, value_dim, taps] = job.shape;
  const Index each = heads / groups, keys = groups * key_dim;
  convolve(job, history, group * key_dim, key_dim, record);
  convolve(job, history, keys + group * key_dim, key_dim, record + key_dim);
  if (job.delta) {
    scale_to_length(record, key_dim, 1 / __builtin_sqrtf(float(key_dim)));
    scale_to_length(record + key_dim, key_dim, 1);
  }
  for (Index h = 0; h < each; ++h) {
    float* values = record + job.record.values + h * job.record.head_floats;
    convolve(job, history, 2 * keys + (group * each + h) * value_dim, value_dim, values);
    for (Index i = value_dim; i < job.record.head_floats; ++i) values[i] = 0;
  }
  const float *a = history[taps - 1] + 2 * keys + 2 * heads * value_dim, *b = a + heads;
  for (Index h = 0; h < each; h += kLanes) {
    const auto of = [&](const float* all) { return load_up_to(all + group * each + h, each - h); };
    const Vec step = clamp(softplus(of(a) + of(job.step_bias)), job.min_step, job.max_step);
    const Vec power = -exp(smaller(splat(80), of(job.log_rate))) * step;
    // A smaller decay would leave nothing but subnormals, which some CPUs multiply very slowly.
    store_up_to(record + job.record.decays + h, each - h, power < -40.0f ? Vec{} : exp(power));
    const Vec gain = job.delta ? times_sigmoid(splat(1), of(b)) : step;
    store_up_to(record + job.record.gains + h, each - h, gain);
  }
}

using StateRow = Vec[kStateVectors];

// One pass takes a token into the strip and reads it with that token's query. With `kRecall` it
// also reads it with the next token's key, and with `kLast` it fetches the strip that follows.
template <bool kRecall, bool kLast>
INLINE void advance(const float* from, float* to, Index key_dim, const float* q,
                    const float* next_k, Vec decay, const StateRow& news, StateRow& out,
                    StateRow& recalled, const float* following) {
#pragma GCC unroll 4
  for (Index i = 0; i < key_dim; ++i) {
    const Vec query = splat(q[i]), key = splat(q[key_dim + i]);
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      const Index at = i * kStateColumns + v * kLanes;
      const Vec s = fma(key, news[v], decay * load(from + at));
      write(to + at, s);
      out[v] = fma(query, s, out[v]);
      if constexpr (kRecall) recalled[v] = fma(splat(next_k[i]), s, recalled[v]);
      if constexpr (kLast) {
        if (v * sizeof(Vec) % kCacheLine == 0) fetch(following + at);
      }
    }
  }
}

template <bool kDelta>
INLINE void scan_by_rule(const Recurrence& job, const Strip& strip, float* spare) {
  const Index key_dim = job.shape.key_dim, size = key_dim * kStateColumns;
  const RecordLayout layout = job.record;
  const Index head = strip.head % (job.shape.heads / job.shape.groups);
  const Index values = layout.values + head * layout.head_floats + strip.column;
  const float* from = spare;
  if (strip.source >= 0) {
    from = strip.state + strip.source * strip.slot_floats;
  } else {
    __builtin_memset(spare, 0, size * sizeof(float));
  }
  const float* following = strip.source >= 0 ? from + size : spare;

  StateRow recalled = {};
  for (Index i = 0; kDelta && i < key_dim; ++i) {
    const Vec key = splat(strip.records[key_dim + i]);
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      recalled[v] = fma(key, load(from + i * kStateColumns + v * kLanes), recalled[v]);
    }
  }
  for (Index t = 0; t < strip.tokens; ++t) {
    float* record = strip.records + t * layout.floats;
    if (t + 3 < strip.tokens) {
      const float* later = record + 3 * layout.floats;
      for (Index i = 0; i < layout.values; i += kCacheLine / sizeof(float)) fetch(later + i);
      fetch(later + values), fetch(later + values + kStateColumns - 1);
    }
    const Vec decay = splat(record[layout.decays + head]);
    const float gain = record[layout.gains + head];
    StateRow news, out = {};
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      const Vec value = load(record + values + v * kLanes);
      news[v] = gain * (kDelta ? fma(-decay, recalled[v], value) : value);
      recalled[v] = Vec{};
    }
    float* to = strip.targets[t] >= 0 ? strip.state + strip.targets[t] * strip.slot_floats : spare;
    if (t + 1 < strip.tokens) {
      const float* next_k = record + layout.floats + key_dim;
      advance<kDelta, false>(from, to, key_dim, record, next_k, decay, news, out, recalled, from);
    } else {
      advance<false, true>(from, to, key_dim, record, nullptr, decay, news, out, recalled,
                           following);
    }
    from = to;
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      float* value = record + values + v * kLanes;
      write(value, kDelta ? out[v] : fma(splat(job.skip[strip.head]), load(value), out[v]));
    }
  }
}

void scan_strip(const Recurrence& job, const Strip& strip, float* spare) {
  const Strip own = strip;  // a copy, which no store to the state can change
  if (job.delta) return scan_by_rule<true>(job, own, spare);
  scan_by_rule<false>(job, own, spare);
}
