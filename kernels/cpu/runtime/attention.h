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

 private:
  const Isa& isa_;
  std::shared_ptr<Mapping> memory_;
  Pages pages_;
};

// Shapes and indices are the caller's to check.
void run_attention(Device& device, const Attention& job, std::span<const Token> tokens);

}  // namespace lockstep
