#include "runtime/mixers/recurrence.h"

#include <algorithm>
#include <array>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

constexpr Index kMaxTaps = 16;
constexpr Index kLineFloats = 16;
// A step reads all of a slot, so slots of this size get huge pages, which few unused ones share.
constexpr Index kHugeSlotFloats = 1 << 17;

Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

const StateShape& checked(const StateShape& shape, Index slots) {
  require_within("the number of state slots", slots, 0, 1 << 24);
  require_within("heads", shape.heads, 1, 4096);
  require_within("groups", shape.groups, 1, shape.heads);
  require(shape.heads % shape.groups == 0, "heads must be a multiple of groups");
  require_within("key_dim", shape.key_dim, 1, 1024);
  require_within("value_dim", shape.value_dim, 1, 1024);
  require_within("taps", shape.taps, 1, kMaxTaps);
  return shape;
}

const float* checked_vector(const char* name, const Matrix& vector, Index length) {
  require(vector.rows == 1 && vector.cols == length, name, " must be one row of ", length);
  return length ? vector.data : nullptr;
}

// The work of one call, whose four stages are the last four methods, in order.
struct Pass {
  Device& device;
  const Recurrence& job;
  const States& states;
  const Batch& batch;
  const Index rows = std::ssize(batch.token_ids), groups = job.shape.groups;
  const Index each = job.shape.heads / groups, taps = job.shape.taps;
  // A group's records lie together, so that a strip reads them in sequence.
  const Matrix records = device.matrix_between(groups * rows, job.record.floats);

  float* record(Index group, Index row) const { return row_of(records, group * rows + row); }

  // The convolution's input for a row of a run, or for a place before the run's first.
  const float* input(const Run& run, Index row) const {
    if (row >= run.first_row) return row_of(job.x, row);
    return states.tail(run.source, row - run.first_row + taps - 1);
  }

  void prepare() const {
    for_each_row(device, rows * groups, taps * states.channels / groups, [&](Index unit) {
      const Index row = unit / groups, group = unit % groups;
      const Run& run = std::ranges::upper_bound(batch.runs, row, {}, &Run::first_row)[-1];
      std::array<const float*, kMaxTaps> history;
      for (Index tap = 0; tap < taps; ++tap) history[tap] = input(run, row + tap + 1 - taps);
      device.isa.prepare_record(job, history.data(), group, record(group, row));
    });
  }

  void save_tails() const {
    constexpr Index kPart = 1024;
    const Index parts = ceil_div(states.channels, kPart);
    for_each_row(device, std::ssize(batch.runs) * parts, kPart * taps, [&](Index unit) {
      const Run& run = batch.runs[unit / parts];
      const Index first = unit % parts * kPart, count = std::min(kPart, states.channels - first);
      // The other targets may need what the source holds, so it is overwritten last.
      for (const bool in_place : {false, true}) {
        for (Index row = run.first_row; row < run.first_row + run.rows; ++row) {
          const Index target = batch.state_targets[row];
          if (target < 0 || (target == run.source) != in_place) continue;
          for (Index age = 0; age < taps - 1; ++age) {
            std::copy_n(input(run, row + age + 2 - taps) + first, count,
                        states.tail(target, age) + first);
          }
        }
      }
    });
  }

  void scan() const {
    const Index columns = device.isa.state_columns, strips = states.head_floats / columns;
    const Index size = job.shape.key_dim * columns, per_run = job.shape.heads * strips;
    const auto spare = device.thread_scratch(size * sizeof(float));
    device.pool.run(std::ssize(batch.runs) * per_run, [&](Index task, Index thread) {
      const Run& run = batch.runs[task / per_run];
      const Index number = task % per_run, head = number / strips;
      const Strip strip = {.records = record(head / each, run.first_row),
                           .tokens = run.rows,
                           .head = head,
                           .column = number % strips * columns,
                           .state = states.slots ? states.matrices() + number * size : nullptr,
                           .slot_floats = states.slot_floats,
                           .source = run.source,
                           .targets = &batch.state_targets[run.first_row]};
      device.isa.scan_strip(job, strip, reinterpret_cast<float*>(spare[thread]));
    });
  }

