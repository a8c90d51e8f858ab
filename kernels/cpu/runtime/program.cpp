#include "runtime/program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

Norm checked_norm(const NormArgs& args, Index width) {
  if (!args.weight) return {};
  require_size("the length of a norm's weight", args.weight->size(), width);
  if (args.bias) require_size("the length of a norm's bias", args.bias->size(), width);
  require(args.eps >= 0, "a norm's eps must be at least 0, not ", args.eps);
  return {args.weight->data(), args.bias ? args.bias->data() : nullptr, args.eps, args.centered};
}

const float* optional_row(Matrix row, const char* name) {
  require(row.cols == 0 || row.rows == 1, name, " must be one row");
  return row.cols == 0 ? nullptr : row.data;
}

Attention checked_attention(const AttentionArgs& args, Matrix qkv, const Pages& cache, Matrix out) {
  require_size("kv_heads", args.kv_heads, cache.kv_heads);
  require_size("head_dim", args.head_dim, cache.head_dim);
  require_within("heads", args.heads, 1, 1 << 16);
  require(args.heads % args.kv_heads == 0, "heads must be a multiple of kv_heads");
  require_within("window", args.window, 1, INT32_MAX);
  require(std::isfinite(args.scale), "scale must be finite, not ", args.scale);
  require(std::isfinite(args.softcap), "softcap must be finite, not ", args.softcap);
  require(args.clip >= 0, "clip must be at least 0, not ", args.clip);
  require(!cache.latent || !args.v_norm.weight, "latent pages have no values to norm");
  const Index written_heads = args.queries_only ? 0 : (cache.latent ? 1 : 2) * args.kv_heads;
  require_size("the width of qkv", qkv.cols, (args.heads + written_heads) * args.head_dim);
  require_size("the width of out", out.cols, args.heads * cache.value_dim);
  require_within("the number of rotary pairs", args.cos.cols, 0, args.head_dim / 2);
  require(args.cos.rows == args.sin.rows && args.cos.cols == args.sin.cols,
          "cos and sin must have the same shape");
  require_within("rotary_gap", args.rotary_gap, 0, args.head_dim - 2 * args.cos.cols);
  if (!args.axes.empty()) require_size("the number of axes", args.axes.size(), args.cos.cols);
  for (const Index axis : args.axes) require_within("a pair's axis", axis, 0, 2);
  if (args.sinks.cols) require_size("the number of sinks", args.sinks.cols, args.heads);
  return {.qkv = qkv,
          .out = out,
          .cache = cache,
          .heads = args.heads,
          .window = args.window,
          .scale = args.scale,
          .softcap = args.softcap,
          .cos = args.cos,
          .sin = args.sin,
          .interleaved = args.interleaved,
          .q_norm = checked_norm(args.q_norm, args.head_dim),
          .k_norm = checked_norm(args.k_norm, args.head_dim),
          .v_norm = checked_norm(args.v_norm, args.head_dim),
          .rotary_gap = args.rotary_gap,
          .clip = args.clip,
          .query_scales = optional_row(args.query_scales, "query_scales"),
          .sinks = optional_row(args.sinks, "sinks"),
          .queries_only = args.queries_only,
          .sees_ahead = args.sees_ahead};
}

}  // namespace

Index Rows::count(std::initializer_list<Matrix> buffers) const {
  const Index rows =
      repeat * std::ssize(logits ? step->batch().logit_rows : step->batch().token_ids);
  for (const Matrix& buffer : buffers) {
    require(rows <= buffer.rows, "a buffer of ", buffer.rows, " rows cannot hold a step of ", rows);
  }
  return rows;
}

// It never waits: its caller holds the GIL, and a run may be waiting for another Python thread.
std::unique_lock<std::mutex> Program::add(const Step& step, Call call) {
  require(step.device == device_, "this step belongs to another CpuKernels");
  std::unique_lock lock(in_use_, std::try_to_lock);
  require(lock.owns_lock(), "a program cannot grow while it runs");
  calls_.push_back(std::move(call));
  return lock;
}

void Program::run() {
  const std::lock_guard unchanging(in_use_), lock(device_->busy);
  for (const Call& call : calls_) call(*device_);
}

// The product that follows the last one is the first of the next step.
void Program::forecast(std::size_t product) const {
  if (products_.empty()) return;
  const auto& [rows, panels] = products_[product % products_.size()];
  forecast_linear(*device_, rows.count({}), panels);
}

Panels Program::own(const Weight& weight) const {
  require(&weight.isa() == &device_->isa, "this weight was packed for ", weight.isa().name);
  return weight.panels();
}

