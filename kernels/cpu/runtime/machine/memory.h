// Anonymous memory, which reads as zero and costs nothing until it is written.
#pragma once

#include <memory>

#include "compute/isa.h"

namespace lockstep {

// AddressSanitizer sees the ends of heap blocks, and not those of mappings or of their parts. So in
// its build, each request below gets a heap block of exactly its size.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactBlocks = true;
#else
constexpr bool kExactBlocks = false;
#endif

class Mapping {
 public:
  enum Use {
    kDense,   // all of it is about to be written, so huge pages save faults and TLB misses
    kSparse,  // only what is written may cost memory
  };

  Mapping() = default;
  Mapping(Index bytes, Use use);
  Mapping(Mapping&& other) noexcept { *this = static_cast<Mapping&&>(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  char* data() const { return data_; }
  Index size() const { return size_; }

 private:
  char* data_ = nullptr;
  Index size_ = 0;
};

// Zeroed memory on a cache line's boundary, for what is too small or short-lived to be mapped.
std::shared_ptr<char> heap_memory(Index bytes);

// Zeroed memory for weights, end to end, so that small matrices lie on huge pages too. A chunk is
// freed with the last matrix in it.
class Arena {
 public:
  std::shared_ptr<char> allocate(Index bytes);
  // Frees all but the first `kept` of the `bytes` that `memory` was given. It may move.
  void shrink(std::shared_ptr<char>& memory, Index bytes, Index kept);

 private:
  std::weak_ptr<Mapping> chunk_;
  Index used_ = 0;
};

// Working memory that only grows. Growing loses its contents.
class Scratch {
 public:
  char* reserve(Index bytes) {
    if (kExactBlocks ? bytes != memory_.size() : bytes > memory_.size()) {
      memory_ = Mapping(kExactBlocks ? bytes : 2 * bytes, Mapping::kSparse);
    }
    return data();
  }

  char* data() const { return memory_.data(); }

 private:
  Mapping memory_;
};

}  // namespace lockstep
