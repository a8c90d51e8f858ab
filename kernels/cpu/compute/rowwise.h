// Kernels that work on one row: norms, soft capping, and sampling's passes over the vocabulary.
#pragma once

void normalize(const Norm& norm, const float* x, float* residual, float* out, Index width) {
  if (residual) {
    for (Index i = 0; i < width; ++i) residual[i] += x[i];
    x = residual;
  }
  if (!norm.weight) {
    __builtin_memmove(out, x, width * sizeof(float));
    return;
  }
  const auto add_values = [&](Vec sum, Index i) { return sum + load_up_to(x + i, width - i); };
  const float mean = norm.centered ? row_sum(0, width, add_values) / float(width) : 0;
  const float squares = row_sum(0, width, [&](Vec sum, Index i) {
    const Vec v = load_up_to(x + i, width - i, mean) - mean;
    return fma(v, v, sum);
  });
  const float inverse = 1 / __builtin_sqrtf(squares / float(width) + norm.eps);
  const float *weight = norm.weight, *bias = norm.bias;
  for (Index i = 0; i < width; i += kLanes) {
    const Index n = width - i;
    const Vec y = (load_up_to(x + i, n) - mean) * inverse * load_up_to(weight + i, n);
    store_up_to(out + i, n, bias ? y + load_up_to(bias + i, n) : y);
  }
}

void softcap(float* x, Index width, float cap) {
  for (Index i = 0; i < width; i += kLanes) {
    store_up_to(x + i, width - i, cap * tanh(load_up_to(x + i, width - i) / cap));
  }
}

void activate_row(Activation activation, const float* x, const float* gate, float* out,
                  Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    const Index n = width - i;
    const Vec v = load_up_to(x + i, n);
    const Vec active = activate(activation, gate ? load_up_to(gate + i, n) : v);
    store_up_to(out + i, n, gate ? active * v : active);
  }
}

void exp_row(const float* x, float highest, float* out, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    store_up_to(out + i, width - i, exp(load_up_to(x + i, width - i, highest) - highest));
  }
}

bool block_maxima(const float* x, Index n, float* maxima) {
  Ints largest_bits = {};
  for (Index first = 0; first < n; first += kVocabBlock) {
    const Index end = min(n, first + kVocabBlock);
    Vec top = splat(-kInfinity);
    for (Index i = first; i < end; i += kLanes) {
      const Vec v = load_up_to(x + i, end - i, x[first]);
      top = larger(top, v);
      largest_bits = larger(largest_bits, (Ints)magnitude(v));
    }
    *maxima++ = lane_max(top);
  }
  return lane_max(largest_bits) < 0x7f800000;
}

// Blocks whose sum is 0 may be left unwritten.
void weigh(const float* x, Index n, const Weighing& weighing, const float* maxima, float* weights,
           float* block_sums) {
  const Weighing rule = weighing;
  for (Index first = 0; first < n; first += kVocabBlock) {
    const Index end = *maxima++ < rule.min_logit ? first : min(n, first + kVocabBlock);
    *block_sums++ = row_sum(first, end, [&](Vec sum, Index i) ALWAYS_INLINE {
      const Vec v = load_up_to(x + i, end - i, -kInfinity);
      const Vec weight = exp((v - rule.max) / rule.temperature);
      const Vec kept = (v >= rule.min_logit) & (weight >= rule.min_weight) ? weight : Vec{};
      store_up_to(weights + i, end - i, kept);
      return sum + kept;
    });
  }
}

Index count_greater(const float* x, Index n, float value) {
  Ints count = {};
  for (Index i = 0; i < n; i += kLanes) count -= load_up_to(x + i, n - i, value) > value;
  return lane_sum(count);
}
