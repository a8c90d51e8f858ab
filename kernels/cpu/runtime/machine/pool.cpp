#include "runtime/machine/pool.h"

#include <pthread.h>

#include <algorithm>
#include <bit>

#include "runtime/machine/check.h"
#include "runtime/machine/float_modes.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

// A worker spins through the gaps within a step. Through the gap between two steps it yields, since
// the caller can do without it.
constexpr Patience kWorkerPatience = {50us, 500us};
// The caller waits for tasks that are under way, and a yield could cost it a whole time slice.
constexpr Patience kCallerPatience = {100us, 100us};

}  // namespace

Pool::Pool(Index threads) {
  require_within("num_threads", threads, 1, 1024);
  shares_ = std::vector<Share>(threads);
  crews_ = std::vector<Crew>(ceil_div(threads, kCrew));
  try {
    for (Index thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  job_posted_.ring();
  for (std::thread& worker : workers_) worker.join();
}

Index Pool::Share::take(bool from_front) {
  std::uint64_t seen = range.load();
  while (true) {
    const Index begin = seen & 0xffffffff, end = seen >> 32;
    if (begin >= end) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (1ull << 32))) {
      return from_front ? begin : end - 1;
    }
  }
}

Index Pool::first_task(Index share) const { return ceil_div(tasks_ * share, shares_in_use_); }

void Pool::dispatch(Index tasks, Call call, const void* context) {
  require_within("the number of tasks", tasks, 0, INT_MAX);
  call_ = call, context_ = context, tasks_ = tasks, shares_in_use_ = std::min(tasks, size());
  const Index crews = ceil_div(shares_in_use_, kCrew);
  unfinished_crews_.store(crews, std::memory_order_relaxed);
  for (Index crew = 0; crew < crews; ++crew) {
    const Index first = crew * kCrew, end = std::min(first + kCrew, shares_in_use_);
    crews_[crew].unfinished.store(first_task(end) - first_task(first), std::memory_order_relaxed);
    crews_[crew].unopened.store((1u << (end - first)) - 1, std::memory_order_release);
  }
  job_number_.fetch_add(1);
  job_posted_.ring();
  work(0);
  // The caller takes the shares of threads that have not come.
  for (Index crew = 0; crew < crews; ++crew) {
    while (const std::uint32_t unopened = crews_[crew].unopened.load()) {
      drain(crew * kCrew + std::countr_zero(unopened), 0);
    }
  }
  Fetcher fetcher(forecast, 0, size());
  job_done_.wait(
      kCallerPatience, [&] { return unfinished_crews_.load() == 0; }, &fetcher);
}

void Pool::drain(Index index, Index thread) {
  Share& share = shares_[index];
  Crew& crew = crews_[index / kCrew];
  const std::uint32_t bit = 1u << index % kCrew;
  if ((crew.unopened.load() & bit) && (crew.unopened.fetch_and(~bit) & bit)) {
    const std::uint64_t begin = first_task(index), end = first_task(index + 1);
    share.range.store(end << 32 | begin, std::memory_order_release);
  }
  Index done = 0;
  for (Index task; (task = share.take(index == thread)) >= 0; ++done) call_(context_, task, thread);
  if (done > 0 && crew.unfinished.fetch_sub(done) == done && unfinished_crews_.fetch_sub(1) == 1) {
    job_done_.ring();
  }
}

void Pool::work(Index thread) {
  drain(thread, thread);
  for (Index away = 1; away < size(); away *= 2) drain((thread + away) % size(), thread);
}

void Pool::serve(Index thread) {
  pthread_setname_np(pthread_self(), "lockstep-cpu");
  const StandardFloatModes modes;  // a new thread has those of the one that made it
  Fetcher fetcher(forecast, thread, size());
  for (std::uint64_t seen = 0; !stopping_;) {
    const auto posted = [&] { return job_number_.load() != seen || stopping_; };
    job_posted_.wait(kWorkerPatience, posted, &fetcher);
    seen = job_number_.load();
    work(thread);
  }
}

}  // namespace lockstep
