// The bindings for ready-made quantized weights, tables in blocks, experts and adapters.
#include "bindings/arguments.h"

namespace lockstep {
namespace {

// Levels, scales and zeros.
using LevelArrays = std::tuple<Dense<std::uint8_t, 2>, Dense<float, 2>, Dense<float, 2>>;

Levels levels_of(const LevelArrays& arrays, Index group_size) {
  const auto& [levels, scales, zeros] = arrays;
  const std::uint8_t* level_data = data_of(levels, "levels");
  const float *scale_data = data_of(scales, "scales"), *zero_data = data_of(zeros, "zeros");
  require_size("the height of scales", scales.shape(0), levels.shape(0));
  require(zeros.shape(0) == scales.shape(0) && zeros.shape(1) == scales.shape(1),
          "zeros must have the shape of scales");
  const Index rows = levels.shape(0), cols = levels.shape(1), groups = scales.shape(1);
  return {level_data, scale_data, zero_data, rows, cols, groups, group_size};
}

Weight* pack_integers(Device& device, const LevelArrays& weight,
                      const std::optional<LevelArrays>& gate, std::optional<Dense<float>> bias,
                      Activation activation, Index bits, Index group_size,
                      std::optional<Dense<std::int32_t>> order) {
  const Unlocked unlocked;
  return new Weight(device, levels_of(weight, group_size),
                    gate ? std::optional(levels_of(*gate, group_size)) : std::nullopt,
                    bias ? span_of(*bias) : Floats(), activation, bits,
                    order ? span_of(*order) : Int32s());
}

// Codes, scales and factors. The bits decide the type of the scales.
using AnyDense = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using CodeArrays = std::tuple<Dense<std::uint8_t, 2>, AnyDense, Dense<float>>;

Codes codes_of(const CodeArrays& arrays, Index bits) {
  const auto& [codes, scales, factors] = arrays;
  const std::uint8_t* code_data = data_of(codes, "codes");
  const float* factor_data = data_of(factors, "factors");
  require(scales.is_valid() &&
              scales.dtype() == (bits == 4 ? nb::dtype<std::uint8_t>() : nb::dtype<float>()) &&
              std::uintptr_t(scales.data()) % scales.itemsize() == 0,
          "scales must be aligned f32 for FP8, and bytes for FP4");
  require_size("the height of scales", scales.shape(0), codes.shape(0));
  require_size("the length of factors", factors.size(), codes.shape(0));
  const Index rows = codes.shape(0), row_bytes = codes.shape(1), groups = scales.shape(1);
  return {code_data, scales.data(), factor_data, rows, row_bytes, groups};
}

Weight* pack_minifloats(Device& device, const CodeArrays& weight,
                        const std::optional<CodeArrays>& gate, std::optional<Dense<float>> bias,
                        Activation activation, Index bits, Index group_size) {
  const Unlocked unlocked;
  return new Weight(device, codes_of(weight, bits),
                    gate ? std::optional(codes_of(*gate, bits)) : std::nullopt,
                    bias ? span_of(*bias) : Floats(), activation, bits, group_size);
}

Weight* pack_blocks(Device& device, nb::iterable blocks, Index outputs, Index inputs, Format format,
                    std::optional<Format> quantization) {
  std::unique_ptr<Weight> weight;
  {
    const Unlocked unlocked;
    weight = std::make_unique<Weight>(device, outputs, inputs, format, quantization);
  }
  Index rows = 0;
  for (nb::handle item : blocks) {
    Strided array;
    require(nb::try_cast(item, array, false) && array.is_valid(), "a block must be a matrix");
    const Source block = source_of(array, format);
    const Unlocked unlocked;
    weight->fill(device, rows, block);
    rows += block.rows;
  }
  require_size("the height of the blocks", rows, outputs);
  return weight.release();
}

// The recording reads the caller's own vector, which is the one that checks of the weights see.
Floats held(Recording& r, const std::optional<Dense<float>>& vector) {
  return vector ? span_of(r.vectors.emplace_back(*vector)) : Floats();
}

void bind_experts(nb::module_& m, nb::class_<Recording>& program) {
  nb::class_<Experts>(m, "Experts")
      .def("__init__", [](Experts* self, std::vector<std::shared_ptr<const Weight>> weights,
                          float alpha, float limit) {
        new (self) Experts(std::move(weights), {alpha, limit});
      });
  nb::class_<Routes>(m, "Routes").def(nb::init<std::shared_ptr<Device>, Index, Index, Index>());
  program
      .def(
          "route",
          [](Recording& r, Step& step, bool logits, Array scores, Routes& routes, bool renormalize,
             std::optional<Dense<float>> bias, Index groups, Index kept_groups,
             std::optional<Dense<float>> scales) {
            const Routing routing = {renormalize, held(r, bias), groups, kept_groups,
                                     held(r, scales)};
            r.program.route(r.rows(step, logits), r.matrix(scores, "scores"), r.keep(routes),
                            routing);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
          nb::arg(), nb::arg().none())
      .def("linear_by_head",
           [](Recording& r, Step& step, bool logits, Array x, Experts& heads, Array out,
              Index kept) {
             r.program.linear_by_head(r.rows(step, logits), r.matrix(x, "x"), r.keep(heads),
                                      r.matrix(out, "out"), kept);
           })
      .def("expand",
           [](Recording& r, Step& step, bool logits, Array x, Routes& routes, Experts& experts,
              Array out) {
             r.program.expand(r.rows(step, logits), r.matrix(x, "x"), r.keep(routes),
                              r.keep(experts), r.matrix(out, "out"));
           })
      .def(
          "combine",
          [](Recording& r, Step& step, bool logits, Array x, Routes& routes, Experts& experts,
             Array out, Array shared, Array gate) {
            r.program.combine(r.rows(step, logits), r.matrix(x, "x"), r.keep(routes),
                              r.keep(experts), r.matrix(out, "out"),
                              {r.matrix_if_any(shared, "shared"), r.matrix_if_any(gate, "gate")});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
          nb::arg().none());
}

void bind_adapters(nb::module_& m, nb::class_<Recording>& program) {
  nb::class_<Adapters>(m, "Adapters")
      .def(nb::init<std::shared_ptr<Device>, Index, Index, Index, Index>())
      .def("clear", &Adapters::clear, WithoutGil())
      .def("load", [](Adapters& self, Index slot, Dense<float, 2> down, Dense<float, 2> up) {
        const Source narrowing = source_of(Strided(down), Format::kF32);
        const Source widening = source_of(Strided(up), Format::kF32);
        const Unlocked unlocked;
        self.load(slot, narrowing, widening);
      });
  program
      .def("adapt",
           [](Recording& r, Step& step, bool logits, Array x, Adapters& adapters, Array out) {
             r.program.adapt(r.rows(step, logits), r.matrix(x, "x"), r.keep(adapters),
                             r.matrix(out, "out"));
           })
      .def(
          "activate",
          [](Recording& r, Step& step, bool logits, Array x, Activation activation, Array out,
             Array gate) {
            r.program.activate(r.rows(step, logits), r.matrix(x, "x"), activation,
                               r.matrix(out, "out"), r.matrix_if_any(gate, "gate"));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

void bind_recurrence(nb::module_& m, nb::class_<Recording>& program) {
  nb::class_<States>(m, "States")
      .def("__init__", [](States* self, const Device& device, Index slots, Index groups,
                          Index heads, Index key_dim, Index value_dim, Index taps) {
        new (self) States(device, slots, {groups, heads, key_dim, value_dim, taps});
      })
      .def("memory", bytes_of<States>)
      .def("layout", [](const States& self) {
        return std::tuple(self.slots, self.slot_floats, self.isa.state_columns);
      });
  program.def("recur", [](Recording& r, Step& step, Array x, bool delta, Array filters,
                          Array filter_bias, Array log_rate, Array step_bias, Array skip,
                          float min_step, float max_step, OwnedNorm& norm, States& states,
                          Array out) {
    const RecurrenceArgs args = {delta,
                                 r.matrix(filters, "filters"),
                                 r.matrix(filter_bias, "filter_bias"),
                                 r.matrix(log_rate, "log_rate"),
                                 r.matrix(step_bias, "step_bias"),
                                 r.matrix(skip, "skip"),
                                 min_step,
                                 max_step};
    r.program.recur(r.keep(step), r.matrix(x, "x"), args, r.norm(&norm), r.keep(states),
                    r.matrix(out, "out"));
  });
}

}  // namespace

void bind_extensions(nb::module_& m, nb::class_<Recording>& program) {
  m.def("pack_integers", pack_integers, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
        nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  m.def("pack_minifloats", pack_minifloats, nb::arg(), nb::arg(), nb::arg().none(),
        nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  m.def("pack_blocks", pack_blocks, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
        nb::arg().none());
  bind_experts(m, program);
  bind_adapters(m, program);
  bind_recurrence(m, program);
}

}  // namespace lockstep
