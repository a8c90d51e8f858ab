// Attention that ranks divide by its spans, as `Split` in kernels/interface.py.
#pragma once

#include "runtime/exchange.h"
#include "runtime/mixers/attention.h"

namespace lockstep {

struct Split {
  Exchange* exchange;  // null: there is none
  Index kv_heads;      // of the whole layer
};

// The part of the layer's output that belongs to the `held` KV heads of this rank.
Matrix own_columns(const Split& split, Index held, Matrix out);

// `job` is of this rank's heads, whose tokens are stored. Fills all of `out`, on every rank.
void attend_split(Device& device, const Attention& job, Tokens tokens, const Split& split,
                  Matrix out);

}  // namespace lockstep
