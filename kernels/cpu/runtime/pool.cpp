#include "runtime/pool.h"

#include <pthread.h>

#include "runtime/check.h"
#include "runtime/float_modes.h"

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

void Pool::dispatch(Index tasks, Call call, const void* context) {
  require_within("the number of tasks", tasks, 0, INT_MAX);
  call_ = call, context_ = context;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (Index thread = 0; thread < size(); ++thread) {
    const std::uint64_t begin = ceil_div(tasks * thread, size());
    const std::uint64_t end = ceil_div(tasks * (thread + 1), size());
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  job_number_.fetch_add(1);
  job_posted_.ring();
  work(0);
  Fetcher fetcher(forecast, 0, size());
  job_done_.wait(
      kCallerPatience, [&] { return unfinished_.load() == 0; }, &fetcher);
}

void Pool::work(Index thread) {
  Index done = 0;
  for (Index i = 0; i < size(); ++i) {
    Share& share = shares_[(thread + i) % size()];
    for (Index task; (task = share.take(i == 0)) >= 0; ++done) call_(context_, task, thread);
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) job_done_.ring();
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
