#include "runtime/linear.h"

#include <algorithm>

#include "runtime/check.h"

namespace lockstep {
namespace {

constexpr Index kMaxSide = 1 << 26;
// A block of input rows stays in the L2 cache while panels stream past it.
constexpr Index kRowBlockBytes = 256 << 10;
constexpr Index kMinBlockRows = 8 * kTileRows;
// Weight bytes times rows: a few microseconds, well above the cost of handing a task out.
constexpr Index kTaskWork = 32 << 10;

void quantize_rows(Device& device, const Matrix& x, Index rows, Product& job) {
  constexpr Index kTaskRows = 8;
  job.x_stride_bytes = device.isa.quantized_row_bytes(job.weight);
  char* quantized = device.shared.reserve(rows * job.x_stride_bytes);
  job.x = quantized;
  device.pool.run(ceil_div(rows, kTaskRows), [&](Index task, Index) {
    for (Index r = task * kTaskRows; r < std::min(rows, (task + 1) * kTaskRows); ++r) {
      device.isa.quantize_row(job.weight, x.data + r * x.stride, quantized + r * job.x_stride_bytes);
    }
  });
}

}  // namespace

Weight::Weight(Device& device, const Source& weight, const std::optional<Source>& gate,
               std::span<const float> bias, Activation activation,
               std::optional<Format> quantization)
    : isa_(device.isa) {
  require_within("a weight's outputs", weight.rows, 0, kMaxSide);
  require_within("a weight's inputs", weight.cols, 1, kMaxSide);
  if (gate) {
    require(gate->rows == weight.rows && gate->cols == weight.cols && gate->format == weight.format,
            "a gate must have the shape and dtype of its weight");
    require(bias.empty(), "a gated weight takes no bias");
  }
  const Index width = gate ? isa_.lanes : 2 * isa_.lanes, count = ceil_div(weight.rows, width);
  if (!bias.empty()) {
    require_size("the length of the bias", bias.size(), weight.rows);
    bias_.resize(count * width);
    std::ranges::copy(bias, bias_.begin());
  }
  const Format format = quantization.value_or(weight.format);
  const Index panel_bytes = isa_.panel_bytes(format, weight.cols);
  const std::lock_guard lock(device.busy);
  memory_ = device.weights.allocate(count * panel_bytes);
  panels_ = {.data = memory_.get(),
             .bias = bias.empty() ? nullptr : bias_.data(),
             .format = format,
             .activation = activation,
             .gated = gate.has_value(),
             .outputs = weight.rows,
             .inputs = weight.cols,
             .count = count,
             .panel_bytes = panel_bytes};
  device.pool.run(count, [&](Index panel, Index) {
    isa_.pack_panel(weight, gate ? &*gate : nullptr, panels_, panel);
  });
}

void forecast_linear(Device& device, Index rows, const Panels& weight) {
  const Index ways = device.isa.strip_ways(rows);
  device.pool.forecast.set(weight.data, ways, weight.count / ways * weight.panel_bytes);
}

void run_linear(Device& device, const Matrix& x, Index rows, const Panels& weight,
                const Matrix& out) {
  if (rows == 0) return;
  const Index ways = device.isa.strip_ways(rows);
  Product job = {weight, (const char*)x.data, x.stride * Index(sizeof(float)), out, ways, weight.count / ways};
  Index row_bytes = weight.inputs * sizeof(float);
  if (weight.format == Format::kInt8 || weight.format == Format::kInt4) {
    quantize_rows(device, x, rows, job);
    row_bytes = job.x_stride_bytes;
  }
  const Index blocks = ceil_div(rows, std::max(kRowBlockBytes / row_bytes, kMinBlockRows));
  const Index block_rows = ceil_div(ceil_div(rows, blocks), kTileRows) * kTileRows;
  const Index strips = job.gap + weight.count % ways;
  const Index task_strips = ceil_div(kTaskWork, ways * weight.panel_bytes * rows);
  const Index columns = ceil_div(strips, task_strips);
  device.pool.run(ceil_div(rows, block_rows) * columns, [&](Index task, Index) {
    const Index row = task / columns * block_rows, first = task % columns * task_strips;
    for (Index strip = first; strip < std::min(strips, first + task_strips); ++strip) {
      device.isa.multiply(job, row, std::min(block_rows, rows - row), strip);
    }
  });
}

}  // namespace lockstep
