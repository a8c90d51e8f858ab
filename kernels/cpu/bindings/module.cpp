// The Python module `_native`. Whatever takes time runs with the GIL released.
#include "bindings/arguments.h"
#include "runtime/sampling.h"

using namespace nb::literals;

namespace lockstep {
namespace {

struct OwnedExchange {
  OwnedExchange(ByteArray bytes, Index rank, Index size)
      : memory(bytes), link({(char*)bytes.data(), bytes.size()}, rank, size) {}

  ByteArray memory;
  Exchange link;
};

template <class T>
nb::object to_numpy(std::vector<T>& values, std::initializer_list<std::size_t> shape) {
  values.reserve(1);  // an empty array still needs an address
  return nb::ndarray<nb::numpy, T>(values.data(), shape).cast();  // a copy, for want of an owner
}

// These are views, each of which keeps the weight alive.
nb::list regions_of(Weight& weight) {
  nb::list arrays;
  for (const std::span<std::byte> region : weight.regions()) {
    if (region.empty()) continue;
    arrays.append(
        nb::ndarray<nb::numpy, std::uint8_t>(region.data(), {region.size()}, nb::find(weight)));
  }
  return arrays;
}

using EditArrays =
    std::tuple<Dense<std::int32_t>, Dense<std::int32_t>, Dense<float>, Dense<float>, Dense<float>>;
using MaskArrays = std::tuple<Dense<std::int32_t>, Dense<std::int32_t, 2>>;

nb::tuple sample_arrays(Device& device, nb::handle logits, Dense<float> temperature,
                        Dense<std::int32_t> top_k, Dense<float> top_p, Dense<float> min_p,
                        Dense<double> uniform, Dense<std::int32_t> forced_ids,
                        Dense<std::int32_t> num_logprobs, std::optional<EditArrays> edits,
                        std::optional<MaskArrays> masks, std::optional<Dense<std::int32_t>> modes) {
  SamplingInputs inputs = {span_of(temperature),
                           span_of(top_p),
                           span_of(min_p),
                           span_of(uniform),
                           span_of(top_k),
                           span_of(forced_ids),
                           span_of(num_logprobs),
                           {},
                           {},
                           modes ? span_of(*modes) : Int32s()};
  if (edits) {
    inputs.edits = std::apply([](auto&... array) { return LogitEdits{span_of(array)...}; }, *edits);
  }
  if (masks) {
    const auto& [index, bits] = *masks;
    inputs.masks = {span_of(index), span_of(bits), Index(bits.shape(1))};
  }
  const OwnedMatrix matrix(logits, "logits");
  Samples out = (Unlocked(), sample(device, matrix, inputs));
  const std::size_t rows = temperature.size(), width = out.top_width;
  return nb::make_tuple(to_numpy(out.token_ids, {rows}), to_numpy(out.status, {rows}),
                        to_numpy(out.logprobs, {rows}), to_numpy(out.ranks, {rows}),
                        to_numpy(out.top_ids, {rows, width}),
                        to_numpy(out.top_logprobs, {rows, width}));
}

void bind_device(nb::module_& m) {
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : supported_isas()) names.push_back(isa->name);
    return names;
  });
  nb::class_<Device>(m, "Device")
      .def("__init__",
           [](Device* self, Index threads, const std::string& name, bool compacts) {
             for (const Isa* isa : supported_isas()) {
               if (name == isa->name) return void(new (self) Device(threads, *isa, compacts));
             }
             refuse("this CPU cannot run ", name);
           },
           nb::arg(), nb::arg(), nb::arg() = true)
      .def("sample", sample_arrays, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def("measure_read_bytes_per_s", measure_read_bytes_per_s, WithoutGil())
      .def("measure_fma_flops_per_s", measure_fma_flops_per_s, WithoutGil());
}

