// The kernels of kernels/spans.py, and how they are shared among threads.
#pragma once

#include "runtime/step.h"

namespace lockstep {

enum class PoolMode { kFirst, kLast, kMean, kMeanSqrt, kWeightedMean, kMax };

// Shapes are the caller's to check. `bias` has a row for each head, or no columns.
void attend_spans(Device& device, const Attention& job, const Batch& batch, bool rotates_by_row,
                  Matrix bias);
void pool_rows(Device& device, const Batch& batch, Matrix x, PoolMode mode, Matrix out);

}  // namespace lockstep
