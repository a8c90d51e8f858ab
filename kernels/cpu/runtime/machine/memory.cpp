#include "runtime/machine/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "runtime/machine/check.h"

namespace lockstep {

constexpr Index kHugePage = 2 << 20, kChunkBytes = 128 << 20;

Mapping::Mapping(Index bytes, Use use) : size_(bytes) {
  if (bytes == 0) return;
  if (kExactBlocks) {
    data_ = static_cast<char*>(std::calloc(bytes, 1));
    if (!data_) throw std::bad_alloc();
    return;
  }
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (use == kSparse ? MAP_NORESERVE : 0);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<char*>(address);
  madvise(data_, bytes, use == kDense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (kExactBlocks) {
    std::free(data_);
  } else if (data_) {
    munmap(data_, size_);
  }
}

std::shared_ptr<char> heap_memory(Index bytes) {
  void* address = nullptr;
  if (posix_memalign(&address, 64, std::max<Index>(bytes, 1)) != 0) throw std::bad_alloc();
  return {static_cast<char*>(std::memset(address, 0, bytes)), std::free};
}

std::shared_ptr<char> Arena::allocate(Index bytes) {
  if (kExactBlocks) return heap_memory(bytes);
  bytes = ceil_div(bytes, 64) * 64;
  std::shared_ptr<Mapping> chunk = chunk_.lock();
  if (!chunk || used_ + bytes > chunk->size()) {
    chunk_ = chunk =
        std::make_shared<Mapping>(std::max(kChunkBytes, bytes + kHugePage), Mapping::kDense);
    used_ = -std::uintptr_t(chunk->data()) % kHugePage;
  }
  return {chunk, chunk->data() + std::exchange(used_, used_ + bytes)};
}

void Arena::shrink(std::shared_ptr<char>& memory, Index bytes, Index kept) {
  if (kExactBlocks) {
    std::shared_ptr<char> exact = heap_memory(kept);
    std::memcpy(exact.get(), memory.get(), kept);
    memory = std::move(exact);
    return;
  }
  // Whole huge pages go back to the system, which clears them. What is around them is cleared here.
  char* first = memory.get() + ceil_div(kept, 64) * 64;
  char* end = memory.get() + ceil_div(bytes, 64) * 64;
  const Index head = std::min<Index>(-std::uintptr_t(first) % kHugePage, end - first);
  Index middle = (end - first - head) / kHugePage * kHugePage;
  if (middle > 0 && madvise(first + head, middle, MADV_DONTNEED) != 0) middle = 0;
  std::fill(first, first + head, 0);
  std::fill(first + head + middle, end, 0);
  const std::shared_ptr<Mapping> chunk = chunk_.lock();
  if (chunk && end == chunk->data() + used_) used_ -= end - first;
}

}  // namespace lockstep
