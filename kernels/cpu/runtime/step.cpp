#include "runtime/step.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

struct Sequence {
  Index first_row, rows, length, first_page, page_count;
};

std::vector<Sequence> read_sequences(const StepInputs& inputs, Index page_size, Batch& batch) {
  const Index tokens = std::ssize(batch.token_ids);
  require_size("the first of seq_starts", inputs.seq_starts[0], 0);
  std::vector<Sequence> sequences;
  Index row = 0, pages = 0;
  for (Index s = 0; s < std::ssize(inputs.seq_lens); ++s) {
    const Index end = inputs.seq_starts[s + 1], length = inputs.seq_lens[s];
    require_within("an entry of seq_starts", end, row, tokens);
    require_within("an entry of seq_lens", length, end - row, inputs.table_width * page_size);
    sequences.push_back({row, end - row, length, pages, ceil_div(length, page_size)});
    pages += sequences.back().page_count;
    for (; row < end; ++row) batch.positions.push_back(std::int32_t(length - end + row));
    batch.positions_needed = std::max(batch.positions_needed, length);
  }
  require_size("the last of seq_starts", row, tokens);
  return sequences;
}

void spread_adapter_slots(Int32s slots, const std::vector<Sequence>& sequences, Batch& batch) {
  if (slots.empty()) return;
  require_size("the length of adapter_slots", slots.size(), std::ssize(sequences));
  for (std::size_t s = 0; s < slots.size(); ++s) {
    batch.token_slots.insert(batch.token_slots.end(), sequences[s].rows, slots[s]);
  }
  for (const Index row : batch.logit_rows) batch.logit_slots.push_back(batch.token_slots[row]);
}

// Two sequences that met in a slot would give bits that depend on the threads, so that is refused.
void read_state_slots(const StepInputs& inputs, const std::vector<Sequence>& sequences,
                      Batch& batch) {
  const Int32s sources = inputs.state_sources, targets = inputs.state_targets;
  const Index tokens = std::ssize(batch.token_ids), seqs = std::ssize(sequences);
  if (!sources.empty()) require_size("the length of state_sources", sources.size(), seqs);
  if (!targets.empty()) require_size("the length of state_targets", targets.size(), tokens);
  batch.state_targets.assign(targets.begin(), targets.end());
  batch.state_targets.resize(tokens, -1);
  for (Index s = 0; s < seqs; ++s) {
    const Sequence& own = sequences[s];
    const Index source = sources.empty() ? -1 : sources[s];
    if (own.rows) batch.runs.push_back({own.first_row, own.rows, source});
  }
  const auto is_slot = [&](Index slot) {
    require(slot >= -1, "a state slot must be -1 or more, not ", slot);
    batch.states_needed = std::max(batch.states_needed, slot + 1);
    return slot >= 0;
  };
  std::unordered_map<Index, const Run*> writers;
  for (const Run& run : batch.runs) {
    for (const Index slot : Int32s(batch.state_targets).subspan(run.first_row, run.rows)) {
      if (!is_slot(slot)) continue;
      require(writers.emplace(slot, &run).second, "state slot ", slot, " is written twice");
    }
  }
  for (const Run& run : batch.runs) {
    if (!is_slot(run.source)) continue;
    const auto writer = writers.find(run.source);
    require(writer == writers.end() || writer->second == &run, "state slot ", run.source,
            " is read by one sequence and written by another");
  }
}

void read_pictures(Int32s fields, const std::vector<Sequence>& sequences, Batch& batch) {
  if (fields.empty()) return;
  constexpr Index kFields = sizeof(PictureRow) / sizeof(std::int32_t);
  require_size("the size of pictures", fields.size(), std::ssize(batch.token_ids) * kFields);
  for (const Sequence& sequence : sequences) {
    for (Index row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const Int32s f = fields.subspan(row * kFields, kFields);
      const PictureRow own = {f[0], f[1], {f[2], f[3], f[4]}};
      const Index position = batch.positions[row];
      require_within("a picture's slot", own.slot, -1, INT32_MAX);
      require_within("a horizon", own.horizon, position, sequence.length - 1);
      for (const Index place : own.places) require_within("a place on an axis", place, 0, position);
      batch.picture_slots_needed = std::max(batch.picture_slots_needed, Index(own.slot) + 1);
      batch.pictures.push_back(own);
    }
  }
}

