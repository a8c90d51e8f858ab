// Packed matrices.
#pragma once

#include <optional>

#include "runtime/machine/device.h"

namespace lockstep {

class Weight {
 public:
  enum Life {
    kLasting,  // as long as the model, among its other weights
    kPassing,  // freed by itself
  };

  // `bias` may be empty. Without a `quantization` the source's format is kept.
  Weight(Device& device, const Source& weight, const std::optional<Source>& gate, Floats bias,
         Activation activation, std::optional<Format> quantization, Life life = kLasting);
  // From ready-made integers. `order` may be empty too.
  Weight(Device& device, const Levels& weight, const std::optional<Levels>& gate, Floats bias,
         Activation activation, Index bits, Int32s order);
  // From FP8 or FP4.
  Weight(Device& device, const Codes& weight, const std::optional<Codes>& gate, Floats bias,
         Activation activation, Index bits, Index group_size);
  // All zeros, until `fill` has been given its rows.
  Weight(Device& device, Index outputs, Index inputs, Format source,
         std::optional<Format> quantization);
  Weight(const Weight&) = delete;  // its panels point into it

  // The rows from `first` on, where a panel must begin. Blocks come in order.
  void fill(Device& device, Index first, const Source& block);

  const Isa& isa() const { return isa_; }
  const Panels& panels() const { return panels_; }
  Index nbytes() const;
  // Every stretch of memory from which a kernel reads it. Some may be empty.
  std::vector<std::span<std::byte>> regions();

 private:
  void lay_out(Device& device, Index outputs, Index inputs, Floats bias, Life life);
  void compact(Device& device);

  const Isa& isa_;
  std::shared_ptr<char> memory_;
  std::vector<float> bias_, column_scales_;
  std::vector<std::int32_t> order_;
  std::vector<Window> windows_;
  std::vector<char> exceptions_;
  Panels panels_ = {};
};

}  // namespace lockstep
