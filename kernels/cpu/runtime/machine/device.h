// An instruction set, threads and working memory: what kernels run on.
#pragma once

#include <algorithm>
#include <mutex>
#include <span>

#include "runtime/machine/check.h"
#include "runtime/machine/memory.h"
#include "runtime/machine/pool.h"

namespace lockstep {

using Floats = std::span<const float>;
using Int32s = std::span<const std::int32_t>;

// Those that this build has and this CPU runs, best first.
std::vector<const Isa*> supported_isas();

struct Device {
  Device(Index threads, const Isa& isa, bool compacts = true)
      : isa(isa), compacts(compacts), pool(threads), per_thread(threads) {}

  // One slice of working memory for each thread.
  struct Slices {
    const Scratch* all;
    char* operator[](Index thread) const { return all[thread].data(); }
  };

  Slices thread_scratch(Index bytes) {
    for (Scratch& scratch : per_thread) scratch.reserve(bytes);
    return {per_thread.data()};
  }

  // For results that pass from one job to the next within a kernel.
  Matrix matrix_between(Index rows, Index cols) {
    return {reinterpret_cast<float*>(between.reserve(rows * cols * sizeof(float))), rows, cols,
            cols};
  }

  const Isa& isa;
  const bool compacts;  // whether 16-bit matrices are held in 12 bits where they allow it
  Pool pool;
  Arena weights;
  Scratch shared, between;
  std::vector<Scratch> per_thread;
  std::mutex busy;  // held while anything runs, and while a step is loaded
};

inline float* row_of(const Matrix& m, Index row) { return m.data + row * m.stride; }

// `cost` is about the work of a row, counted in floats read and written once.
template <class Body>
void for_each_row(Device& device, Index rows, Index cost, const Body& body) {
  constexpr Index kTaskCost = 8192;
  const Index task_rows = ceil_div(kTaskCost, cost + 1);
  device.pool.run(ceil_div(rows, task_rows), [&](Index task, Index) {
    for (Index r = task * task_rows; r < std::min(rows, (task + 1) * task_rows); ++r) body(r);
  });
}

// The best of several tries, on all of the device's threads.
double measure_read_bytes_per_s(Device& device, Index buffer_bytes);
double measure_fma_flops_per_s(Device& device);

}  // namespace lockstep
