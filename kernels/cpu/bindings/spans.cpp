// The bindings for encoders.
#include "bindings/arguments.h"

using namespace nb::literals;

namespace lockstep {

void bind_spans(nb::module_& m, nb::class_<Recording>& program) {
  nb::enum_<PoolMode>(m, "PoolMode")
      .value("first", PoolMode::kFirst)
      .value("last", PoolMode::kLast)
      .value("mean", PoolMode::kMean)
      .value("mean_sqrt", PoolMode::kMeanSqrt)
      .value("weighted_mean", PoolMode::kWeightedMean)
      .value("max", PoolMode::kMax);
  program
      .def(
          "attend_spans",
          [](Recording& r, Step& step, Array qkv, Array out, Array bias, bool rotates_by_row,
             Index heads, Index kv_heads, Index head_dim, Index window, float scale, float softcap,
             Array cos, Array sin, bool interleaved, OwnedNorm* q_norm, OwnedNorm* k_norm,
             OwnedNorm* v_norm, Index rotary_gap, float clip) {
            const AttentionArgs args = {.heads = heads,
                                        .kv_heads = kv_heads,
                                        .head_dim = head_dim,
                                        .window = window,
                                        .scale = scale,
                                        .softcap = softcap,
                                        .cos = r.matrix(cos, "cos"),
                                        .sin = r.matrix(sin, "sin"),
                                        .interleaved = interleaved,
                                        .q_norm = r.norm(q_norm),
                                        .k_norm = r.norm(k_norm),
                                        .v_norm = r.norm(v_norm),
                                        .rotary_gap = rotary_gap,
                                        .clip = clip};
            r.program.attend_spans(r.keep(step), r.matrix(qkv, "qkv"), args, rotates_by_row,
                                   r.matrix(bias, "bias"), r.matrix(out, "out"));
          },
          "step"_a, "qkv"_a, "out"_a, "bias"_a, "rotates_by_row"_a, "heads"_a, "kv_heads"_a,
          "head_dim"_a, "window"_a, "scale"_a, "softcap"_a, "cos"_a, "sin"_a, "interleaved"_a,
          "q_norm"_a.none(), "k_norm"_a.none(), "v_norm"_a.none(), "rotary_gap"_a, "clip"_a)
      .def("add_token_types",
           [](Recording& r, Step& step, Weight& table, Array out) {
             r.program.add_token_types(r.keep(step), r.keep(table), r.matrix(out, "out"));
           })
      .def("pool_rows", [](Recording& r, Step& step, Array x, PoolMode mode, Array out) {
        r.program.pool_rows(r.keep(step), r.matrix(x, "x"), mode, r.matrix(out, "out"));
      });
}

}  // namespace lockstep
