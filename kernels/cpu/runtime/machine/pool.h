// A thread pool for jobs of a few microseconds.
#pragma once

#include <thread>
#include <vector>

#include "compute/isa.h"
#include "runtime/machine/waiting.h"

namespace lockstep {

// Each thread starts on a contiguous share of a job's tasks, which keeps its reads sequential, and
// then steals from the far end of others'. The caller is thread 0. A job ends when its tasks are
// done, not when every thread has reported, so a thread without a core holds nobody up.
//
// A job is posted to, and counted in, crews of shares, and a thread steals from only a few shares.
// So no thread visits every other's cache line, and no line is written by every thread.
class Pool {
 public:
  explicit Pool(Index threads);
  ~Pool();

  Index size() const { return Index(shares_.size()); }

  // Calls `body(task, thread)`, which must not throw, for each task. One caller at a time.
  template <class Body>
  void run(Index tasks, const Body& body) {
    if (tasks <= 1 || size() == 1) {
      for (Index task = 0; task < tasks; ++task) body(task, Index(0));
      return;
    }
    const auto call = [](const void* context, Index task, Index thread) {
      (*static_cast<const Body*>(context))(task, thread);
    };
    dispatch(tasks, call, &body);
  }

  Forecast forecast;

 private:
  using Call = void (*)(const void* context, Index task, Index thread);

  struct alignas(64) Share {
    std::atomic<std::uint64_t> range{0};  // end << 32 | begin
    Index take(bool from_front);          // -1 if it is empty
  };

  static constexpr Index kCrew = 16;

  struct alignas(64) Crew {
    // A bit for each share that has tasks but no range yet. Whoever clears it sets the range.
    std::atomic<std::uint32_t> unopened{0};
    std::atomic<Index> unfinished{0};  // tasks
  };

  void dispatch(Index tasks, Call call, const void* context);
  Index first_task(Index share) const;
  void drain(Index share, Index thread);
  void work(Index thread);
  void serve(Index thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<Crew> crews_;
  std::vector<std::thread> workers_;
  // Read only while holding a task, which keeps the job from ending.
  alignas(64) Call call_ = nullptr;
  const void* context_ = nullptr;
  Index tasks_ = 0, shares_in_use_ = 0;
  std::atomic<std::uint64_t> job_number_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<Index> unfinished_crews_{0};
  Bell job_posted_, job_done_;
};

}  // namespace lockstep
