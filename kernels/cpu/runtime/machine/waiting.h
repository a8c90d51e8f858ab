// Waiting for another thread or process: spin while it is likely to be running, then sleep.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

#include "runtime/machine/forecast.h"

namespace lockstep {

using Clock = std::chrono::steady_clock;

// Both count from the start of the wait.
struct Patience {
  std::chrono::microseconds spin;
  std::chrono::microseconds yield;
};

// Zeroed memory is a valid bell, and it may be shared between processes.
class alignas(64) Bell {
 public:
  // Call after making a waiter's condition true, by a sequentially consistent write.
  void ring() {
    if (sleepers_.load() == 0) return;
    rings_.fetch_add(1);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  template <class Ready>
  void wait(Patience patience, Ready ready, Fetcher* fetcher) {
    if (ready() || poll(patience, ready, fetcher)) return;
    sleepers_.fetch_add(1);
    for (std::uint32_t seen = rings_.load(); !ready(); seen = rings_.load()) {
      syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, nullptr, nullptr, 0);
    }
    sleepers_.fetch_sub(1);
  }

 private:
  template <class Ready>
  static bool poll(Patience patience, Ready ready, Fetcher* fetcher) {
    const Clock::time_point start = Clock::now();
    for (Clock::duration waited{}; waited < patience.yield; waited = Clock::now() - start) {
      if (waited >= patience.spin) sched_yield();
      for (int i = 0; i < 16; ++i) {
        if (ready()) return true;
        if (fetcher && fetcher->fetch_a_little()) continue;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
      }
    }
    return false;
  }

  std::atomic<std::uint32_t> rings_{0}, sleepers_{0};
};

}  // namespace lockstep
