// Collectives between the ranks of one host, through memory that they all map.
#pragma once

#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "compute/isa.h"
#include "runtime/machine/waiting.h"

namespace lockstep {

struct ExchangeClosed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Ranks advance in numbered rounds. In each, a rank fills one of its two slots, announces the
// round, and reads the others' slots. It may fill that slot again two rounds later, by when every
// rank has announced the round between and so is done reading.
class Exchange {
 public:
  static Index bytes_for(Index size);

  // `memory` starts out zeroed, and outlives the exchange.
  Exchange(std::span<char> memory, Index rank, Index size);

  Index rank() const { return rank_; }
  Index size() const { return size_; }

  void check_bounds(const Matrix& buffer, std::span<const Index> bounds) const;
  void all_gather(const Matrix& buffer, std::span<const Index> bounds, Fetcher* fetcher = nullptr);
  void all_reduce(const Matrix& buffer);
  std::string broadcast(std::string message, Index source);
  void close();

 private:
  struct Header;
  struct Seat;

  char* begin_round();
  void announce(Index tag);
  const char* receive(Index rank, Index tag, Fetcher* fetcher = nullptr);
  bool blocks_a_rank(std::uint64_t round) const;
  void await(Index rank, std::uint64_t round, Fetcher* fetcher = nullptr);

  Header* header_;
  Seat* seats_;
  Index rank_, size_;
  std::uint64_t round_ = 0;  // the last that this rank announced
  std::atomic<bool> closed_here_{false};
  std::mutex busy_;
};

}  // namespace lockstep
