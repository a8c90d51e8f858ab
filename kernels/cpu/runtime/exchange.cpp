#include "runtime/exchange.h"

#include <algorithm>
#include <cstring>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

constexpr Index kSlotBytes = 128 << 10, kSlotFloats = kSlotBytes / sizeof(float);

// No rank can do without another, so none yields: on a busy machine that costs a whole time slice
// for each collective.
constexpr Patience kOwnCore = {250us, 250us};
constexpr Patience kSharedCore = {0us, 0us};

enum Collective { kGather, kReduce, kBroadcast };

// Names a call and its size, so that ranks that have fallen out of step notice.
Index tag_of(Collective collective, Index size) { return size * 4 + collective; }

// Calls `body(address, offset, count)` for each row's part in floats [first, first + kSlotFloats)
// of columns [left, right), taken row by row.
template <class Body>
void for_each_piece(const Matrix& m, Index left, Index right, Index first, Body body) {
  const Index width = right - left, end = std::min(m.rows * width, first + kSlotFloats);
  for (Index at = first; at < end;) {
    const Index count = std::min(width - at % width, end - at);
    body(m.data + at / width * m.stride + left + at % width, at - first, count);
    at += count;
  }
}

void copy_out(const Matrix& m, Index left, Index right, Index first, char* slot) {
  for_each_piece(m, left, right, first, [&](const float* from, Index offset, Index count) {
    std::memcpy(slot + offset * sizeof(float), from, count * sizeof(float));
  });
}

void copy_in(const Matrix& m, Index left, Index right, Index first, const char* slot) {
  for_each_piece(m, left, right, first, [&](float* to, Index offset, Index count) {
    std::memcpy(to, slot + offset * sizeof(float), count * sizeof(float));
  });
}

}  // namespace

struct alignas(64) Exchange::Header {
  std::atomic<bool> closed;
};

struct Exchange::Seat {
  alignas(64) std::atomic<std::uint64_t> announced;
  std::atomic<int> core;
  Index tags[2];
  Bell bell;
  alignas(64) char slots[2][kSlotBytes];
};

Index Exchange::bytes_for(Index size) {
  require_within("the number of ranks", size, 1, 1024);
  return sizeof(Header) + size * sizeof(Seat);
}

Exchange::Exchange(std::span<char> memory, Index rank, Index size) : rank_(rank), size_(size) {
  require(std::ssize(memory) == bytes_for(size), "this exchange was not made for ", size, " ranks");
  require(std::uintptr_t(memory.data()) % 64 == 0, "the exchange's memory is not aligned");
  require_within("rank", rank, 0, size - 1);
  header_ = reinterpret_cast<Header*>(memory.data());
  seats_ = reinterpret_cast<Seat*>(header_ + 1);
}

// Whether a rank that has yet to reach this round last ran on the caller's core.
bool Exchange::blocks_a_rank(std::uint64_t round) const {
  const int core = sched_getcpu();
  return std::any_of(seats_, seats_ + size_, [&](const Seat& seat) {
    return seat.announced.load() < round && seat.core.load(std::memory_order_relaxed) == core;
  });
}

void Exchange::await(Index rank, std::uint64_t round, Fetcher* fetcher) {
  Seat& seat = seats_[rank];
  const auto ready = [&] { return seat.announced.load() >= round || header_->closed; };
  if (!ready()) seat.bell.wait(blocks_a_rank(round) ? kSharedCore : kOwnCore, ready, fetcher);
  // What a rank sent before it closed is still delivered.
  if (seat.announced.load() < round || closed_here_) throw ExchangeClosed("the exchange is closed");
}

char* Exchange::begin_round() {
  if (header_->closed) throw ExchangeClosed("the exchange is closed");
  for (Index rank = 0; rank < size_; ++rank) await(rank, round_);
  return seats_[rank_].slots[(round_ + 1) % 2];
}

