// Mixture-of-experts layers, as `ExpertKernels` in kernels/extensions.py.
#pragma once

#include "runtime/products/linear.h"

namespace lockstep {

struct Experts {
  Experts(std::vector<std::shared_ptr<const Weight>> weights, Clamp clamp);

  const std::vector<std::shared_ptr<const Weight>> weights;
  std::vector<Panels> panels;  // theirs, with the clamp
};

// `linear_by_head`, whose shapes are the caller's to check.
void run_by_head(Device& device, const Matrix& x, Index rows, const Experts& heads,
                 const Matrix& out, Index kept);

// As `Routing` in kernels/extensions.py. An empty vector is none.
struct Routing {
  bool renormalize;
  Floats bias;
  Index groups, kept_groups;
  Floats scales;
};

// As `SharedOutput` in kernels/extensions.py.
struct SharedOutput {
  std::optional<Matrix> values, gate;
};

// Entry `r * picks + j` is row r's j-th pick.
class Routes {
 public:
  Routes(std::shared_ptr<Device> device, Index capacity, Index experts, Index picks);

  void check(const Routing& routing) const;
  void pick(const Matrix& scores, Index rows, const Routing& routing);
  void expand(const Matrix& x, Index rows, const Experts& experts, const Matrix& out) const;
  void combine(const Matrix& x, Index rows, const Experts& experts, const Matrix& out,
               const SharedOutput& shared) const;

  const std::shared_ptr<Device> device;
  const Index capacity, experts, picks;

 private:
  void pick_row(const float* scores, Index row, const Routing& routing, float* merits);
  void sort_by_expert();
  std::vector<Part> parts(Index rows, const Experts& experts, Int32s x_rows) const;

  std::vector<std::int32_t> ids_;  // by entry
  std::vector<float> shares_;
  // Sorted by expert, so that each matrix is read once for all its rows.
  std::vector<std::int32_t> entries_, entry_rows_;
  std::vector<Index> ends_;  // by expert
};

}  // namespace lockstep
