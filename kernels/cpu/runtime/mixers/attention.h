// KV pages, and how attention is shared among threads.
#pragma once

#include "runtime/step.h"

namespace lockstep {

class KVCache {
 public:
  KVCache(const Device& device, Index pages, Index page_size, Index kv_heads, Index head_dim,
          Format format, Index latent);
  // The same pages, for a layer that has no more values a token.
  KVCache(const KVCache& wider, Index kv_heads, Index head_dim);

  const Isa& isa() const { return isa_; }
  const Pages& pages() const { return pages_; }
  const Mapping& memory() const { return *memory_; }

 private:
  const Isa& isa_;
  std::shared_ptr<Mapping> memory_;
  Pages pages_;
};

using Tokens = std::span<const Token>;

struct Spans {
  Index first, count;
};

inline Spans spans_seen(const Attention& job, const Token& token) {
  const Index first = std::max<Index>(token.position + 1 - job.window, 0) / kSpan;
  const Index last = token.position + (job.sees_ahead ? token.ahead : 0);
  return {first, last / kSpan + 1 - first};
}

// The two halves of attention. Shapes and indices are the caller's to check.
void store_tokens(Device& device, const Attention& job, Tokens tokens);
void attend_heads(Device& device, const Attention& job, Tokens tokens, Index first_head,
                  Index heads);

}  // namespace lockstep
