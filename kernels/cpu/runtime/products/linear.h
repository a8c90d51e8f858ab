// How products with packed matrices are shared among threads. Shapes are the caller's to check.
#pragma once

#include "runtime/products/weight.h"

namespace lockstep {

// Some rows that go through one matrix: the first `rows` of them, unless they are listed.
struct Part {
  const Panels* weight;
  Index rows;
  const std::int32_t *x_rows = nullptr, *out_rows = nullptr;
  Index x_column = 0, out_column = 0;  // where it begins in each row; only for float matrices
};

// All the parts run as one job. Their matrices have one format, and no two write one value.
void run_linear(Device& device, const Matrix& x, std::span<const Part> parts, const Matrix& out,
                bool accumulate = false);

// Tells waiting threads that this product comes next.
void forecast_linear(Device& device, Index rows, const Panels& weight);

}  // namespace lockstep
