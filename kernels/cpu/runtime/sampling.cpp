// Nothing here sorts the vocabulary. Vector passes keep a maximum and a sum for each block of it,
// and those rule out all but a few candidates.
#include "runtime/sampling.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

enum RowStatus { kOk, kNotFinite, kNothingAllowed };

enum ScoreMode { kLogits = 1, kProcessed = 2 };

constexpr Index kMaxTopWidth = 1 << 20;

// For x of at least 1. Maths libraries differ in their last bits, so none is asked.
double logarithm(double x) {
  double twos = 0;
  for (; x > 1.5 && x <= DBL_MAX; x /= 2) ++twos;
  const double s = (x - 1) / (x + 1);
  double series = 0;
  for (int n = 21; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return twos * 0.6931471805599453 + 2 * s * series;
}

// One thread's view of a row of logits. Should another thread write to them meanwhile, a pass may
// not find what the one before it saw. The pick is then arbitrary, but stays within the row.
class Row {
 public:
  static Index scratch_bytes(Index vocab) { return 5 * (vocab + kVocabBlock) * sizeof(float); }

  Row(const Isa& isa, const float* logits, Index vocab, char* scratch)
      : isa_(isa), x_(logits), vocab_(vocab), blocks_(ceil_div(vocab, kVocabBlock)) {
    edited_ = reinterpret_cast<float*>(scratch);
    weights_ = edited_ + blocks_ * kVocabBlock;
    candidates_ = weights_ + blocks_ * kVocabBlock;
    maxima_ = candidates_ + vocab, sums_ = maxima_ + blocks_;
    ids_ = reinterpret_cast<std::int32_t*>(sums_ + blocks_);
    finite_ = summarise();
  }

  bool finite() const { return finite_; }
  float max() const { return max_; }

  // From here on the row is an edited copy.
  void edit(const SamplingInputs& inputs, Index row) {
    const auto& [edits, masks] = std::tie(inputs.edits, inputs.masks);
    const Index mask = masks.index.empty() ? -1 : masks.index[row];
    const Index first = edits.starts.empty() ? 0 : edits.starts[row];
    const Index end = edits.starts.empty() ? 0 : edits.starts[row + 1];
    if (mask < 0 && first == end) return;
    std::copy_n(x_, vocab_, edited_);
    if (mask >= 0) apply_mask(&masks.bits[mask * masks.words]);
    for (Index i = first; i < end; ++i) {
      float& x = edited_[edits.token_ids[i]];
      x += edits.bias[i];
      x = (x > 0 ? x / edits.repetition[i] : x * edits.repetition[i]) - edits.penalty[i];
      x = std::isnan(x) ? -INFINITY : std::min(x, FLT_MAX);
    }
    x_ = edited_;
    summarise();
  }

  Index argmax() const {
    const Index block = std::find(maxima_, maxima_ + blocks_ - 1, max_) - maxima_;
    return std::find(x_ + block * kVocabBlock, x_ + block_end(block) - 1, max_) - x_;
  }

  Index draw(float temperature, float min_p, Index top_k, float top_p, double uniform) {
    const float min_logit = 0 < top_k && top_k < vocab_ ? kth_largest(top_k) : -FLT_MAX;
    drawn_ = {max_, temperature, min_logit, min_p};
    double total = weigh(drawn_);
    if (top_p < 1) {
      drawn_.min_weight = nucleus_edge(total, top_p);
      total = weigh(drawn_);
    }
    return find_point(total * uniform);
  }

  // Writes the logits that the pick was made from. `out` may be the row itself.
  void write_processed(float* out, bool shifted) const {
    const float shift = shifted ? max_ : 0, temperature = drawn_.temperature;
    if (temperature == 0) {
      if (out != x_) std::copy_n(x_, vocab_, out);
      return;
    }
    const float min_logit = drawn_.min_logit, min_weight = drawn_.min_weight;
    for (Index block = 0; block < blocks_; ++block) {
      const Index first = block * kVocabBlock, end = block_end(block);
      if (maxima_[block] < min_logit) {  // its weights were never written
        std::fill(out + first, out + end, -INFINITY);
        continue;
      }
      for (Index id = first; id < end; ++id) {
        const bool kept = (x_[id] >= min_logit) & (weights_[id] >= min_weight);
        const float scaled = std::min((x_[id] - shift) / temperature, FLT_MAX);
        out[id] = kept ? scaled : -INFINITY;
      }
    }
  }

  double log_total() { return logarithm(weigh({max_, 1, -FLT_MAX, 0})); }

  // The ids of the largest `count` logits, largest first.
  std::span<const std::int32_t> top(Index count) {
    if ((count = std::min(count, vocab_)) == 0) return {};
    Index found = 0;
    for_each_at_least(kth_largest(count), [&](Index id) { ids_[found++] = std::int32_t(id); });
    count = std::min(count, found);
    std::partial_sort(ids_, ids_ + count, ids_ + found,
                      [&](Index a, Index b) { return x_[a] > x_[b] || (x_[a] == x_[b] && a < b); });
    return {ids_, std::size_t(count)};
  }

 private:
  Index block_end(Index block) const { return std::min(vocab_, (block + 1) * kVocabBlock); }

  bool summarise() {
    const bool finite = isa_.block_maxima(x_, vocab_, maxima_);
    max_ = *std::max_element(maxima_, maxima_ + blocks_);
    return finite;
  }

  void apply_mask(const std::int32_t* words) {
    for (Index first = 0; first < vocab_; first += 32) {
      // `edited_` is padded to whole blocks.
      std::uint32_t banned = ~words[first / 32];
      if (banned == ~0u) std::fill_n(edited_ + first, 32, -INFINITY), banned = 0;
      for (; banned; banned &= banned - 1) edited_[first + __builtin_ctz(banned)] = -INFINITY;
    }
  }

  template <class Visit>
  void for_each_at_least(float bound, Visit visit) const {
    for (Index block = 0; block < blocks_; ++block) {
      if (maxima_[block] < bound) continue;
      for (Index id = block * kVocabBlock; id < block_end(block); ++id) {
        if (x_[id] >= bound) visit(id);
      }
    }
  }

  float kth_largest(Index k) {
    const auto select = [&](Index count) {
      std::nth_element(candidates_, candidates_ + k - 1, candidates_ + count, std::greater());
      return candidates_[k - 1];
    };
    // At least k logits reach the k-th largest of the blocks' maxima.
    std::copy_n(maxima_, blocks_, candidates_);
    const float bound = k <= blocks_ ? select(blocks_) : -INFINITY;
    Index count = 0;
    for_each_at_least(bound, [&](Index id) { candidates_[count++] = x_[id]; });
    return count < k ? bound : select(count);
  }

  double weigh(const Weighing& weighing) {
    isa_.weigh(x_, vocab_, weighing, maxima_, weights_, sums_);
    return std::accumulate(sums_, sums_ + blocks_, 0.0);
  }

  // The smallest weight that top-p keeps.
  float nucleus_edge(double total, float top_p) {
    // All the weights below this do not add up to what top-p drops.
    const float negligible = float(total * (1 - double(top_p)) / double(2 * vocab_));
    float* end = candidates_;
    for (Index block = 0; block < blocks_; ++block) {
      if (sums_[block] <= negligible) continue;
      for (Index id = block * kVocabBlock; id < block_end(block); ++id) {
        *end = weights_[id], end += weights_[id] > negligible;
      }
    }
    // Masses are integers, so the order in which the C++ library leaves them cannot change a sum.
    const double unit = double(Index(1) << (62 - std::bit_width(std::uint64_t(vocab_))));
    const auto mass = [&](float weight) { return Index(std::min(weight, 1.0f) * unit); };
    // A quickselect by mass: the edge stays within [begin, end).
    float* begin = candidates_;
    for (Index wanted = Index(std::min(total * top_p, double(vocab_)) * unit); end - begin > 1;) {
      float* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, std::greater());
      const Index upper = std::transform_reduce(begin, middle, Index(0), std::plus(), mass);
      if (upper >= wanted) {
        end = middle;
      } else {
        wanted -= upper, begin = middle;
      }
    }
    return *begin;
  }

  // The token at which the running weight passes `point`. Where rounding leaves the point just
  // past the end of a block or the row, that is the last token there with any weight.
  Index find_point(double point) const {
    const auto walk = [&](const float* weights, Index first, Index end) {
      Index found = first;
      for (Index i = first; i < end; ++i) {
        if (weights[i] == 0) continue;
        found = i;
        if (weights[i] > point) return found;
        point -= weights[i];
      }
      point = INFINITY;
      return found;
    };
    const Index block = walk(sums_, 0, blocks_);
    return walk(weights_, block * kVocabBlock, block_end(block));
  }

  const Isa& isa_;
  const float* x_;
  const Index vocab_, blocks_;
  float *edited_, *weights_, *candidates_, *maxima_, *sums_;
  std::int32_t* ids_;
  Weighing drawn_ = {};  // its temperature stays 0 in a greedy row
  float max_;
  bool finite_;
};

