// A step on few rows is bound by memory, which stands idle whenever a thread waits for another.
// So a waiting thread fetches the first of the weights that it will need next.
#pragma once

#include <atomic>
#include <cstdint>

#include "compute/isa.h"

namespace lockstep {

// Equal streams, end to end, each of which a coming job will divide evenly among the threads.
// It is only a hint: a torn or stale one fetches the wrong lines, and a fetch never faults.
struct alignas(64) Forecast {
  void set(const char* first, Index stream_count, Index stream_bytes) {
    streams.store(stream_count, std::memory_order_relaxed);
    bytes.store(stream_bytes, std::memory_order_relaxed);
    address.store(reinterpret_cast<std::uintptr_t>(first), std::memory_order_relaxed);
  }

  std::atomic<std::uintptr_t> address{0};
  std::atomic<Index> streams{0}, bytes{0};
};

class Fetcher {
 public:
  Fetcher(const Forecast& forecast, Index thread, Index threads)
      : forecast_(forecast), thread_(thread), threads_(threads) {}

  // Too short to delay noticing that the wait is over. False if there is nothing more to fetch.
  bool fetch_a_little() {
    constexpr Index kMostBytes = 48 << 10, kStepBytes = 256;
    const std::uintptr_t address = forecast_.address.load(std::memory_order_relaxed);
    if (address != address_) address_ = address, fetched_ = 0;
    if (fetched_ >= kMostBytes) return false;
    const Index streams = forecast_.streams.load(std::memory_order_relaxed);
    const Index bytes = forecast_.bytes.load(std::memory_order_relaxed);
    const std::uintptr_t start = address + bytes * thread_ / threads_;
    for (const Index end = fetched_ + kStepBytes; fetched_ < end; fetched_ += 64) {
      for (Index i = 0; i < streams; ++i) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + i * bytes + fetched_), 0, 2);
      }
    }
    return true;
  }

 private:
  const Forecast& forecast_;
  const Index thread_, threads_;
  std::uintptr_t address_ = 0;
  Index fetched_ = 0;
};

}  // namespace lockstep
