// State slots, and how a recurrent layer is shared among threads.
#pragma once

#include "runtime/step.h"

namespace lockstep {

// One layer's part of each slot: the matrices as [head][strip][key][column], and then the
// convolution's last inputs as [taps - 1][channel].
class States {
 public:
  States(const Device& device, Index slots, const StateShape& shape);

  float* matrices() const { return reinterpret_cast<float*>(memory_.data()); }
  const Mapping& memory() const { return memory_; }
  // Slot -1 has zeros, and is never written.
  float* tail(Index slot, Index age) const;

  const Isa& isa;
  const Index slots;
  const StateShape shape;
  const Index channels;
  const Index head_floats;  // `value_dim`, rounded up to whole strips
  const Index matrix_floats, slot_floats;

 private:
  Mapping memory_, zeros_;
};

// As `Recurrence` in kernels/recurrence.py. A vector is one row, and has no columns if it is None.
struct RecurrenceArgs {
  bool delta;
  Matrix filters, filter_bias, log_rate, step_bias, skip;
  float min_step, max_step;
};

Recurrence checked_recurrence(const RecurrenceArgs& args, const States& states, Matrix x,
                              Matrix out);

// Row counts and slots are the caller's to check.
void run_recurrence(Device& device, const Recurrence& job, const Norm& norm, const States& states,
                    const Batch& batch);

}  // namespace lockstep
