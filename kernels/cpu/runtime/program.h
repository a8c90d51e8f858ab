// A recorded list of kernel calls. kernels/interface.py and extensions.py say what each computes.
#pragma once

#include <functional>

#include "runtime/exchange.h"
#include "runtime/mixers/attention.h"
#include "runtime/mixers/recurrence.h"
#include "runtime/mixers/spans.h"
#include "runtime/mixers/split_attention.h"
#include "runtime/products/adapters.h"
#include "runtime/products/experts.h"
#include "runtime/products/linear.h"

namespace lockstep {

struct Rows {
  const Step* step;
  bool logits;
  Index repeat = 1;

  // The row count of the step's batch, which every one of `buffers` must have room for.
  Index count(std::initializer_list<Matrix> buffers) const;
};

struct NormArgs {
  std::optional<std::span<const float>> weight, bias;  // no weight: the identity
  float eps;
  bool centered;
};

struct AttentionArgs {
  Index heads, kv_heads, head_dim, window;
  float scale, softcap;
  Matrix cos, sin;
  bool interleaved;
  NormArgs q_norm, k_norm;
  Index table = 0;
  NormArgs v_norm;
  Index rotary_gap = 0;
  float clip = 0;
  Matrix query_scales = {}, sinks = {};  // one row each, or no columns
  bool queries_only = false;
  Split split = {};
  bool sees_ahead = false;
  std::vector<std::int32_t> axes = {};  // empty, or one for each rotary pair
};

// Shapes are checked when a call is added, and what depends on the batch each time that it runs.
// All arguments must outlive the program.
class Program {
 public:
  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}
  Program(const Program&) = delete;  // its calls point back at it

  void embed_tokens(const Step& step, const Weight& table, Matrix out, Index first_id, float scale);
  void add_positions(const Step& step, const Weight& table, Matrix out);
  void norm(Rows rows, Matrix x, const NormArgs& norm, Matrix out, std::optional<Matrix> residual);
  void linear(Rows rows, Matrix x, const Weight& weight, Matrix out);
  void attend(const Step& step, Matrix qkv, const AttentionArgs& args, KVCache& cache, Matrix out);
  void attend_spans(const Step& step, Matrix qkv, const AttentionArgs& args, bool rotates_by_row,
                    Matrix bias, Matrix out);
  void add_token_types(const Step& step, const Weight& table, Matrix out);
  void pool_rows(const Step& step, Matrix x, PoolMode mode, Matrix out);
  void recur(const Step& step, Matrix x, const RecurrenceArgs& args, const NormArgs& norm,
             const States& states, Matrix out);
  void select_logit_rows(const Step& step, Matrix x, Matrix out);
  void place_pictures(const Step& step, Matrix encoded, Matrix out, bool adding);
  void clamp(Rows rows, Matrix x, float low, float high, Matrix out);
  void softcap(Rows rows, Matrix x, float cap);
  void scale(Rows rows, Matrix x, float factor);
  void activate(Rows rows, Matrix x, Activation activation, Matrix out, std::optional<Matrix> gate);
  void adapt(Rows rows, Matrix x, const Adapters& adapters, Matrix out);
  void route(Rows rows, Matrix scores, Routes& routes, const Routing& routing);
  void expand(Rows rows, Matrix x, const Routes& routes, const Experts& experts, Matrix out);
  void combine(Rows rows, Matrix x, const Routes& routes, const Experts& experts, Matrix out,
               SharedOutput shared);
  void linear_by_head(Rows rows, Matrix x, const Experts& heads, Matrix out, Index kept);
  void all_gather(Rows rows, Exchange& exchange, Matrix buffer, std::vector<Index> bounds);
  void all_reduce(Rows rows, Exchange& exchange, Matrix buffer);

  void run();

 private:
  using Call = std::function<void(Device&)>;

  // Gives the lock on `in_use_`, for a caller that has more to change.
  std::unique_lock<std::mutex> add(const Step& step, Call call);
  void forecast(std::size_t product) const;
  void check_experts(Matrix x, const Routes& routes, const Experts& experts, Matrix out) const;
  Panels own(const Weight& weight) const;
  Panels own_table(const Weight& table, const Matrix& out) const;

  std::shared_ptr<Device> device_;
  std::mutex in_use_;  // held while it runs or grows
  std::vector<Call> calls_;
  std::vector<std::vector<std::int32_t>> axes_;    // which its attention calls point into
  std::vector<std::pair<Rows, Panels>> products_;  // of the linear calls, in order
};

}  // namespace lockstep
