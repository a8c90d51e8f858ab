// Mixture-of-experts layers, as `ExpertKernels` in kernels/extensions.py.
#pragma once

#include "runtime/linear.h"

namespace lockstep {

struct Experts {
  explicit Experts(std::vector<std::shared_ptr<const Weight>> weights);

  const std::vector<std::shared_ptr<const Weight>> weights;
};

// Entry `r * picks + j` is row r's j-th pick.
class Routes {
 public:
  Routes(std::shared_ptr<Device> device, Index capacity, Index experts, Index picks);

  void pick(const Matrix& scores, Index rows, bool renormalize);
  void expand(const Matrix& x, Index rows, const Experts& experts, const Matrix& out) const;
  void combine(const Matrix& x, Index rows, const Experts& experts, const Matrix& out) const;

  const std::shared_ptr<Device> device;
  const Index capacity, experts, picks;

 private:
  void pick_row(const float* scores, Index row, bool renormalize);
  void sort_by_expert();
  std::vector<Part> parts(Index rows, const Experts& experts, Int32s x_rows) const;

  std::vector<std::int32_t> ids_;  // by entry
  std::vector<float> shares_;
  // Sorted by expert, so that each matrix is read once for all its rows.
  std::vector<std::int32_t> entries_, entry_rows_;
  std::vector<Index> ends_;  // by expert
};

}  // namespace lockstep
