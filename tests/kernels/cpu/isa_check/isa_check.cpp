// Runs one decoder layer on every instruction set of a machine that has no Python, such as an
// emulated one. Each set must agree closely with the portable one, and with itself bit for bit
// however the tokens are cut into steps. The portable set's digest is the same on every machine.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string_view>

#include "runtime/program.h"
#include "runtime/sampling.h"

using namespace lockstep;

namespace {

constexpr Index kTokens = 150, kHidden = 70, kHeads = 4, kKvHeads = 2, kDim = 72, kVocab = 301;

struct Case {
  Format weights, kv;
  std::optional<Format> quantization;
  Activation activation;
  Index window;
  float softcap, tolerance;
  bool integer_head = false;
};

constexpr Case kCases[] = {
    {Format::kF32, Format::kF32, {}, Activation::kGelu, 40, 0, 2e-6f},
    {Format::kBF16, Format::kF16, {}, Activation::kSilu, kTokens, 0, 2e-4f},
    {Format::kF16, Format::kBF16, {}, Activation::kGeluTanh, kTokens, 5, 1e-3f},
    {Format::kBF16, Format::kF32, Format::kInt8, Activation::kRelu, kTokens, 0, 5e-3f},
    {Format::kF16, Format::kF32, Format::kInt4, Activation::kSilu, kTokens, 0, 5e-3f},
    {Format::kBF16, Format::kF32, {}, Activation::kSilu, kTokens, 0, 5e-3f, true},
};

// Owns everything that a program points into.
class Layer {
 public:
  Layer(const Isa& isa, const Case& spec, Index threads, Index page_size)
      : spec_(spec),
        device_(std::make_shared<Device>(threads, isa)),
        step_(device_, {kTokens, 1, kTokens, page_size}),
        cache_(*device_, kTokens, page_size, kKvHeads, kDim, spec.kv),
        program_(device_) {
    const Rows rows = {&step_, false};
    const Index qkv_width = (kHeads + 2 * kKvHeads) * kDim;
    const Matrix x = matrix(kHidden), normed = matrix(kHidden), qkv = matrix(qkv_width);
    const Matrix heads = matrix(kHeads * kDim), inner = matrix(99), cos = matrix(9),
                 sin = matrix(9);
    const NormArgs norm = {row(kHidden), row(kHidden), 1e-5f, true};
    const NormArgs head_norm = {row(kDim), {}, 1e-5f, false};
    logits_ = matrix(kVocab);
    program_.embed_tokens(step_, weight(kVocab, kHidden), x, 0, 3);
    program_.norm(rows, x, norm, normed, {});
    program_.linear(rows, normed, weight(qkv_width, kHidden), qkv);
    program_.attend(step_, qkv,
                    {kHeads, kKvHeads, kDim, spec.window, 1, spec.softcap, cos, sin, false,
                     head_norm, head_norm},
                    cache_, heads);
    program_.linear(rows, heads, weight(99, kHeads * kDim, true), inner);
    program_.linear(rows, inner, spec.integer_head ? ready_made(kVocab, 99) : weight(kVocab, 99),
                    logits_);
    program_.softcap(rows, logits_, 10);
  }

  // Every token's logits, from steps of `chunk` tokens, then one more, and so on.
  std::vector<float> run(Index chunk) {
    std::vector<std::int32_t> ids(kTokens);
    std::iota(ids.rbegin(), ids.rend(), 0);
    std::vector<float> all;
    for (Index first = 0; first < kTokens; first += chunk++) {
      const Index count = std::min(chunk, kTokens - first);
      const std::int32_t starts[] = {0, std::int32_t(count)}, end[] = {std::int32_t(first + count)};
      step_.load({Int32s(ids).subspan(first, count), starts, end, ids, {}, kTokens});
      program_.run();
      all.insert(all.end(), logits_.data, logits_.data + count * kVocab);
    }
    return all;
  }

 private:
  Matrix matrix(Index cols) {
    std::vector<float>& values = floats_.emplace_back(kTokens * cols);
    for (float& value : values) value = float(random_() % 2001) / 1000 - 1;
    return {values.data(), kTokens, cols, cols};
  }

  Floats row(Index size) { return {matrix(size).data, std::size_t(size)}; }

