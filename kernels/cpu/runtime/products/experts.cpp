#include "runtime/products/experts.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace lockstep {
namespace {

constexpr Index kMaxGroups = 64;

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

// An insertion sort of the best so far. A NaN displaces nothing, so the ids stay distinct.
void find_best(const float* values, Index count, Index wanted, std::int32_t* ids) {
  for (Index id = 0; id < count; ++id) {
    Index at = std::min(id, wanted);
    for (; at > 0 && values[id] > values[ids[at - 1]]; --at) {
      if (at < wanted) ids[at] = ids[at - 1];
    }
    if (at < wanted) ids[at] = std::int32_t(id);
  }
}

// Gives the experts of all but the best groups the lowest merit.
void drop_groups(float* merits, Index experts, const Routing& routing) {
  const Index size = experts / routing.groups;
  float worth[kMaxGroups] = {};
  std::int32_t kept[kMaxGroups];
  for (Index group = 0; group < routing.groups; ++group) {
    const float* own = merits + group * size;
    std::int32_t two[2] = {};
    find_best(own, size, 2, two);
    worth[group] = own[two[0]] + own[two[1]];
  }
  find_best(worth, routing.groups, routing.kept_groups, kept);
  for (Index group = 0; group < routing.groups; ++group) {
    if (std::count(kept, kept + routing.kept_groups, group) > 0) continue;
    std::fill_n(merits + group * size, size, -INFINITY);
  }
}

void sigmoid_row(const Isa& isa, const float* x, float* out, Index width) {
  isa.activate_row(Activation::kSigmoid, x, nullptr, out, width);
}

}  // namespace

Experts::Experts(std::vector<std::shared_ptr<const Weight>> given, Clamp clamp)
    : weights(std::move(given)) {
  require(!weights.empty() && std::ranges::count(weights, nullptr) == 0, "an expert is missing");
  require(clamp.limit >= 0 && std::isfinite(clamp.alpha),
          "a clamp needs a finite alpha, and a limit that is not negative");
  const auto kind = [](const Weight& weight) {
    const Panels& p = weight.panels();
    return std::tuple(&weight.isa(), p.format, p.outputs, p.inputs);
  };
  for (const auto& weight : weights) {
    require(kind(*weight) == kind(*weights.front()), "experts must have one shape and format");
    require(weight->panels().gated || clamp.limit == 0, "only gated experts take a clamp");
    panels.push_back(weight->panels());
    panels.back().clamp = clamp;
  }
}

void run_by_head(Device& device, const Matrix& x, Index rows, const Experts& heads,
                 const Matrix& out, Index kept) {
  const Index count = std::ssize(heads.panels), x_step = x.cols / count;
  std::vector<Part> parts;
  for (Index head = 0; head < count; ++head) {
    parts.push_back({.weight = &heads.panels[head],
                     .rows = rows,
                     .x_column = head * x_step,
                     .out_column = head * (out.cols / count) + kept});
  }
  run_linear(device, x, parts, out);
  for_each_row(device, kept ? rows : 0, count * kept, [&](Index row) {
    for (const Part& part : parts) {
      std::memmove(row_of(out, row) + part.out_column - kept,
                   row_of(x, row) + part.x_column + x_step - kept, kept * sizeof(float));
    }
  });
}

Routes::Routes(std::shared_ptr<Device> owner, Index rows, Index expert_count, Index pick_count)
    : device(std::move(owner)), capacity(rows), experts(expert_count), picks(pick_count) {
  require_within("the number of experts", experts, 1, 1 << 16);
  require_within("picks", picks, 1, experts);
  require_within("the capacity of routes", capacity, 0, INT32_MAX / picks);
  ends_.resize(experts);
}

