#include "runtime/mixers/spans.h"

#include <cmath>

namespace lockstep {
namespace {

// A bundle has enough queries to pay for copying the keys, and few enough to stay in the cache.
constexpr Index kBundleQueries = 192;

void pool(const Batch& batch, Matrix x, PoolMode mode, Index first, Index end, float* out) {
  if (mode == PoolMode::kFirst) end = first + 1;
  if (mode == PoolMode::kLast) first = end - 1;
  std::fill_n(out, x.cols, mode == PoolMode::kMax ? -INFINITY : 0.0f);
  Index total = 0;
  for (Index row = first; row < end; ++row) {
    const float* values = row_of(x, row);
    const Index weight = mode == PoolMode::kWeightedMean ? batch.positions[row] + Index(1) : 1;
    total += weight;
    if (mode == PoolMode::kMax) {
      // A NaN stays once it is there, so that its sequence fails.
      for (Index i = 0; i < x.cols; ++i) {
        out[i] = out[i] >= values[i] || out[i] != out[i] ? out[i] : values[i];
      }
    } else {
      for (Index i = 0; i < x.cols; ++i) out[i] += values[i] * float(weight);
    }
  }
  if (mode == PoolMode::kMax) return;
  const float divisor = mode == PoolMode::kMeanSqrt ? std::sqrt(float(total)) : float(total);
  for (Index i = 0; i < x.cols; ++i) out[i] /= divisor;
}

}  // namespace

void attend_spans(Device& device, const Attention& job, const Batch& batch, bool rotates_by_row,
                  Matrix bias) {
  std::vector<Bundle> bundles;
  for (const Run& run : batch.runs) {
    require(batch.positions[run.first_row] == 0, "all of a span must be in the step");
    for (Index first = 0; first < run.rows; first += kBundleQueries) {
      bundles.push_back({run.first_row, run.rows, first, std::min(kBundleQueries, run.rows - first),
                         0, nullptr, bias.cols / 2});
    }
  }
  for_each_row(device, std::ssize(batch.positions), job.qkv.cols / 2, [&](Index row) {
    device.isa.prepare_row(job, row, rotates_by_row ? row : batch.positions[row]);
  });
  const auto scratch = device.thread_scratch(device.isa.bundle_scratch_bytes(job, kBundleQueries));
  device.pool.run(std::ssize(bundles) * job.heads, [&](Index task, Index thread) {
    Bundle bundle = bundles[task / job.heads];
    bundle.head = task % job.heads;
    if (bias.cols) bundle.bias = row_of(bias, bundle.head);
    device.isa.attend_bundle(job, bundle, scratch[thread]);
  });
}

void pool_rows(Device& device, const Batch& batch, Matrix x, PoolMode mode, Matrix out) {
  const Index count = std::ssize(batch.logit_rows);
  for_each_row(device, count, x.cols * std::ssize(batch.positions) / (count + 1), [&](Index r) {
    const Index first = batch.logit_rows[r];
    const Run& run = *(std::ranges::upper_bound(batch.runs, first, {}, &Run::first_row) - 1);
    pool(batch, x, mode, first, run.first_row + run.rows, row_of(out, r));
  });
}

}  // namespace lockstep
