#include "runtime/products/weight.h"

#include <algorithm>
#include <cmath>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

constexpr Index kMaxSide = 1 << 26;
// An exception costs its bytes and a mispredicted branch. With more than one in so many steps, a
// compact matrix would be no faster than a plain one.
constexpr Index kStepsPerException = 24;

Format packed_format(Format source, std::optional<Format> quantization) {
  require(source <= Format::kF16, "a weight must be f32, bf16 or f16");
  require(!quantization || quantization == Format::kInt8 || quantization == Format::kInt4,
          "quantization must be int8 or int4");
  return quantization.value_or(source);
}

void check_levels(const Levels& m, Index bits) {
  require(m.group_size > 0 && (m.group_size % kGroup == 0 || m.group_size >= m.cols),
          "group_size must be a multiple of 32, or all the inputs, not ", m.group_size);
  require_size("the number of groups", m.groups, (m.cols - 1) / m.group_size + 1);
  bool valid = true;
  for (Index i = 0; i < m.rows * m.groups; ++i) {
    // A fraction would be rounded in one way or another, as each instruction set stores its levels.
    const float zero = m.zeros[i];
    valid &= std::isfinite(m.scales[i]) && zero >= 0 && zero <= float(1 << bits) &&
             zero == float(int(zero));
  }
  require(valid, "scales must be finite, and zeros from 0 to ", 1 << bits, " with no fraction");
  std::uint8_t seen = 0;
  for (Index i = 0; bits < 8 && i < m.rows * m.cols; ++i) seen |= m.levels[i];
  require(seen >> bits == 0, "levels must be below ", 1 << bits);
}

void check_codes(const Codes& m, Index bits, Index group_size) {
  const Index inputs = m.row_bytes * 8 / bits;
  const bool whole = bits == 8 && group_size >= inputs;
  require(group_size > 0 && (whole || group_size % 16 == 0) && (bits == 8 || group_size <= 32),
          "group_size cannot be ", group_size, " in FP", bits);
  require_size("the number of groups", m.groups, (inputs - 1) / group_size + 1);
  const auto finite = [](const void* values, Index count) {
    return std::ranges::all_of(Floats(static_cast<const float*>(values), count),
                               [](float value) { return std::isfinite(value); });
  };
  require(finite(m.factors, m.rows), "factors must be finite");
  std::uint8_t faults = 0;
  if (bits == 4) {
    const auto* scales = static_cast<const std::uint8_t*>(m.scales);
    for (Index i = 0; i < m.rows * m.groups; ++i) faults |= scales[i] < 8 || scales[i] > 247;
    return require(!faults, "scales must be normal E5M3s, from 8 to 247");
  }
  require(finite(m.scales, m.rows * m.groups), "scales must be finite");
  for (Index i = 0; i < m.rows * m.row_bytes; ++i) faults |= (m.codes[i] & 127) == 127;
  require(!faults, "codes must not be NaN");
}

}  // namespace

// The format, gating and groups are already set.
void Weight::lay_out(Device& device, Index outputs, Index inputs, Floats bias, Life life) {
  require_within("a weight's outputs", outputs, 0, kMaxSide);
  require_within("a weight's inputs", inputs, 1, kMaxSide);
  panels_.outputs = outputs, panels_.inputs = inputs;
  panels_.count = ceil_div(outputs, panels_.gated ? isa_.lanes : 2 * isa_.lanes);
  panels_.panel_bytes = panels_.scaled_inputs
                            ? isa_.minifloat_panel_bytes(panels_)
                            : isa_.panel_bytes(panels_.format, inputs, panels_.header_groups);
  if (!bias.empty()) {
    require_size("the length of the bias", bias.size(), panels_.gated ? 2 * outputs : outputs);
    bias_.resize(panels_.count * 2 * isa_.lanes);
    panels_.bias = bias_.data();
    if (!panels_.gated) std::ranges::copy(bias, bias_.begin());
    for (Index i = 0; panels_.gated && i < outputs; ++i) {
      float* pair = &bias_[i / isa_.lanes * 2 * isa_.lanes + i % isa_.lanes];
      pair[0] = bias[outputs + i], pair[isa_.lanes] = bias[i];
    }
  }
  const Index bytes = panels_.count * panels_.panel_bytes;
  memory_ = life == kLasting ? device.weights.allocate(bytes) : heap_memory(bytes);
  panels_.data = memory_.get();
}

