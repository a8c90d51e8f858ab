// The kernels as a program, for an emulated machine that has no Python. It answers the calls of
// tests/support/cpu/remote.py, which describes the messages, on its standard input and output.
#include <any>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>

#include "runtime/program.h"
#include "runtime/sampling.h"

using namespace lockstep;

namespace {

std::map<Index, std::string> blocks;  // copies of the caller's memory
std::map<Index, std::any> objects;    // each a shared_ptr

// One call's arguments, to be taken in order. Braces evaluate in order, and parentheses do not.
class Arguments {
 public:
  explicit Arguments(const std::string& bytes) : numbers_(bytes.size() / sizeof(double)) {
    std::memcpy(numbers_.data(), bytes.data(), bytes.size());
  }

  template <class T = Index>
  T next() {
    return T(std::conditional_t<std::is_enum_v<T>, int, T>(numbers_.at(at_++)));
  }

  bool skip_none() { return std::isnan(numbers_.at(at_)) && ++at_; }

  template <class T>
  std::shared_ptr<T> object() {
    return std::any_cast<std::shared_ptr<T>>(objects.at(next()));
  }

  Source source() {
    char* block = blocks.at(next()).data();
    return {block + next(), Format::kF32, next(), next(), next(), next()};
  }

  Matrix matrix() {
    const Source s = source();
    return {(float*)s.data, s.rows, s.cols, s.row_stride};
  }

  template <class T>
  std::span<const T> dense(Index* width = nullptr) {
    const Source s = source();
    if (width) *width = s.cols;
    return {(const T*)s.data, std::size_t(s.rows * s.cols)};
  }

  Floats floats() { return skip_none() ? Floats() : dense<float>(); }
  Int32s ints(Index* width = nullptr) { return skip_none() ? Int32s() : dense<int>(width); }
  Rows rows() { return {object<Step>().get(), next<bool>()}; }
  NormArgs norm() { return skip_none() ? NormArgs{} : *object<NormArgs>(); }
  std::optional<Format> format() { return unless_none(&Arguments::next<Format>); }

  Levels levels() {
    const Source s = source();
    Index groups;
    const float *scales = dense<float>(&groups).data(), *zeros = floats().data();
    return {(const std::uint8_t*)s.data, scales, zeros, s.rows, s.cols, groups, 0};
  }

  Codes codes() {
    const Source codes = source(), scales = source();
    return {(const std::uint8_t*)codes.data, scales.data, floats().data(), codes.rows, codes.cols,
            scales.cols};
  }

  template <class T>
  std::optional<T> unless_none(T (Arguments::*take)()) {
    return skip_none() ? std::nullopt : std::optional((this->*take)());
  }

