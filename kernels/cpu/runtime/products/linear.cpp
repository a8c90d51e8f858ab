#include "runtime/products/linear.h"

#include <algorithm>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

// A block of input rows stays in the L2 cache while panels stream past it.
constexpr Index kRowBlockBytes = 256 << 10;
constexpr Index kMinBlockRows = 8 * kTileRows;
// A task's weight bytes times its rows. This takes a few microseconds, far more than its dispatch.
constexpr Index kTaskWork = 32 << 10;

// One part, cut into blocks of rows by columns of strips.
struct Tiling {
  Product job;
  Index rows, first_row = 0;  // counting the rows of the parts before it
  Index block_rows = 0, strips = 0, task_strips = 0, columns = 0, first_task = 0;

  // Gives the number of tasks.
  Index cut(Index row_bytes) {
    const Index blocks = ceil_div(rows, std::max(kRowBlockBytes / row_bytes, kMinBlockRows));
    block_rows = ceil_div(ceil_div(rows, blocks), kTileRows) * kTileRows;
    strips = job.gap + job.weight.count % job.ways;
    task_strips = ceil_div(kTaskWork, job.ways * job.weight.panel_bytes * rows);
    columns = ceil_div(strips, task_strips);
    return ceil_div(rows, block_rows) * columns;
  }

  void run(const Isa& isa, Index task, char* scratch) const {
    const Index row = task / columns * block_rows, first = task % columns * task_strips;
    const auto multiply = job.weight.scaled_inputs ? isa.multiply_minifloats : isa.multiply;
    for (Index strip = first; strip < std::min(strips, first + task_strips); ++strip) {
      multiply(job, row, std::min(block_rows, rows - row), strip, scratch);
    }
  }
};

const Tiling& tiling_at(const std::vector<Tiling>& tilings, Index index, Index Tiling::*first) {
  return *(std::ranges::upper_bound(tilings, index, {}, first) - 1);
}

// Points the products at quantized copies of their rows.
void quantize_rows(Device& device, const Matrix& x, std::vector<Tiling>& tilings) {
  const Index rows = tilings.back().first_row + tilings.back().rows;
  const Isa& isa = device.isa;
  const bool fp4 = tilings.front().job.weight.format == Format::kFp4;
  const auto row_bytes = fp4 ? isa.fp4_row_bytes : isa.quantized_row_bytes;
  const auto quantize_row = fp4 ? isa.quantize_fp4_row : isa.quantize_row;
  const Index stride = row_bytes(tilings.front().job.weight);
  char* quantized = device.shared.reserve(rows * stride);
  for_each_row(device, rows, x.cols, [&](Index row) {
    const Tiling& tiling = tiling_at(tilings, row, &Tiling::first_row);
    const Index own = row - tiling.first_row;
    const Index source = tiling.job.x_rows ? tiling.job.x_rows[own] : own;
    quantize_row(tiling.job.weight, row_of(x, source), quantized + row * stride);
  });
  for (Tiling& tiling : tilings) {
    tiling.job.x = quantized + tiling.first_row * stride;
    tiling.job.x_stride_bytes = stride, tiling.job.x_rows = nullptr;
  }
}

}  // namespace

void run_linear(Device& device, const Matrix& x, std::span<const Part> parts, const Matrix& out,
                bool accumulate) {
  std::vector<Tiling> tilings;
  Index rows = 0, tasks = 0, scratch_bytes = 0;
  for (const Part& part : parts) {
    if (part.rows == 0 || part.weight->count == 0) continue;
    const Index ways = device.isa.strip_ways(*part.weight, part.rows);
    const Product job = {.weight = *part.weight,
                         .x = reinterpret_cast<const char*>(x.data + part.x_column),
                         .x_stride_bytes = x.stride * Index(sizeof(float)),
                         .out = {out.data + part.out_column, out.rows, out.cols, out.stride},
                         .x_rows = part.x_rows,
                         .out_rows = part.out_rows,
                         .accumulate = accumulate,
                         .ways = ways,
                         .gap = part.weight->count / ways};
    tilings.push_back({job, part.rows, rows});
    rows += part.rows;
  }
  if (tilings.empty()) return;
  const Format format = tilings.front().job.weight.format;
  const bool integers = format > Format::kF16 && format != Format::kFp8;
  if (integers) quantize_rows(device, x, tilings);
  for (Tiling& tiling : tilings) {
    tiling.first_task = tasks;
    const Product& job = tiling.job;
    tasks += tiling.cut(integers ? job.x_stride_bytes : job.weight.inputs * sizeof(float));
    const Index height = std::min(tiling.rows, tiling.block_rows);
    scratch_bytes = std::max(scratch_bytes, device.isa.strip_scratch_bytes(job, height));
  }
  const Device::Slices scratch = device.thread_scratch(scratch_bytes);
  device.pool.run(tasks, [&](Index task, Index thread) {
    const Tiling& tiling = tiling_at(tilings, task, &Tiling::first_task);
    tiling.run(device.isa, task - tiling.first_task, scratch[thread]);
  });
}

void forecast_linear(Device& device, Index rows, const Panels& weight) {
  const Index ways = device.isa.strip_ways(weight, rows);
  device.pool.forecast.set(weight.data, ways, weight.count / ways * weight.panel_bytes);
}

}  // namespace lockstep