  // Random signs and mantissas, with sizes from 1/16 to 1/4.
  Source source(Index rows, Index cols) {
    const Format format = spec_.weights;
    std::vector<std::uint16_t>& halves = halves_.emplace_back(2 * rows * cols);
    for (std::uint16_t& half : halves) {
      const std::uint16_t bits = random_();
      half = format == Format::kF16 ? 0x2c00 + (bits & 0x87ff) : 0x3d80 + (bits & 0x80ff);
    }
    return {halves.data(), format, rows, cols, cols, 1};
  }

  const Weight& ready_made(Index rows, Index cols) {
    const std::vector<float> scales(rows, 0.001f), zeros(rows, 120);
    std::vector<std::uint8_t> levels(rows * cols);
    for (std::uint8_t& level : levels) level = random_();
    const Levels values = {levels.data(), scales.data(), zeros.data(), rows, cols, 1, cols};
    return *weights_.emplace_back(std::make_unique<Weight>(*device_, values, std::nullopt, Floats(),
                                                           Activation::kNone, 8, Int32s()));
  }

  const Weight& weight(Index rows, Index cols, bool gated = false) {
    const Source values = source(rows, cols);
    const auto gate = gated ? std::optional(source(rows, cols)) : std::nullopt;
    const Activation activation = gated ? spec_.activation : Activation::kNone;
    return *weights_.emplace_back(
        std::make_unique<Weight>(*device_, values, gate, Floats(), activation, spec_.quantization));
  }

  const Case spec_;
  std::mt19937 random_;
  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<std::uint16_t>> halves_;
  std::vector<std::unique_ptr<Weight>> weights_;
  std::shared_ptr<Device> device_;
  Step step_;
  KVCache cache_;
  Program program_;
  Matrix logits_;
};

// Sampled tokens, their ranks and the top tokens, from the same logits for every instruction set.
std::vector<std::int32_t> picks(const Isa& isa, std::vector<float> logits) {
  Device device(2, isa);
  std::vector<std::int32_t> all;
  for (Index r = 0; r < kTokens; ++r) {
    const float temperature[] = {float(r % 3) / 4}, top_p[] = {r % 2 ? 0.8f : 1}, min_p[] = {0};
    const double uniform[] = {double(r) / kTokens};
    const std::int32_t top_k[] = {std::int32_t(r % 5 * 20)}, forced[] = {-1}, top[] = {3};
    const Samples out = sample(device, {&logits[r * kVocab], 1, kVocab, kVocab},
                               {temperature, top_p, min_p, uniform, top_k, forced, top, {}, {}});
    all.insert(all.end(), {out.status[0], out.token_ids[0], out.ranks[0], out.top_ids[2]});
  }
  return all;
}

double relative_error(const std::vector<float>& got, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += std::pow(got[i] - expected[i], 2), size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

// An argument names the only instruction set to check, which spares a slow emulator the others.
int main(int argc, char** argv) {
  const std::vector<const Isa*> isas = supported_isas();
  std::uint64_t digest = 0;
  bool passed = true;
  int checked = 0;
  for (const Case& spec : kCases) {
    const std::vector<float> expected = Layer(*isas.back(), spec, 1, 16).run(kTokens);
    for (const float value : expected) digest = digest * 31 + std::bit_cast<std::uint32_t>(value);
    for (const Isa* isa : isas) {
      if (argc > 1 && std::string_view(argv[1]) != isa->name) continue;
      ++checked;
      const std::vector<float> whole = Layer(*isa, spec, 1, 16).run(kTokens);
      const double error = relative_error(whole, expected);
      const bool same = Layer(*isa, spec, 3, 5).run(1) == whole;
      const bool sampled = picks(*isa, expected) == picks(*isas.back(), expected);
      const bool ok = error <= spec.tolerance && same && sampled;
      std::printf("%-12s case %d: error %.1e, same bits %d, same picks %d: %s\n", isa->name,
                  int(&spec - kCases), error, same, sampled, ok ? "ok" : "FAILED");
      passed &= ok;
    }
  }
  std::printf("portable digest %016llx\n", static_cast<unsigned long long>(digest));
  return !passed || checked == 0;
}
