// Packed matrices, and how a product with one is shared among threads.
#pragma once

#include <optional>
#include <span>

#include "runtime/device.h"

namespace lockstep {

class Weight {
 public:
  // `bias` may be empty. Without a `quantization` the source's format is kept.
  Weight(Device& device, const Source& weight, const std::optional<Source>& gate,
         std::span<const float> bias, Activation activation, std::optional<Format> quantization);

  const Isa& isa() const { return isa_; }
  const Panels& panels() const { return panels_; }
  Index nbytes() const { return panels_.count * panels_.panel_bytes + Index(bias_.size() * sizeof(float)); }

 private:
  const Isa& isa_;
  std::shared_ptr<char> memory_;
  std::vector<float> bias_;
  Panels panels_;
};

// Tells waiting threads that this product comes next.
void forecast_linear(Device& device, Index rows, const Panels& weight);

// Shapes are the caller's to check.
void run_linear(Device& device, const Matrix& x, Index rows, const Panels& weight,
                const Matrix& out);

}  // namespace lockstep
