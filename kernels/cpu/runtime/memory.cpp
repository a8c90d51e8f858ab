#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <utility>

#include "runtime/check.h"

namespace lockstep {

Mapping::Mapping(Index bytes, Use use) : size_(bytes) {
  constexpr Index kSlackBytes = 64;
  const Index page = sysconf(_SC_PAGESIZE);
  mapped_ = ceil_div(bytes + kSlackBytes, page) * page;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (use == kSparse ? MAP_NORESERVE : 0);
  void* address = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<char*>(address);
  madvise(data_, mapped_, use == kDense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(mapped_, other.mapped_);
  return *this;
}

Mapping::~Mapping() {
  if (data_) munmap(data_, mapped_);
}

std::shared_ptr<char> Arena::allocate(Index bytes) {
  constexpr Index kHugePage = 2 << 20, kChunkBytes = 128 << 20;
  bytes = ceil_div(bytes, 64) * 64;
  std::shared_ptr<Mapping> chunk = chunk_.lock();
  if (!chunk || used_ + bytes > chunk->size()) {
    chunk_ = chunk =
        std::make_shared<Mapping>(std::max(kChunkBytes, bytes + kHugePage), Mapping::kDense);
    used_ = -std::uintptr_t(chunk->data()) % kHugePage;
  }
  return {chunk, chunk->data() + std::exchange(used_, used_ + bytes)};
}

}  // namespace lockstep
