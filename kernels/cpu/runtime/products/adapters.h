// Low-rank updates of one matrix, as `Adapters` in kernels/extensions.py.
#pragma once

#include "runtime/products/linear.h"

namespace lockstep {

class Adapters {
 public:
  Adapters(std::shared_ptr<Device> device, Index slots, Index max_rank, Index outputs,
           Index inputs);

  void load(Index slot, const Source& down, const Source& up);
  void clear(Index slot);

  // `slots` is empty, or has one for each row.
  void apply(Int32s slots, Index rows, const Matrix& x, const Matrix& out) const;

  const std::shared_ptr<Device> device;
  const Index max_rank, outputs, inputs;

 private:
  struct Update {
    std::shared_ptr<const Weight> down, up;
  };

  void replace(Index slot, Update update);

  std::vector<Update> updates_;
};

}  // namespace lockstep