 private:
  std::vector<double> numbers_;
  std::size_t at_ = 0;
};

template <class T>
std::shared_ptr<T> own(T* object) {
  return std::shared_ptr<T>(object);
}

std::any make_weight(const std::string& kind, Arguments& a) {
  Device& device = *a.object<Device>();
  if (kind == "empty") {
    return own(new Weight{device, a.next(), a.next(), a.next<Format>(), a.format()});
  }
  if (kind == "integers") {
    Levels weight = a.levels();
    std::optional<Levels> gate = a.unless_none(&Arguments::levels);
    const auto [bias, activation, bits] = std::tuple{a.floats(), a.next<Activation>(), a.next()};
    weight.group_size = a.next();
    if (gate) gate->group_size = weight.group_size;
    return own(new Weight(device, weight, gate, bias, activation, bits, a.ints()));
  }
  if (kind == "minifloats") {
    return own(new Weight{device, a.codes(), a.unless_none(&Arguments::codes), a.floats(),
                          a.next<Activation>(), a.next(), a.next()});
  }
  Source weight = a.source();
  std::optional<Source> gate = a.unless_none(&Arguments::source);
  const Floats bias = a.floats();
  weight.format = a.next<Format>();
  if (gate) gate->format = weight.format;
  return own(new Weight{device, weight, gate, bias, a.next<Activation>(), a.format()});
}

std::any make(const std::string& kind, Arguments& a) {
  if (kind == "Device") {
    return own(new Device{a.next(), *supported_isas().at(a.next()), a.next<bool>()});
  }
  if (kind == "Program") return own(new Program(a.object<Device>()));
  if (kind == "Routes") return own(new Routes{a.object<Device>(), a.next(), a.next(), a.next()});
  if (kind == "Step") {
    return own(new Step{a.object<Device>(), {a.next(), a.next(), a.next(), a.next(), a.next()}});
  }
  if (kind == "Adapters") {
    return own(new Adapters{a.object<Device>(), a.next(), a.next(), a.next(), a.next()});
  }
  if (kind == "KVCache") {
    Device& device = *a.object<Device>();
    return own(new KVCache{device, a.next(), a.next(), a.next(), a.next(), a.next<Format>(),
                           a.next()});
  }
  if (kind == "narrowed") return own(new KVCache{*a.object<KVCache>(), a.next(), a.next()});
  if (kind == "States") {
    Device& device = *a.object<Device>();
    return own(new States{device, a.next(), {a.next(), a.next(), a.next(), a.next(), a.next()}});
  }
  if (kind == "Norm") {
    return own(new NormArgs{a.floats(), a.unless_none(&Arguments::floats), a.next<float>(),
                            a.next<bool>()});
  }
  if (kind == "Experts") {
    std::vector<std::shared_ptr<const Weight>> weights(a.next());
    for (auto& weight : weights) weight = a.object<Weight>();
    return own(new Experts{weights, {a.next<float>(), a.next<float>()}});
  }
  return make_weight(kind, a);
}

// A braced list of arguments, so that they are taken in order.
struct Call {
  template <class Method, class... Values>
  Call(Program& program, Method method, Values&&... values) {
    (program.*method)(values...);
  }
};

// In the order of `_head_options` in kernels/cpu/backend.py.
AttentionArgs head_options(Arguments& a) {
  return {a.next(),   a.next(),   a.next(),       a.next(), a.next<float>(), a.next<float>(),
          a.matrix(), a.matrix(), a.next<bool>(), a.norm(), a.norm(),        0,
          a.norm(),   a.next(),   a.next<float>()};
}

void record(const std::string& name, Program& p, Arguments& a) {
  const auto step = [&]() -> Step& { return *a.object<Step>(); };
  const auto weight = [&]() -> Weight& { return *a.object<Weight>(); };
  const auto routes = [&]() -> Routes& { return *a.object<Routes>(); };
  const auto any_matrix = [&] { return a.unless_none(&Arguments::matrix); };
  if (name == "embed_tokens") {
    Call{p, &Program::embed_tokens, step(), weight(), a.matrix(), a.next(), a.next<float>()};
  } else if (name == "add_positions") {
    Call{p, &Program::add_positions, step(), weight(), a.matrix()};
  } else if (name == "norm") {
    Call{p, &Program::norm, a.rows(), a.matrix(), a.norm(), a.matrix(), any_matrix()};
  } else if (name == "linear") {
    Call{p, &Program::linear, a.rows(), a.matrix(), weight(), a.matrix()};
  } else if (name == "select_logit_rows") {
    Call{p, &Program::select_logit_rows, step(), a.matrix(), a.matrix()};
  } else if (name == "softcap" || name == "scale") {
    const auto kernel = name == "softcap" ? &Program::softcap : &Program::scale;
    Call{p, kernel, a.rows(), a.matrix(), a.next<float>()};
  } else if (name == "activate") {
    Call{p, &Program::activate, a.rows(), a.matrix(), a.next<Activation>(), a.matrix(), any_matrix()};
  } else if (name == "adapt") {
    Call{p, &Program::adapt, a.rows(), a.matrix(), *a.object<Adapters>(), a.matrix()};
  } else if (name == "route") {
    Call{p, &Program::route, a.rows(), a.matrix(), routes(),
         Routing{a.next<bool>(), a.floats(), a.next(), a.next(), a.floats()}};
  } else if (name == "linear_by_head") {
    Call{p, &Program::linear_by_head, a.rows(), a.matrix(), *a.object<Experts>(), a.matrix(),
         a.next()};
  } else if (name == "expand") {
    Call{p, &Program::expand, a.rows(), a.matrix(), routes(), *a.object<Experts>(), a.matrix()};
  } else if (name == "combine") {
    Call{p, &Program::combine, a.rows(), a.matrix(), routes(), *a.object<Experts>(), a.matrix(),
         SharedOutput{any_matrix(), any_matrix()}};
  } else if (name == "recur") {
    Step& own_step = step();
    const Matrix x = a.matrix();
    const RecurrenceArgs args = {a.next<bool>(), a.matrix(), a.matrix(),      a.matrix(),
                                 a.matrix(),     a.matrix(), a.next<float>(), a.next<float>()};
    Call{p, &Program::recur, own_step, x, args, a.norm(), *a.object<States>(), a.matrix()};
  } else if (name == "attend") {
    Step& own_step = step();
    const auto [qkv, cache, out] = std::tuple{a.matrix(), a.object<KVCache>(), a.matrix()};
    AttentionArgs args = head_options(a);
    args.table = a.next(), args.query_scales = a.matrix(), args.sinks = a.matrix();
    args.queries_only = a.next<bool>();
    p.attend(own_step, qkv, args, *cache, out);
  } else if (name == "attend_spans") {
    Step& own_step = step();
    const auto [qkv, out, bias, by_row] =
        std::tuple{a.matrix(), a.matrix(), a.matrix(), a.next<bool>()};
    p.attend_spans(own_step, qkv, head_options(a), by_row, bias, out);
  } else if (name == "add_token_types") {
    Call{p, &Program::add_token_types, step(), weight(), a.matrix()};
  } else if (name == "pool_rows") {
    Call{p, &Program::pool_rows, step(), a.matrix(), a.next<PoolMode>(), a.matrix()};
  } else {
    refuse("the kernel server has no call ", name);
  }
}

std::string sampled(Device& device, Arguments& a) {
  const Matrix logits = a.matrix();
  SamplingInputs in = {};
  in.temperature = a.floats(), in.top_k = a.ints(), in.top_p = a.floats(), in.min_p = a.floats();
  in.uniform = a.dense<double>(), in.forced_ids = a.ints(), in.num_logprobs = a.ints();
  if (!a.skip_none()) in.edits = {a.ints(), a.ints(), a.floats(), a.floats(), a.floats()};
  if (!a.skip_none()) in.masks.index = a.ints(), in.masks.bits = a.ints(&in.masks.words);
  in.modes = a.ints();
  const Samples out = sample(device, logits, in);
  std::string reply;
  const auto add = [&](const auto&... all) {
    (reply.append((const char*)all.data(), 4 * all.size()), ...);
  };
  add(out.token_ids, out.status, out.logprobs, out.ranks, out.top_ids, out.top_logprobs);
  return reply;
}

std::string answer(const std::string& name, Arguments a, const std::string& payload) {
  std::string reply;
  if (name == "supported_isas") {
    for (const Isa* isa : supported_isas()) reply += isa->name + std::string(" ");
  } else if (name == "write") {
    std::string& block = blocks[a.next()];
    block.resize(payload.size());  // Programs point into a block, whose size never changes.
    std::ranges::copy(payload, block.begin());
  } else if (name == "read") {
    reply = blocks.at(a.next());
  } else if (name == "new") {
    const Index id = a.next();
    objects[id] = make(payload, a);
  } else if (name == "Weight.nbytes") {
    reply = std::to_string(a.object<Weight>()->nbytes());
  } else if (name == "Weight.fill") {
    auto [weight, device, first, block] =
        std::tuple{a.object<Weight>(), a.object<Device>(), a.next(), a.source()};
    block.format = a.next<Format>();
    weight->fill(*device, first, block);
  } else if (name == "Step.load") {
    Step& step = *a.object<Step>();
    Index width = 0;
    step.load({a.ints(), a.ints(), a.ints(), a.ints(&width), a.ints(), width, a.ints(), a.ints(),
               a.ints(), a.ints(), a.ints()});
  } else if (name == "Adapters.load") {
    const auto [adapters, slot, down] = std::tuple{a.object<Adapters>(), a.next(), a.source()};
    adapters->load(slot, down, a.source());
  } else if (name == "Adapters.clear") {
    a.object<Adapters>()->clear(a.next());
  } else if (name == "Device.sample") {
    reply = sampled(*a.object<Device>(), a);
  } else if (name == "Program.run") {
    a.object<Program>()->run();
  } else {
    record(name.substr(name.find('.') + 1), *a.object<Program>(), a);
  }
  return reply;
}

bool receive(std::string& text) {
  std::uint64_t size;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) return false;
  text.resize(size);
  return std::fread(text.data(), 1, size, stdin) == size;
}

void send(const std::string& text) {
  const std::uint64_t size = text.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(text.data(), 1, size, stdout);
}

}  // namespace

int main() {
  for (std::string name, numbers, payload; receive(name) && receive(numbers) && receive(payload);) {
    std::string reply, refusal;
    try {
      reply = answer(name, Arguments(numbers), payload);
    } catch (const std::invalid_argument& error) {
      refusal = error.what();
    }
    send(refusal), send(reply);
    std::fflush(stdout);
  }
}