void check_edits(const LogitEdits& edits, Index rows, Index vocab) {
  const Index count = std::ssize(edits.token_ids);
  if (edits.starts.empty() && count == 0) return;
  require_size("the length of the edits' starts", edits.starts.size(), rows + 1);
  require(
      edits.starts[0] >= 0 && std::ranges::is_sorted(edits.starts) && edits.starts[rows] <= count,
      "the edits' starts must rise from 0 to at most ", count);
  for (const Floats& column : {edits.bias, edits.repetition, edits.penalty}) {
    require_size("the length of each column of the edits", column.size(), count);
  }
  for (const Index id : edits.token_ids) require_within("an edited token", id, 0, vocab - 1);
}

void check_masks(const TokenMasks& masks, Index rows, Index vocab) {
  if (masks.index.empty()) return;
  require_size("the length of the masks' index", masks.index.size(), rows);
  require_within("the words of a mask", masks.words, ceil_div(vocab, 32), INT32_MAX);
  const Index count = std::ssize(masks.bits) / masks.words;
  for (const Index mask : masks.index) require_within("a mask's index", mask, -1, count - 1);
}

void check_inputs(const SamplingInputs& in, Index rows, const Matrix& logits) {
  require_within("the number of rows to sample", rows, 0, logits.rows);
  require_within("the vocabulary's size", logits.cols, 1, INT32_MAX);
  for (const Index size : {in.top_p.size(), in.min_p.size(), in.uniform.size(), in.top_k.size(),
                           in.forced_ids.size(), in.num_logprobs.size()}) {
    require_size("the length of each sampling parameter", size, rows);
  }
  for (Index r = 0; r < rows; ++r) {
    require(in.temperature[r] >= 0 && in.temperature[r] <= FLT_MAX,
            "temperature must be finite and at least 0");
    require(in.top_p[r] >= 0 && in.top_p[r] <= 1, "top_p must be from 0 to 1");
    require(in.min_p[r] >= 0 && in.min_p[r] <= 1, "min_p must be from 0 to 1");
    require(in.uniform[r] >= 0 && in.uniform[r] < 1, "uniform must be at least 0 and below 1");
    require_within("a forced token", in.forced_ids[r], -1, logits.cols - 1);
    require_within("num_logprobs", in.num_logprobs[r], -1, kMaxTopWidth);
  }
  if (!in.modes.empty()) require_size("the length of the modes", in.modes.size(), rows);
  for (const Index mode : in.modes) require_within("a mode", mode, 0, kLogits | kProcessed);
  check_edits(in.edits, rows, logits.cols);
  check_masks(in.masks, rows, logits.cols);
}

