// Choosing the integers for float weights. Each lane works on one output of its own.
#pragma once

// One group of a panel before quantization. It gets a header of its own.
using FloatGroup = Vec[kGroup][2];

// NaN if a value is not finite, so that a broken checkpoint does not turn into plausible integers.
INLINE Vec poison(const FloatGroup& w, int half) {
  Vec total = {};
  for (Index k = 0; k < kGroup; ++k) total += w[k][half] * 0.0f;
  return total;
}

void quantize_int8(const FloatGroup& w, char* header) {
  char* group = header + Int8::kHeaderBytes;
  Bits scales[2];
  for (int half = 0; half < 2; ++half) {
    Vec top = {};
    for (Index k = 0; k < kGroup; ++k) top = larger(top, magnitude(w[k][half]));
    Vec least = larger(top / 127.0f, splat(1e-30f));
    least *= larger(splat(1), strand_excess([&](Index k) { return w[k][half]; }, 1.0f / least));
    // Rounded up to a bf16, so that no value is clipped.
    const Vec scale = (Vec)(((Bits)least + 0xffff) & 0xffff0000);
    const Vec inverse = 1.0f / scale;
    scales[half] = (Bits)(scale + poison(w, half)) >> 16;
    for (Index k = 0; k < kGroup; k += 4) {
      Bits word = {};
      for (Index i = 0; i < 4; ++i) {
        word |= ((Bits)(nearest_ints(w[k + i][half] * inverse) + kInt8Zero) & 0xff) << (8 * i);
      }
      write(group + Int8::offset(half * kLanes, k), word);
    }
  }
  write(header, scales[0] | scales[1] << 16);
}

struct Grid {
  Vec scale, zero;
};

// Tries a few grids around the group's range, refits each to the levels that it gave by least
// squares, and keeps the one with the least error.
Grid search_grid(const FloatGroup& w, int half) {
  Vec low = {}, high = {}, sum_w = {};
  for (Index k = 0; k < kGroup; ++k) {
    low = smaller(low, w[k][half]), high = larger(high, w[k][half]), sum_w += w[k][half];
  }
  const Vec range = larger(high - low, splat(1e-6f)), mean_w = sum_w / float(kGroup);
  Grid best = {range / 15.0f, -low * 15.0f / range};
  Vec best_gain = {};
  static constexpr float kTrials[][2] = {{15, 0},     {14.6, -0.2}, {15.4, 0}, {15.4, 0.4},
                                         {15.8, 0.4}, {16, 0.2},    {16, 0.8}, {16.6, 0.8}};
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

void quantize_int4(const FloatGroup& w, char* header) {
  char* group = header + Int4::kHeaderBytes;
  for (int half = 0; half < 2; ++half) {
    const Grid grid = search_grid(w, half);
    char *scale = header + half * kLanes * 2, *zero = scale + Int4::kHeaderBytes / 2;
    F16::store(scale, larger(grid.scale, splat(0x1p-24f)) + poison(w, half));
    F16::store(zero, grid.zero);
    const Vec inverse = 1.0f / F16::load(scale), shift = F16::load(zero);
    const auto level = [&](Index k) {
      return (Bits)nearest_ints(clamp(fma(w[k][half], inverse, shift), 0, 15)) & 15;
    };
    for (Index k = 0; k < kGroup; k += 8) {
      Bits word = {};
      for (Index i = 0; i < 4; ++i) word |= (level(k + i) | level(k + i + 4) << 4) << (8 * i);
      write(group + Int4::offset(half * kLanes, k), word);
    }
  }
}