void Exchange::announce(Index tag) {
  Seat& seat = seats_[rank_];
  seat.tags[++round_ % 2] = tag;
  seat.core.store(sched_getcpu(), std::memory_order_relaxed);
  seat.announced.store(round_);
  seat.bell.ring();
}

const char* Exchange::receive(Index rank, Index tag, Fetcher* fetcher) {
  await(rank, round_, fetcher);
  const Index theirs = seats_[rank].tags[round_ % 2];
  // Only the source knows the size of a broadcast.
  if (tag == tag_of(kBroadcast, 0) ? theirs % 4 != kBroadcast : theirs != tag) {
    close();
    throw ExchangeClosed("ranks " + std::to_string(rank_) + " and " + std::to_string(rank) +
                         " made different calls, so the exchange is closed");
  }
  return seats_[rank].slots[round_ % 2];
}

void Exchange::check_bounds(const Matrix& buffer, std::span<const Index> bounds) const {
  require_size("the number of bounds", bounds.size(), size_ + 1);
  require(bounds.front() >= 0 && std::ranges::is_sorted(bounds) && bounds.back() <= buffer.cols,
          "bounds must rise from 0 to at most ", buffer.cols);
}

void Exchange::all_gather(const Matrix& buffer, std::span<const Index> bounds, Fetcher* fetcher) {
  check_bounds(buffer, bounds);
  const std::lock_guard lock(busy_);
  Index widest = 0;
  for (Index r = 0; r < size_; ++r) widest = std::max(widest, bounds[r + 1] - bounds[r]);
  const Index tag = tag_of(kGather, buffer.rows * widest);
  for (Index first = 0; first < buffer.rows * widest; first += kSlotFloats) {
    copy_out(buffer, bounds[rank_], bounds[rank_ + 1], first, begin_round());
    announce(tag);
    for (Index i = 1; i < size_; ++i) {
      const Index r = (rank_ + i) % size_;
      copy_in(buffer, bounds[r], bounds[r + 1], first, receive(r, tag, fetcher));
    }
  }
}

void Exchange::all_reduce(const Matrix& buffer) {
  const std::lock_guard lock(busy_);
  const Index tag = tag_of(kReduce, buffer.rows * buffer.cols);
  for (Index first = 0; first < buffer.rows * buffer.cols; first += kSlotFloats) {
    copy_out(buffer, 0, buffer.cols, first, begin_round());
    announce(tag);
    // Every rank adds in rank order, and so gets the same bits.
    copy_in(buffer, 0, buffer.cols, first, receive(0, tag));
    for (Index r = 1; r < size_; ++r) {
      const float* theirs = reinterpret_cast<const float*>(receive(r, tag));
      for_each_piece(buffer, 0, buffer.cols, first, [&](float* sum, Index offset, Index count) {
        for (Index i = 0; i < count; ++i) sum[i] += theirs[offset + i];
      });
    }
  }
}

std::string Exchange::broadcast(std::string message, Index source) {
  require_within("source", source, 0, size_ - 1);
  const std::lock_guard lock(busy_);
  Index at = 0;
  do {
    if (rank_ == source) {
      message.copy(begin_round(), kSlotBytes, at);
      announce(tag_of(kBroadcast, std::ssize(message)));
    } else {
      // Even a listener writes its tag, which a slow rank may still be reading.
      for (Index rank = 0; rank < size_; ++rank) await(rank, round_);
      announce(tag_of(kBroadcast, 0));
      const char* slot = receive(source, tag_of(kBroadcast, 0));
      message.resize(seats_[source].tags[round_ % 2] / 4);
      if (at < std::ssize(message)) {
        std::memcpy(message.data() + at, slot, std::min(kSlotBytes, std::ssize(message) - at));
      }
    }
    at += kSlotBytes;
  } while (at < std::ssize(message));
  return message;
}

void Exchange::close() {
  closed_here_ = true;
  header_->closed = true;
  for (Index rank = 0; rank < size_; ++rank) seats_[rank].bell.ring();
}

}  // namespace lockstep