void Routes::check(const Routing& routing) const {
  if (!routing.bias.empty()) require_size("the length of the bias", routing.bias.size(), experts);
  if (!routing.scales.empty()) require_size("the length of scales", routing.scales.size(), experts);
  require_within("groups", routing.groups, 1, kMaxGroups);
  require_within("kept_groups", routing.kept_groups, 1, routing.groups);
  if (routing.groups == 1) return;
  require(!routing.bias.empty(), "only a routing with a bias has groups");
  require(experts % routing.groups == 0 && experts >= 2 * routing.groups,
          "groups must be equal, and hold two experts or more");
}

// `merits` has room for a value of each expert.
void Routes::pick_row(const float* scores, Index row, const Routing& routing, float* merits) {
  const Isa& isa = device->isa;
  const bool sigmoid = !routing.bias.empty();
  if (sigmoid) {
    sigmoid_row(isa, scores, merits, experts);
    for (Index id = 0; id < experts; ++id) merits[id] += routing.bias[id];
    if (routing.groups > 1) drop_groups(merits, experts, routing);
  }
  std::int32_t* ids = &ids_[row * picks];
  find_best(sigmoid ? merits : scores, experts, picks, ids);
  const float highest = scores[ids[0]];
  std::sort(ids, ids + picks);
  float* shares = &shares_[row * picks];
  for (Index j = 0; j < picks; ++j) shares[j] = scores[ids[j]];
  double total = 1;
  if (sigmoid) {
    sigmoid_row(isa, shares, shares, picks);
    if (routing.renormalize) total = std::accumulate(shares, shares + picks, 0.0) + 1e-20;
  } else {
    total = routing.renormalize ? total_weight(isa, shares, picks, highest)
                                : total_weight(isa, scores, experts, highest);
    isa.exp_row(shares, highest, shares, picks);
  }
  for (Index j = 0; j < picks; ++j) {
    shares[j] = float(shares[j] / total);
    if (!routing.scales.empty()) shares[j] *= routing.scales[ids[j]];
  }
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

void Routes::pick(const Matrix& scores, Index rows, const Routing& routing) {
  require_within("the number of rows to route", rows, 0, capacity);
  const Matrix merits = device->matrix_between(rows, experts);
  // `ids_` says how many rows are routed, so it grows last, in case memory runs out.
  shares_.resize(rows * picks);
  for (auto* column : {&entries_, &entry_rows_, &ids_}) column->resize(rows * picks);
  for_each_row(*device, rows, 16 * experts,
               [&](Index row) { pick_row(row_of(scores, row), row, routing, row_of(merits, row)); });
  sort_by_expert();
}

std::vector<Part> Routes::parts(Index rows, const Experts& matrices, Int32s x_rows) const {
  require_size("the number of routed rows", std::ssize(ids_) / picks, rows);
  std::vector<Part> found;
  for (Index id = 0, first = 0; id < experts; first = ends_[id++]) {
    if (first == ends_[id]) continue;
    found.push_back({&matrices.panels[id], ends_[id] - first, &x_rows[first], &entries_[first]});
  }
  return found;
}

void Routes::expand(const Matrix& x, Index rows, const Experts& matrices, const Matrix& out) const {
  run_linear(*device, x, parts(rows, matrices, entry_rows_), out);
}

void Routes::combine(const Matrix& x, Index rows, const Experts& matrices, const Matrix& out,
                     const SharedOutput& shared) const {
  const Matrix each = device->matrix_between(rows * picks, out.cols);
  run_linear(*device, x, parts(rows, matrices, entries_), each);
  for_each_row(*device, rows, picks * out.cols / 2, [&](Index row) {
    float* sum = row_of(out, row);
    std::fill_n(sum, out.cols, 0.0f);
    const auto add = [&](float share, const float* y) {
      for (Index i = 0; i < out.cols; ++i) sum[i] += share * y[i];
    };
    for (Index entry = row * picks; entry < (row + 1) * picks; ++entry) {
      add(shares_[entry], row_of(each, entry));
    }
    float share = 1;
    if (shared.gate) sigmoid_row(device->isa, row_of(*shared.gate, row), &share, 1);
    if (shared.values) add(share, row_of(*shared.values, row));
  });
}

}  // namespace lockstep
