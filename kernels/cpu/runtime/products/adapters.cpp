#include "runtime/products/adapters.h"

namespace lockstep {

Adapters::Adapters(std::shared_ptr<Device> owner, Index slots, Index rank, Index output_count,
                   Index input_count)
    : device(std::move(owner)), max_rank(rank), outputs(output_count), inputs(input_count) {
  require_within("the number of adapter slots", slots, 0, 1 << 16);
  require_within("max_rank", max_rank, 1, 1 << 16);
  require_within("an adapter's outputs", outputs, 0, 1 << 26);
  require_within("an adapter's inputs", inputs, 1, 1 << 26);
  updates_.resize(slots);
}

void Adapters::load(Index slot, const Source& down, const Source& up) {
  require_within("an adapter's rank", down.rows, 1, max_rank);
  require_size("the width of down", down.cols, inputs);
  require_size("the height of up", up.rows, outputs);
  require_size("the width of up", up.cols, down.rows);
  const auto pack = [&](const Source& source) {
    return std::make_shared<const Weight>(*device, source, std::nullopt, Floats(),
                                          Activation::kNone, std::nullopt, Weight::kPassing);
  };
  replace(slot, {pack(down), pack(up)});
}

void Adapters::clear(Index slot) { replace(slot, {}); }

void Adapters::replace(Index slot, Update update) {
  require_within("an adapter slot", slot, 0, std::ssize(updates_) - 1);
  const std::lock_guard lock(device->busy);
  updates_[slot] = std::move(update);
}

void Adapters::apply(Int32s slots, Index rows, const Matrix& x, const Matrix& out) const {
  std::vector<std::int32_t> adapted;
  for (Index row = 0; row < std::ssize(slots); ++row) {
    require_within("an adapter slot", slots[row], -1, std::ssize(updates_) - 1);
    if (slots[row] >= 0 && updates_[slots[row]].down) adapted.push_back(std::int32_t(row));
  }
  if (adapted.empty()) return;
  const auto slot_of = [&](Index row) { return slots[row]; };
  std::ranges::stable_sort(adapted, {}, slot_of);
  std::vector<Part> downs, ups;
  for (auto first = adapted.begin(); first != adapted.end();) {
    const auto end = std::ranges::upper_bound(first, adapted.end(), slots[*first], {}, slot_of);
    const Update& update = updates_[slots[*first]];
    downs.push_back({&update.down->panels(), end - first, &*first, &*first});
    ups.push_back({&update.up->panels(), end - first, &*first, &*first});
    first = end;
  }
  const Matrix narrow = device->matrix_between(rows, max_rank);
  run_linear(*device, x, downs, narrow);
  run_linear(*device, narrow, ups, out, /*accumulate=*/true);
}

}  // namespace lockstep
