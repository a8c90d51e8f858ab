#include "runtime/experts.h"

#include <numeric>

namespace lockstep {
namespace {

// The sum of `exp(score - highest)`, in order.
double total_weight(const Isa& isa, const float* scores, Index count, float highest) {
  constexpr Index kPiece = 64;
  float weights[kPiece];
  double total = 0;
  for (Index first = 0; first < count; first += kPiece) {
    const Index size = std::min(kPiece, count - first);
    isa.exp_row(scores + first, highest, weights, size);
    total = std::accumulate(weights, weights + size, total);
  }
  return total;
}

}  // namespace

Experts::Experts(std::vector<std::shared_ptr<const Weight>> given) : weights(std::move(given)) {
  require(!weights.empty() && std::ranges::count(weights, nullptr) == 0, "an expert is missing");
  const auto kind = [](const Weight& weight) {
    const Panels& p = weight.panels();
    return std::tuple(&weight.isa(), p.format, p.outputs, p.inputs);
  };
  for (const auto& weight : weights) {
    require(kind(*weight) == kind(*weights.front()), "experts must have one shape and format");
  }
}

Routes::Routes(std::shared_ptr<Device> owner, Index rows, Index expert_count, Index pick_count)
    : device(std::move(owner)), capacity(rows), experts(expert_count), picks(pick_count) {
  require_within("the number of experts", experts, 1, 1 << 16);
  require_within("picks", picks, 1, experts);
  require_within("the capacity of routes", capacity, 0, INT32_MAX / picks);
  ends_.resize(experts);
}

void Routes::pick_row(const float* scores, Index row, bool renormalize) {
  // An insertion sort of the best so far. A NaN displaces nothing, so the picks stay distinct.
  std::int32_t* ids = &ids_[row * picks];
  for (Index id = 0; id < experts; ++id) {
    Index at = std::min(id, picks);
    for (; at > 0 && scores[id] > scores[ids[at - 1]]; --at) {
      if (at < picks) ids[at] = ids[at - 1];
    }
    if (at < picks) ids[at] = std::int32_t(id);
  }
  const float highest = scores[ids[0]];
  std::sort(ids, ids + picks);
  float* shares = &shares_[row * picks];
  for (Index j = 0; j < picks; ++j) shares[j] = scores[ids[j]];
  const double total = renormalize ? total_weight(device->isa, shares, picks, highest)
                                   : total_weight(device->isa, scores, experts, highest);
  device->isa.exp_row(shares, highest, shares, picks);
  for (Index j = 0; j < picks; ++j) shares[j] = float(shares[j] / total);
}

void Routes::sort_by_expert() {
  std::ranges::fill(ends_, 0);
  for (const Index id : ids_) ++ends_[id];
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), Index(0));
  for (Index entry = 0; entry < std::ssize(ids_); ++entry) {
    const Index at = ends_[ids_[entry]]++;
    entries_[at] = std::int32_t(entry), entry_rows_[at] = std::int32_t(entry / picks);
  }
}

void Routes::pick(const Matrix& scores, Index rows, bool renormalize) {
  require_within("the number of rows to route", rows, 0, capacity);
  // `ids_` says how many rows are routed, so it grows last, in case memory runs out.
  shares_.resize(rows * picks);
  for (auto* column : {&entries_, &entry_rows_, &ids_}) column->resize(rows * picks);
  for_each_row(*device, rows, 16 * experts,
               [&](Index row) { pick_row(row_of(scores, row), row, renormalize); });
  sort_by_expert();
}

std::vector<Part> Routes::parts(Index rows, const Experts& matrices, Int32s x_rows) const {
  require_size("the number of routed rows", std::ssize(ids_) / picks, rows);
  std::vector<Part> found;
  for (Index id = 0, first = 0; id < experts; first = ends_[id++]) {
    if (first == ends_[id]) continue;
    const Panels& weight = matrices.weights[id]->panels();
    found.push_back({&weight, ends_[id] - first, &x_rows[first], &entries_[first]});
  }
  return found;
}

void Routes::expand(const Matrix& x, Index rows, const Experts& matrices, const Matrix& out) const {
  run_linear(*device, x, parts(rows, matrices, entry_rows_), out);
}

void Routes::combine(const Matrix& x, Index rows, const Experts& matrices,
                     const Matrix& out) const {
  const Matrix each = device->matrix_between(rows * picks, out.cols);
  run_linear(*device, x, parts(rows, matrices, entries_), each);
  for_each_row(*device, rows, picks * out.cols / 2, [&](Index row) {
    float* sum = row_of(out, row);
    std::fill_n(sum, out.cols, 0.0f);
    for (Index entry = row * picks; entry < (row + 1) * picks; ++entry) {
      const float *y = row_of(each, entry), share = shares_[entry];
      for (Index i = 0; i < out.cols; ++i) sum[i] += share * y[i];
    }
  });
}

}  // namespace lockstep