void bind_data(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kF32)
      .value("bfloat16", Format::kBF16)
      .value("float16", Format::kF16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("float8_e4m3fn", Format::kFp8)
      .value("float8_e5m2", Format::kE5M2);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<Step>(m, "Step")
      .def("__init__",
           [](Step* self, std::shared_ptr<Device> device, Index tokens, Index seqs,
              Index logit_rows, Index page_size, Index tables) {
             new (self) Step(std::move(device), {tokens, seqs, logit_rows, page_size, tables});
           })
      .def("load", [](Step& self, Dense<std::int32_t> token_ids, Dense<std::int32_t> seq_starts,
                      Dense<std::int32_t> seq_lens, Dense<std::int32_t, 2> table,
                      Dense<std::int32_t> logit_rows, Dense<std::int32_t> adapter_slots,
                      Dense<std::int32_t, 3> more_tables, Dense<std::int32_t> state_sources,
                      Dense<std::int32_t> state_targets, Dense<std::int32_t> token_types,
                      Dense<std::int32_t, 2> pictures) {
        const Unlocked unlocked;
        self.load({span_of(token_ids), span_of(seq_starts), span_of(seq_lens), span_of(table),
                   span_of(logit_rows), Index(table.shape(1)), span_of(adapter_slots),
                   span_of(more_tables), span_of(state_sources), span_of(state_targets),
                   span_of(token_types), span_of(pictures)});
      });
  nb::class_<Weight>(m, "Weight")
      .def(
          "__init__",
          [](Weight* self, Device& device, Strided weight, std::optional<Strided> gate,
             std::optional<Dense<float>> bias, Format format, Activation activation,
             std::optional<Format> quantization) {
            const Unlocked unlocked;
            new (self) Weight(device, source_of(weight, format),
                              gate ? std::optional(source_of(*gate, format)) : std::nullopt,
                              bias ? span_of(*bias) : Floats(), activation, quantization);
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
          nb::arg().none())
      .def("regions", regions_of)
      .def_prop_ro("nbytes", &Weight::nbytes);
  nb::class_<KVCache>(m, "KVCache")
      .def(nb::init<const Device&, Index, Index, Index, Index, Format, Index>())
      .def("memory", bytes_of<KVCache>)
      .def("layout", [](const KVCache& self) {
        const Pages& p = self.pages();
        return std::tuple(p.count, p.page_elements, p.kv_heads, p.head_dim, p.key_tile, p.latent);
      });
  m.def("narrow_cache", [](const KVCache& wider, Index kv_heads, Index head_dim) {
    return KVCache(wider, kv_heads, head_dim);
  });
  nb::class_<OwnedNorm>(m, "Norm").def(
      nb::init<Dense<float>, std::optional<Dense<float>>, float, bool>(), nb::arg(),
      nb::arg().none(), nb::arg(), nb::arg());
}

void bind_exchange(nb::module_& m) {
  nb::exception<ExchangeClosed>(m, "ExchangeClosedError", PyExc_ConnectionError);
  nb::class_<OwnedExchange>(m, "Exchange")
      .def(nb::init<ByteArray, Index, Index>(), nb::arg().noconvert(), nb::arg(), nb::arg())
      .def_static("bytes_for", Exchange::bytes_for)
      .def("all_gather",
           [](OwnedExchange& self, nb::handle buffer, const std::vector<Index>& bounds) {
             const OwnedMatrix matrix(buffer, "buffer");
             const Unlocked unlocked;
             self.link.all_gather(matrix, bounds);
           })
      .def("all_reduce",
           [](OwnedExchange& self, nb::handle buffer) {
             const OwnedMatrix matrix(buffer, "buffer");
             const Unlocked unlocked;
             self.link.all_reduce(matrix);
           })
      .def("broadcast",
           [](OwnedExchange& self, nb::bytes message, Index source) {
             std::string text(message.c_str(), message.size());
             text = (Unlocked(), self.link.broadcast(std::move(text), source));
             return nb::bytes(text.data(), text.size());
           })
      .def("close", [](OwnedExchange& self) { self.link.close(); });
}

void bind_program(nb::class_<Recording>& program) {
  program
      .def("__init__",
           [](Recording* self, std::shared_ptr<Device> device) {
             new (self) Recording{Program(std::move(device)), {}, {}};
           })
      .def(
          "run", [](Recording& r) { r.program.run(); }, WithoutGil())
      .def("embed_tokens",
           [](Recording& r, Step& step, Weight& table, Array out, Index first_id, float scale) {
             r.program.embed_tokens(r.keep(step), r.keep(table), r.matrix(out, "out"), first_id,
                                    scale);
           })
      .def("add_positions",
           [](Recording& r, Step& step, Weight& table, Array out) {
             r.program.add_positions(r.keep(step), r.keep(table), r.matrix(out, "out"));
           })
      .def(
          "norm",
          [](Recording& r, Step& step, bool logits, Array x, OwnedNorm* norm, Array out,
             Array residual) {
            r.program.norm(r.rows(step, logits), r.matrix(x, "x"), r.norm(norm),
                           r.matrix(out, "out"), r.matrix_if_any(residual, "residual"));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def("linear",
           [](Recording& r, Step& step, bool logits, Array x, Weight& weight, Array out) {
             r.program.linear(r.rows(step, logits), r.matrix(x, "x"), r.keep(weight),
                              r.matrix(out, "out"));
           })
      .def(
          "attend",
          [](Recording& r, Step& step, Array qkv, KVCache& cache, Array out, Index heads,
             Index kv_heads, Index head_dim, Index window, float scale, float softcap, Array cos,
             Array sin, bool interleaved, OwnedNorm* q_norm, OwnedNorm* k_norm, Index table,
             OwnedNorm* v_norm, Index rotary_gap, float clip, Array query_scales, Array sinks,
             bool queries_only, OwnedExchange* exchange, Index all_kv_heads, bool sees_ahead,
             std::vector<std::int32_t> axes) {
            const Split split = {exchange ? &r.keep(*exchange).link : nullptr, all_kv_heads};
            const AttentionArgs args = {heads,
                                        kv_heads,
                                        head_dim,
                                        window,
                                        scale,
                                        softcap,
                                        r.matrix(cos, "cos"),
                                        r.matrix(sin, "sin"),
                                        interleaved,
                                        r.norm(q_norm),
                                        r.norm(k_norm),
                                        table,
                                        r.norm(v_norm),
                                        rotary_gap,
                                        clip,
                                        r.matrix(query_scales, "query_scales"),
                                        r.matrix(sinks, "sinks"),
                                        queries_only,
                                        split,
                                        sees_ahead,
                                        std::move(axes)};
            r.program.attend(r.keep(step), r.matrix(qkv, "qkv"), args, r.keep(cache),
                             r.matrix(out, "out"));
          },
          "step"_a, "qkv"_a, "cache"_a, "out"_a, "heads"_a, "kv_heads"_a, "head_dim"_a, "window"_a,
          "scale"_a, "softcap"_a, "cos"_a, "sin"_a, "interleaved"_a, "q_norm"_a.none(),
          "k_norm"_a.none(), "table"_a, "v_norm"_a.none(), "rotary_gap"_a, "clip"_a,
          "query_scales"_a, "sinks"_a, "queries_only"_a,
          "exchange"_a.none() = nb::none(), "all_kv_heads"_a = 0, "sees_ahead"_a = false,
          "axes"_a = std::vector<std::int32_t>())
      .def("place_pictures",
           [](Recording& r, Step& step, Array encoded, Array out, bool adding) {
             r.program.place_pictures(r.keep(step), r.matrix(encoded, "encoded"),
                                      r.matrix(out, "out"), adding);
           })
      .def("clamp",
           [](Recording& r, Step& step, bool logits, Array x, float low, float high, Array out) {
             r.program.clamp(r.rows(step, logits), r.matrix(x, "x"), low, high,
                             r.matrix(out, "out"));
           })
      .def("select_logit_rows",
           [](Recording& r, Step& step, Array x, Array out) {
             r.program.select_logit_rows(r.keep(step), r.matrix(x, "x"), r.matrix(out, "out"));
           })
      .def("softcap",
           [](Recording& r, Step& step, bool logits, Array x, float cap) {
             r.program.softcap(r.rows(step, logits), r.matrix(x, "x"), cap);
           })
      .def("scale",
           [](Recording& r, Step& step, bool logits, Array x, float factor) {
             r.program.scale(r.rows(step, logits), r.matrix(x, "x"), factor);
           })
      .def("all_gather",
           [](Recording& r, Step& step, bool logits, Index repeat, OwnedExchange& exchange,
              Array buffer, std::vector<Index> bounds) {
             r.program.all_gather({&r.keep(step), logits, repeat}, r.keep(exchange).link,
                                  r.matrix(buffer, "buffer"), std::move(bounds));
           })
      .def("all_reduce",
           [](Recording& r, Step& step, bool logits, OwnedExchange& exchange, Array buffer) {
             r.program.all_reduce(r.rows(step, logits), r.keep(exchange).link,
                                  r.matrix(buffer, "buffer"));
           });
}

}  // namespace
}  // namespace lockstep

NB_MODULE(_native, m) {
  // A daemon thread may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);
  lockstep::bind_device(m);
  lockstep::bind_data(m);
  lockstep::bind_exchange(m);
  nb::class_<lockstep::Recording> program(m, "Program");
  lockstep::bind_program(program);
  lockstep::bind_extensions(m, program);
  lockstep::bind_spans(m, program);
}