Panels Program::own_table(const Weight& table, const Matrix& out) const {
  require(!table.panels().gated && !table.panels().column_scales,
          "a gated weight, or one that came quantized, is not a table");
  require_size("the width of out", out.cols, table.panels().inputs);
  return own(table);
}

void Program::embed_tokens(const Step& step, const Weight& table, Matrix out, Index first_id,
                           float scale) {
  require_within("first_id", first_id, INT32_MIN, INT32_MAX);
  add(step, [=, &step, panels = own_table(table, out)](Device& device) {
    for_each_row(device, Rows{&step, false}.count({out}), 4 * out.cols, [&](Index r) {
      const Index id = step.batch().token_ids[r] - first_id;
      std::fill_n(row_of(out, r), out.cols, 0.0f);
      if (0 <= id && id < panels.outputs) {
        device.isa.add_weight_row(panels, id, scale, row_of(out, r));
      }
    });
  });
}

void Program::add_positions(const Step& step, const Weight& table, Matrix out) {
  add(step, [=, &step, panels = own_table(table, out)](Device& device) {
    const Batch& batch = step.batch();
    require_within("a sequence's length", batch.positions_needed, 0, panels.outputs);
    for_each_row(device, Rows{&step, false}.count({out}), 4 * out.cols, [&](Index r) {
      device.isa.add_weight_row(panels, batch.positions[r], 1, row_of(out, r));
    });
  });
}

void Program::norm(Rows rows, Matrix x, const NormArgs& args, Matrix out,
                   std::optional<Matrix> residual) {
  require_size("the width of out", out.cols, x.cols);
  if (residual) require_size("the width of residual", residual->cols, x.cols);
  add(*rows.step, [=, norm = checked_norm(args, x.cols)](Device& device) {
    for_each_row(device, rows.count({x, out, residual.value_or(x)}), x.cols, [&](Index r) {
      float* sum = residual ? row_of(*residual, r) : nullptr;
      device.isa.normalize(norm, row_of(x, r), sum, row_of(out, r), x.cols);
    });
  });
}

void Program::linear(Rows rows, Matrix x, const Weight& weight, Matrix out) {
  require_size("the width of x", x.cols, weight.panels().inputs);
  require_size("the width of out", out.cols, weight.panels().outputs);
  const Panels panels = own(weight);
  const auto lock = add(*rows.step, [=, this, next = products_.size() + 1](Device& device) {
    forecast(next);
    const Part whole = {&panels, rows.count({x, out})};
    run_linear(device, x, {&whole, 1}, out);
  });
  products_.emplace_back(rows, panels);
}

void Program::attend(const Step& step, Matrix qkv, const AttentionArgs& args, KVCache& cache,
                     Matrix out) {
  require(&cache.isa() == &device_->isa, "this cache was laid out for ", cache.isa().name);
  require_size("the cache's page size", cache.pages().page_size, step.limits.page_size);
  require_within("table", args.table, 0, step.limits.page_tables - 1);
  const Split split = args.split;
  const Matrix own_out = split.exchange ? own_columns(split, cache.pages().kv_heads, out) : out;
  Attention job = checked_attention(args, qkv, cache.pages(), own_out);
  if (!args.axes.empty()) job.axes = axes_.emplace_back(args.axes).data();
  require(!split.exchange || !job.sinks, "ranks cannot split attention that has sinks");
  add(step, [=, &step, table = args.table, scales = args.query_scales.cols](Device& device) {
    const Batch& batch = step.batch();
    Rows{&step, false}.count({job.qkv, job.out});
    require_within("a page", batch.pages_needed - 1, -1, job.cache.count - 1);
    if (job.cos.cols > 0) {
      require_within("a sequence's length", batch.positions_needed, 0, job.cos.rows);
    }
    if (scales > 0) require_within("a sequence's length", batch.positions_needed, 0, scales);
    const Tokens tokens = batch.tables[table].tokens;
    store_tokens(device, job, tokens);
    if (split.exchange) return attend_split(device, job, tokens, split, out);
    attend_heads(device, job, tokens, 0, job.cache.kv_heads);
  });
}

