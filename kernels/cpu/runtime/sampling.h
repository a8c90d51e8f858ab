// Picking tokens. The structs mirror those of kernels/inputs.py, which state the rules.
#pragma once

#include "runtime/machine/device.h"

namespace lockstep {

struct LogitEdits {
  Int32s starts, token_ids;  // no starts: no edits
  Floats bias, repetition, penalty;
};

struct TokenMasks {
  Int32s index, bits;  // no index: no masks
  Index words;
};

struct SamplingInputs {
  Floats temperature, top_p, min_p;
  std::span<const double> uniform;
  Int32s top_k, forced_ids, num_logprobs;
  LogitEdits edits;
  TokenMasks masks;
  Int32s modes;  // none: raw logprobs
};

struct Samples {
  Index top_width;
  std::vector<std::int32_t> token_ids, status, ranks, top_ids;
  std::vector<float> logprobs, top_logprobs;
};

Samples sample(Device& device, const Matrix& logits, const SamplingInputs& inputs);

}  // namespace lockstep