RowStatus pick(Row& row, const SamplingInputs& in, Index r, std::int32_t& token) {
  if (!row.finite()) return kNotFinite;
  if (in.forced_ids[r] >= 0) {
    token = in.forced_ids[r];
    return kOk;
  }
  row.edit(in, r);
  if (row.max() == -INFINITY) return kNothingAllowed;
  token = std::int32_t(in.temperature[r] == 0 ? row.argmax()
                                              : row.draw(in.temperature[r], in.min_p[r],
                                                         in.top_k[r], in.top_p[r], in.uniform[r]));
  return kOk;
}

void score(Row row, const float* raw, Index r, Index top_count, bool as_logits, Samples& out) {
  const double log_total = as_logits ? 0 : row.log_total();
  const auto logprob = [&](Index id) {
    return as_logits ? raw[id] : float(double(raw[id]) - row.max() - log_total);
  };
  out.logprobs[r] = logprob(out.token_ids[r]);
  Index at = r * out.top_width;
  for (const std::int32_t id : row.top(top_count)) {
    out.top_ids[at] = id, out.top_logprobs[at++] = logprob(id);
  }
}

}  // namespace

Samples sample(Device& device, const Matrix& logits, const SamplingInputs& given) {
  // Indices are copied, so that no other thread can change one after it is checked.
  SamplingInputs inputs = given;
  std::vector<std::vector<std::int32_t>> copies;
  for (Int32s* indices : {&inputs.forced_ids, &inputs.num_logprobs, &inputs.edits.starts,
                          &inputs.edits.token_ids, &inputs.masks.index, &inputs.modes}) {
    *indices = copies.emplace_back(indices->begin(), indices->end());
  }
  const Index rows = std::ssize(inputs.temperature), vocab = logits.cols;
  check_inputs(inputs, rows, logits);
  Samples out = {};
  for (const Index count : inputs.num_logprobs) out.top_width = std::max(out.top_width, count);
  out.token_ids.resize(rows), out.status.resize(rows), out.ranks.resize(rows);
  out.logprobs.resize(rows);
  out.top_ids.resize(rows * out.top_width), out.top_logprobs.resize(rows * out.top_width);

  const std::lock_guard lock(device.busy);
  const Isa& isa = device.isa;
  const auto scratch = device.thread_scratch(Row::scratch_bytes(vocab));
  device.pool.run(rows, [&](Index r, Index thread) {
    float* raw = logits.data + r * logits.stride;
    Row row(isa, raw, vocab, scratch[thread]);
    out.status[r] = pick(row, inputs, r, out.token_ids[r]);
    if (out.status[r] != kOk || inputs.num_logprobs[r] < 0) return;
    const int mode = inputs.modes.empty() ? 0 : inputs.modes[r];
    if (mode & kProcessed) row.write_processed(raw, !(mode & kLogits));
    score(Row(isa, raw, vocab, scratch[thread]), raw, r, inputs.num_logprobs[r], mode & kLogits,
          out);
    out.ranks[r] = std::int32_t(1 + isa.count_greater(raw, vocab, raw[out.token_ids[r]]));
  });
  return out;
}

}  // namespace lockstep