void Program::attend_spans(const Step& step, Matrix qkv, const AttentionArgs& args,
                           bool rotates_by_row, Matrix bias, Matrix out) {
  require_within("kv_heads", args.kv_heads, 1, 1 << 12);
  require_within("head_dim", args.head_dim, 1, kMostHeadDim);
  Pages shape = {};
  shape.page_size = shape.key_tile = 1;
  shape.kv_heads = args.kv_heads, shape.head_dim = shape.value_dim = args.head_dim;
  Attention job = checked_attention(args, qkv, shape, out);
  job.queries_only = true;  // no key or value goes to a page
  require(bias.cols == 0 || (bias.rows == args.heads && bias.cols % 2 == 1),
          "bias must have a row for each head, and an odd number of columns");
  add(step, [=, &step](Device& device) {
    const Index rows = Rows{&step, false}.count({job.qkv, job.out});
    if (job.cos.cols > 0) {
      const Index turned = rotates_by_row ? rows : step.batch().positions_needed;
      require_within("the rows to rotate", turned, 0, job.cos.rows);
    }
    lockstep::attend_spans(device, job, step.batch(), rotates_by_row, bias);
  });
}

void Program::add_token_types(const Step& step, const Weight& table, Matrix out) {
  require(table.panels().outputs > 0, "a table of token types needs a row");
  add(step, [=, &step, panels = own_table(table, out)](Device& device) {
    const std::vector<std::int32_t>& types = step.batch().token_types;
    for (const Index type : types) require_within("a token type", type, 0, panels.outputs - 1);
    for_each_row(device, Rows{&step, false}.count({out}), 4 * out.cols, [&](Index r) {
      device.isa.add_weight_row(panels, types.empty() ? 0 : types[r], 1, row_of(out, r));
    });
  });
}

void Program::pool_rows(const Step& step, Matrix x, PoolMode mode, Matrix out) {
  require_size("the width of out", out.cols, x.cols);
  add(step, [=, &step](Device& device) {
    Rows{&step, false}.count({x});
    Rows{&step, true}.count({out});
    lockstep::pool_rows(device, step.batch(), x, mode, out);
  });
}

void Program::recur(const Step& step, Matrix x, const RecurrenceArgs& args, const NormArgs& norm,
                    const States& states, Matrix out) {
  require(&states.isa == &device_->isa, "these states were laid out for ", states.isa.name);
  require(norm.weight && !norm.bias && !norm.centered, "the norm must be RMS, with no bias");
  const Recurrence job = checked_recurrence(args, states, x, out);
  add(step, [&step, &states, job, gated = checked_norm(norm, out.cols)](Device& device) {
    Rows{&step, false}.count({job.x, job.out});
    require_within("a state slot", step.batch().states_needed - 1, -1, states.slots - 1);
    run_recurrence(device, job, gated, states, step.batch());
  });
}

void Program::select_logit_rows(const Step& step, Matrix x, Matrix out) {
  require_size("the width of out", out.cols, x.cols);
  add(step, [=, &step](Device& device) {
    Rows{&step, false}.count({x});
    for_each_row(device, Rows{&step, true}.count({out}), x.cols / 4, [&](Index r) {
      std::memmove(row_of(out, r), row_of(x, step.batch().logit_rows[r]), x.cols * sizeof(float));
    });
  });
}

void Program::place_pictures(const Step& step, Matrix encoded, Matrix out, bool adding) {
  require_size("the width of out", out.cols, encoded.cols);
  add(step, [=, &step](Device& device) {
    const Batch& batch = step.batch();
    if (batch.picture_slots_needed == 0) return;
    require_within("a picture's slot", batch.picture_slots_needed - 1, 0, encoded.rows - 1);
    for_each_row(device, Rows{&step, false}.count({out}), out.cols / 4, [&](Index r) {
      if (batch.pictures[r].slot < 0) return;
      const float* from = row_of(encoded, batch.pictures[r].slot);
      float* to = row_of(out, r);
      for (Index i = 0; i < out.cols; ++i) to[i] = adding ? to[i] + from[i] : from[i];
    });
  });
}

void Program::clamp(Rows rows, Matrix x, float low, float high, Matrix out) {
  require_size("the width of out", out.cols, x.cols);
  require(low <= high, "a clamp cannot be from ", low, " to ", high);
  add(*rows.step, [=](Device& device) {
    for_each_row(device, rows.count({x, out}), x.cols / 4, [&](Index r) {
      const float* from = row_of(x, r);
      float* to = row_of(out, r);
      for (Index i = 0; i < x.cols; ++i) to[i] = std::min(std::max(from[i], low), high);
    });
  });
}

void Program::softcap(Rows rows, Matrix x, float cap) {
  require(cap > 0 && std::isfinite(cap), "a softcap must be positive and finite, not ", cap);
  add(*rows.step, [=](Device& device) {
    for_each_row(device, rows.count({x}), x.cols,
                 [&](Index r) { device.isa.softcap(row_of(x, r), x.cols, cap); });
  });
}