void read_pages(Int32s entries, Index width, const std::vector<Sequence>& sequences, Batch& batch,
                PageTable& table) {
  for (Index s = 0; s < std::ssize(sequences); ++s) {
    const Int32s pages = entries.subspan(s * width, sequences[s].page_count);
    table.pages.insert(table.pages.end(), pages.begin(), pages.end());
  }
  for (const Index page : table.pages) {
    require(page >= 0, "page_table holds the negative page ", page);
    batch.pages_needed = std::max(batch.pages_needed, page + 1);
  }
}

// Sorting by page list makes neighbours of all sequences with a common prefix, at every depth.
void order_tokens(std::vector<Sequence> sequences, Index page_size, const Batch& batch,
                  PageTable& table) {
  const auto pages_of = [&](const Sequence& s) {
    return Int32s(table.pages).subspan(s.first_page, s.page_count);
  };
  std::erase_if(sequences, [](const Sequence& s) { return s.rows == 0; });
  std::ranges::sort(sequences, std::ranges::lexicographical_compare, pages_of);
  Int32s previous;
  for (const Sequence& sequence : sequences) {
    const Int32s pages = pages_of(sequence);
    Index shared = (std::ranges::mismatch(pages, previous).in1 - pages.begin()) * page_size;
    for (Index row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      table.tokens.push_back({pages.data(), row, batch.positions[row], shared});
      if (!batch.pictures.empty()) {
        Token& token = table.tokens.back();
        const PictureRow& own = batch.pictures[row];
        token.ahead = own.horizon - token.position;
        if (std::ranges::count(own.places, token.position) < 3) token.places = own.places;
      }
      shared = INT64_MAX;
    }
    previous = pages;
  }
}

}  // namespace

Step::Step(std::shared_ptr<Device> owner, const StepLimits& step_limits)
    : device(std::move(owner)), limits(step_limits) {
  require_within("page_size", limits.page_size, 1, 1 << 20);
  require_within("page_tables", limits.page_tables, 1, 1 << 10);
  batch_.tables.resize(limits.page_tables);
}

void Step::load(const StepInputs& inputs) {
  const Index tokens = std::ssize(inputs.token_ids), seqs = std::ssize(inputs.seq_lens);
  require_within("the number of tokens", tokens, 0, limits.max_tokens);
  require_within("the number of sequences", seqs, 0, limits.max_seqs);
  require_within("the number of logit rows", inputs.logit_rows.size(), 0, limits.max_logit_rows);
  require_size("the length of seq_starts", inputs.seq_starts.size(), seqs + 1);
  require_within("the width of page_table", inputs.table_width, 0, INT32_MAX);
  const Index size = seqs * inputs.table_width;
  require_size("the size of page_table", inputs.page_table.size(), size);
  require_size("the size of more_tables", inputs.more_tables.size(),
               (limits.page_tables - 1) * size);

  Batch next;
  next.token_ids.assign(inputs.token_ids.begin(), inputs.token_ids.end());
  next.token_types.assign(inputs.token_types.begin(), inputs.token_types.end());
  if (!next.token_types.empty()) {
    require_size("the length of token_types", next.token_types.size(), tokens);
  }
  next.logit_rows.assign(inputs.logit_rows.begin(), inputs.logit_rows.end());
  for (const Index row : next.logit_rows) require_within("a logit row", row, 0, tokens - 1);
  const std::vector<Sequence> sequences = read_sequences(inputs, limits.page_size, next);
  spread_adapter_slots(inputs.adapter_slots, sequences, next);
  read_state_slots(inputs, sequences, next);
  read_pictures(inputs.pictures, sequences, next);
  next.tables.resize(limits.page_tables);
  for (Index t = 0; t < limits.page_tables; ++t) {
    const Int32s entries = t ? inputs.more_tables.subspan((t - 1) * size, size) : inputs.page_table;
    read_pages(entries, inputs.table_width, sequences, next, next.tables[t]);
    order_tokens(sequences, limits.page_size, next, next.tables[t]);
  }
  const std::lock_guard lock(device->busy);
  batch_ = std::move(next);
}

}  // namespace lockstep