// Rewrites whole 16-bit panels in place, in 12 bits, unless they would gain too little by it.
void Weight::compact(Device& device) {
  const Panels plain = panels_;
  const bool halves = plain.format == Format::kBF16 || plain.format == Format::kF16;
  if (!device.compacts || !halves || plain.count == 0 || plain.inputs % kCompactSteps != 0) return;
  std::vector<Window> windows(plain.count);
  std::vector<Index> counts(plain.count);
  std::atomic<bool> inexact = false;
  device.pool.run(plain.count, [&](Index panel, Index) {
    if (!inexact && (counts[panel] = isa_.survey_panel(plain, panel, windows[panel])) < 0) {
      inexact = true;
    }
  });
  Index listed = 0;
  for (Index panel = 0; panel < plain.count; listed += counts[panel++] + 1) {
    windows[panel].first_exception = std::int32_t(listed);
  }
  const Index most = std::min<Index>(plain.count * plain.inputs / kStepsPerException, INT32_MAX);
  if (inexact || listed > most) return;
  exceptions_.resize(listed * isa_.exception_bytes);
  windows_ = std::move(windows);
  panels_.windows = windows_.data(), panels_.exceptions = exceptions_.data();
  panels_.panel_bytes = plain.panel_bytes / 4 * 3;
  // The panels of one job overwrite only those that earlier jobs have read, or themselves.
  for (Index first = 0, end; first < plain.count; first = end) {
    end = std::clamp(first * 4 / 3, first + 1, plain.count);
    device.pool.run(end - first,
                    [&](Index i, Index) { isa_.compact_panel(plain, panels_, first + i); });
  }
  device.weights.shrink(memory_, plain.count * plain.panel_bytes,
                        plain.count * panels_.panel_bytes);
  panels_.data = memory_.get();
}

Weight::Weight(Device& device, const Source& weight, const std::optional<Source>& gate, Floats bias,
               Activation activation, std::optional<Format> quantization, Life life)
    : isa_(device.isa) {
  require(!gate || (gate->rows == weight.rows && gate->cols == weight.cols &&
                    gate->format == weight.format),
          "a gate must have the shape and dtype of its weight");
  panels_.format = packed_format(weight.format, quantization);
  panels_.activation = activation, panels_.gated = gate.has_value();
  const std::lock_guard lock(device.busy);
  lay_out(device, weight.rows, weight.cols, bias, life);
  device.pool.run(panels_.count, [&](Index panel, Index) {
    isa_.pack_panel(weight, gate ? &*gate : nullptr, panels_, panel);
  });
  if (life == kLasting) compact(device);
}

Weight::Weight(Device& device, const Levels& weight, const std::optional<Levels>& gate, Floats bias,
               Activation activation, Index bits, Int32s order)
    : isa_(device.isa), order_(order.begin(), order.end()) {
  require(bits == 4 || bits == 8, "bits must be 4 or 8, not ", bits);
  require(!gate || (gate->rows == weight.rows && gate->cols == weight.cols),
          "a gate must have the shape of its weight");
  check_levels(weight, bits);
  if (gate) check_levels(*gate, bits);
  if (!order_.empty()) {
    require_size("the length of order", order_.size(), weight.cols);
    for (const Index input : order_) require_within("an entry of order", input, 0, weight.cols - 1);
    panels_.order = order_.data();
  }
  panels_.format = bits == 4 ? Format::kInt4 : Format::kAffine8;
  panels_.header_groups = ceil_div(std::clamp<Index>(weight.group_size, 1, kMaxSide), kGroup);
  panels_.activation = activation, panels_.gated = gate.has_value();
  const std::lock_guard lock(device.busy);
  lay_out(device, weight.rows, weight.cols, bias, kLasting);
  column_scales_.resize(panels_.count * 2 * isa_.lanes);
  panels_.column_scales = column_scales_.data();
  device.pool.run(panels_.count, [&](Index panel, Index) {
    isa_.pack_levels(weight, gate ? &*gate : nullptr, panels_, panel);
  });
}

