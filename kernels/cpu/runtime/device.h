// An instruction set, threads and working memory: what kernels run on.
#pragma once

#include <mutex>
#include <string>

#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lockstep {

// Those that this build has and this CPU runs, best first.
std::vector<const Isa*> supported_isas();

struct Device {
  Device(Index threads, const Isa& isa) : isa(isa), pool(threads) {}

  // One slice of working memory for each thread.
  struct Slices {
    char* data;
    Index stride;
    char* operator[](Index thread) const { return data + thread * stride; }
  };

  Slices thread_scratch(Index bytes) {
    const Index stride = (bytes / 64 + 1) * 64;
    return {per_thread.reserve(stride * pool.size()), stride};
  }

  const Isa& isa;
  Pool pool;
  Arena weights;
  Scratch shared, per_thread;
  std::mutex busy;  // held while anything runs, and while a step is loaded
};

// The best of several tries, on all of the device's threads.
double measure_read_bytes_per_s(Device& device, Index buffer_bytes);
double measure_fma_flops_per_s(Device& device);

}  // namespace lockstep
