// The step descriptor: the current batch, checked and laid out for the kernels.
#pragma once

#include <memory>

#include "runtime/machine/device.h"

namespace lockstep {

struct StepLimits {
  Index max_tokens, max_seqs, max_logit_rows, page_size, page_tables = 1;
};

// As `StepInputs` in kernels/inputs.py.
struct StepInputs {
  Int32s token_ids, seq_starts, seq_lens, page_table, logit_rows;
  Index table_width;
  Int32s adapter_slots = {};  // empty: none
  Int32s more_tables = {};
  Int32s state_sources = {}, state_targets = {};  // empty: all -1
  Int32s token_types = {};                        // empty: all 0
  Int32s pictures = {};                           // empty: all rows are text
};

struct PageTable {
  std::vector<std::int32_t> pages;  // those in use, sequence after sequence
  std::vector<Token> tokens;        // in attention's order: sequences with common pages adjoin
};

// As `PictureField` in kernels/inputs.py.
struct PictureRow {
  std::int32_t slot, horizon, places[3];
};

// The rows of a sequence that has some, and the state slot that it starts from.
struct Run {
  Index first_row, rows, source;
};

struct Batch {
  std::vector<std::int32_t> token_ids, positions, logit_rows;
  std::vector<std::int32_t> token_types;  // empty if all are 0
  std::vector<PageTable> tables;
  std::vector<std::int32_t> token_slots, logit_slots;  // each row's adapter; empty if none has one
  Index pages_needed = 0, positions_needed = 0;        // one more than the highest
  std::vector<Run> runs;
  std::vector<std::int32_t> state_targets;
  Index states_needed = 0;
  std::vector<PictureRow> pictures;  // empty if all rows are text
  Index picture_slots_needed = 0;
};

class Step {
 public:
  Step(std::shared_ptr<Device> device, const StepLimits& limits);

  // Copies the inputs. If they are refused, the previous batch stays.
  void load(const StepInputs& inputs);

  const Batch& batch() const { return batch_; }

  const std::shared_ptr<Device> device;
  const StepLimits limits;

 private:
  Batch batch_;
};

}  // namespace lockstep