void Program::scale(Rows rows, Matrix x, float factor) {
  require(std::isfinite(factor), "a factor must be finite, not ", factor);
  add(*rows.step, [=](Device& device) {
    for_each_row(device, rows.count({x}), x.cols / 4, [&](Index r) {
      for (float& value : std::span(row_of(x, r), x.cols)) value *= factor;
    });
  });
}

void Program::activate(Rows rows, Matrix x, Activation activation, Matrix out,
                       std::optional<Matrix> gate) {
  require_size("the width of out", out.cols, x.cols);
  if (gate) require_size("the width of gate", gate->cols, x.cols);
  add(*rows.step, [=](Device& device) {
    for_each_row(device, rows.count({x, out, gate.value_or(x)}), x.cols, [&](Index r) {
      const float* gating = gate ? row_of(*gate, r) : nullptr;
      device.isa.activate_row(activation, row_of(x, r), gating, row_of(out, r), x.cols);
    });
  });
}

void Program::adapt(Rows rows, Matrix x, const Adapters& adapters, Matrix out) {
  require(adapters.device == device_, "these adapters belong to another CpuKernels");
  require_size("the width of x", x.cols, adapters.inputs);
  require_size("the width of out", out.cols, adapters.outputs);
  add(*rows.step, [=, &adapters](Device&) {
    const Batch& batch = rows.step->batch();
    adapters.apply(rows.logits ? batch.logit_slots : batch.token_slots, rows.count({x, out}), x,
                   out);
  });
}

void Program::route(Rows rows, Matrix scores, Routes& routes, const Routing& routing) {
  require(routes.device == device_, "these routes belong to another CpuKernels");
  require_size("the width of scores", scores.cols, routes.experts);
  routes.check(routing);
  add(*rows.step, [=, &routes](Device&) { routes.pick(scores, rows.count({scores}), routing); });
}

void Program::check_experts(Matrix x, const Routes& routes, const Experts& experts,
                            Matrix out) const {
  require(routes.device == device_, "these routes belong to another CpuKernels");
  require_size("the number of experts", experts.weights.size(), routes.experts);
  const Panels first = own(*experts.weights.front());
  require_size("the width of x", x.cols, first.inputs);
  require_size("the width of out", out.cols, first.outputs);
}

void Program::expand(Rows rows, Matrix x, const Routes& routes, const Experts& experts,
                     Matrix out) {
  check_experts(x, routes, experts, out);
  add(*rows.step, [=, &routes, &experts](Device&) {
    Rows{rows.step, rows.logits, routes.picks}.count({out});
    routes.expand(x, rows.count({x}), experts, out);
  });
}

void Program::combine(Rows rows, Matrix x, const Routes& routes, const Experts& experts,
                      Matrix out, SharedOutput shared) {
  check_experts(x, routes, experts, out);
  const Matrix values = shared.values.value_or(out), gate = shared.gate.value_or(out);
  require_size("the width of the shared output", values.cols, out.cols);
  if (shared.gate) require_size("the width of the shared gate", gate.cols, 1);
  add(*rows.step, [=, &routes, &experts](Device&) {
    Rows{rows.step, rows.logits, routes.picks}.count({x});
    routes.combine(x, rows.count({out, values, gate}), experts, out, shared);
  });
}

void Program::linear_by_head(Rows rows, Matrix x, const Experts& heads, Matrix out, Index kept) {
  const Panels first = own(*heads.weights.front());
  const Index count = std::ssize(heads.panels);
  require(first.format <= Format::kF16, "a head's matrix must be f32, bf16 or f16");
  require_within("kept", kept, 0, x.cols);
  require_size("the width of x", x.cols, count * (first.inputs + kept));
  require_size("the width of out", out.cols, count * (kept + first.outputs));
  add(*rows.step, [=, &heads](Device& device) {
    run_by_head(device, x, rows.count({x, out}), heads, out, kept);
  });
}

void Program::all_gather(Rows rows, Exchange& exchange, Matrix buffer, std::vector<Index> bounds) {
  exchange.check_bounds(buffer, bounds);
  require_within("repeat", rows.repeat, 1, INT32_MAX);
  add(*rows.step, [=, &exchange](Device& device) {
    Fetcher fetcher(device.pool.forecast, 0, device.pool.size());
    const Matrix used = {buffer.data, rows.count({buffer}), buffer.cols, buffer.stride};
    exchange.all_gather(used, bounds, &fetcher);
  });
}

void Program::all_reduce(Rows rows, Exchange& exchange, Matrix buffer) {
  add(*rows.step, [=, &exchange](Device&) {
    exchange.all_reduce({buffer.data, rows.count({buffer}), buffer.cols, buffer.stride});
  });
}

}  // namespace lockstep