  void gate_and_norm(const Norm& norm) const {
    const Index dim = job.shape.value_dim;
    const auto normalize = [&](const float* x, float* out, Index first, Index width) {
      const Norm part = {norm.weight + first, nullptr, norm.eps, false};
      device.isa.normalize(part, x, nullptr, out + first, width);
    };
    for_each_row(device, rows * groups, 4 * each * dim, [&](Index unit) {
      const Index row = unit / groups, group = unit % groups, first = group * each * dim;
      const float* z = row_of(job.x, row) + states.channels;
      float* out = row_of(job.out, row);
      for (Index h = 0, at = first; h < each; ++h, at += dim) {
        const float* y = record(group, row) + job.record.values + h * states.head_floats;
        if (job.delta) normalize(y, out, at, dim), y = out + at;
        device.isa.activate_row(Activation::kSilu, y, z + at, out + at, dim);
      }
      if (!job.delta) normalize(out + first, out, first, each * dim);
    });
  }
};

}  // namespace

States::States(const Device& device, Index slot_count, const StateShape& given)
    : isa(device.isa),
      slots(slot_count),
      shape(checked(given, slots)),
      channels(2 * shape.groups * shape.key_dim + shape.heads * shape.value_dim),
      head_floats(round_up(shape.value_dim, isa.state_columns)),
      matrix_floats(shape.heads * shape.key_dim * head_floats),
      slot_floats(round_up(matrix_floats + (shape.taps - 1) * channels, kLineFloats)),
      memory_(slots * slot_floats * sizeof(float),
              slot_floats < kHugeSlotFloats ? Mapping::kSparse : Mapping::kDense),
      zeros_(channels * sizeof(float), Mapping::kSparse) {}

float* States::tail(Index slot, Index age) const {
  if (slot < 0) return reinterpret_cast<float*>(zeros_.data());
  return matrices() + slot * slot_floats + matrix_floats + age * channels;
}

Recurrence checked_recurrence(const RecurrenceArgs& args, const States& states, Matrix x,
                              Matrix out) {
  const auto [groups, heads, key_dim, value_dim, taps] = states.shape;
  require_size("the width of x", x.cols, states.channels + heads * (value_dim + 1 + args.delta));
  require_size("the width of out", out.cols, heads * value_dim);
  require_size("the height of filters", args.filters.rows, taps);
  require_size("the width of filters", args.filters.cols, states.channels);
  require(0 <= args.min_step && args.min_step <= args.max_step,
          "the limits of a step must rise from 0 or more");
  const Index each = heads / groups, values = round_up(2 * (key_dim + each), kLineFloats);
  const Index biases = args.filter_bias.cols ? states.channels : 0;
  return {.shape = states.shape,
          .delta = args.delta,
          .x = x,
          .out = out,
          .filters = args.filters,
          .filter_bias = checked_vector("filter_bias", args.filter_bias, biases),
          .log_rate = checked_vector("log_rate", args.log_rate, heads),
          .step_bias = checked_vector("step_bias", args.step_bias, heads),
          .skip = checked_vector("skip", args.skip, args.delta ? 0 : heads),
          .min_step = args.min_step,
          .max_step = args.max_step,
          .record = {.decays = 2 * key_dim,
                     .gains = 2 * key_dim + each,
                     .values = values,
                     .head_floats = states.head_floats,
                     .floats = values + each * states.head_floats}};
}

void run_recurrence(Device& device, const Recurrence& job, const Norm& norm, const States& states,
                    const Batch& batch) {
  const Pass pass = {device, job, states, batch};
  pass.prepare();
  pass.save_tails();
  pass.scan();
  pass.gate_and_norm(norm);
}

}  // namespace lockstep