Weight::Weight(Device& device, const Codes& weight, const std::optional<Codes>& gate, Floats bias,
               Activation activation, Index bits, Index group_size)
    : isa_(device.isa) {
  require(bits == 4 || bits == 8, "bits must be 4 or 8, not ", bits);
  require(!gate || (gate->rows == weight.rows && gate->row_bytes == weight.row_bytes),
          "a gate must have the shape of its weight");
  require_within("the bytes in a row of codes", weight.row_bytes, 1, kMaxSide);
  check_codes(weight, bits, group_size);
  if (gate) check_codes(*gate, bits, group_size);
  panels_.format = bits == 4 ? Format::kFp4 : Format::kFp8;
  panels_.scaled_inputs = std::min(group_size, kMaxSide);
  panels_.activation = activation, panels_.gated = gate.has_value();
  const std::lock_guard lock(device.busy);
  lay_out(device, weight.rows, weight.row_bytes * 8 / bits, bias, kLasting);
  column_scales_.resize(panels_.count * 2 * isa_.lanes);
  panels_.column_scales = column_scales_.data();
  device.pool.run(panels_.count, [&](Index panel, Index) {
    isa_.pack_codes(weight, gate ? &*gate : nullptr, panels_, panel);
  });
}

Weight::Weight(Device& device, Index outputs, Index inputs, Format source,
               std::optional<Format> quantization)
    : isa_(device.isa) {
  panels_.format = packed_format(source, quantization);
  const std::lock_guard lock(device.busy);
  lay_out(device, outputs, inputs, Floats(), kLasting);
}

void Weight::fill(Device& device, Index first, const Source& block) {
  const Index width = 2 * isa_.lanes;
  require(panels_.format > Format::kF16 || panels_.format == block.format,
          "a block must have the dtype of its matrix");
  require_size("the width of a block", block.cols, panels_.inputs);
  require_within("the height of a block", block.rows, 0, panels_.outputs - first);
  require(first % width == 0, "only the last block may end within a panel");
  if (block.rows == 0) return;
  require(windows_.empty(), "a matrix takes no block after its last");
  Panels rest = panels_;
  rest.data += first / width * rest.panel_bytes;
  const std::lock_guard lock(device.busy);
  device.pool.run(ceil_div(block.rows, width),
                  [&](Index panel, Index) { isa_.pack_panel(block, nullptr, rest, panel); });
  if (first + block.rows == panels_.outputs) compact(device);
}

std::vector<std::span<std::byte>> Weight::regions() {
  const auto bytes = [](auto values) { return std::as_writable_bytes(values); };
  return {bytes(std::span(memory_.get(), panels_.count * panels_.panel_bytes)),
          bytes(std::span(bias_)), bytes(std::span(column_scales_)), bytes(std::span(order_)),
          bytes(std::span(windows_)), bytes(std::span(exceptions_))};
}

Index Weight::nbytes() const {
  const Index words = std::ssize(bias_) + std::ssize(column_scales_) + std::ssize(order_);
  const Index lists = std::ssize(windows_) * sizeof(Window) + std::ssize(exceptions_);
  return panels_.count * panels_.panel_bytes + 4 * words + lists;
}

}  // namespace lockstep
