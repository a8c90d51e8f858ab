#include "runtime/mixers/attention.h"

#include <algorithm>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

// A bundle has enough queries to pay for widening each span, and few enough that their running
// results stay in the cache beside it.
constexpr Index kBundleQueries = 192, kFewestBundleTokens = 8;
constexpr Index kTasksPerThread = 3;
// This bounds the partial results that await their merge, unless one token alone has more. Latent
// attention's are so wide that a short chunk after a long context would otherwise take gigabytes.
constexpr Index kMostPartialFloats = 1 << 24;

// Cuts the tokens where they share no span, and into even parts of at most `limit`.
std::vector<Tokens> make_bundles(Tokens tokens, Index limit) {
  std::vector<Tokens> bundles;
  while (!tokens.empty()) {
    Index family = 1;
    while (family < std::ssize(tokens) && tokens[family].shared >= kSpan) ++family;
    for (Index parts = ceil_div(family, limit); parts > 0; --parts) {
      const Index size = ceil_div(family, parts);
      bundles.push_back(tokens.first(size));
      tokens = tokens.subspan(size), family -= size;
    }
  }
  return bundles;
}

void attend_by_bundle(Device& device, const Attention& job, Tokens tokens, Index first_head,
                      Index heads) {
  const Index wanted = ceil_div(kTasksPerThread * device.pool.size(), heads);
  const Index group = job.heads / job.cache.kv_heads;
  const Index most = std::max(kFewestBundleTokens, kBundleQueries / group);
  const Index limit = std::min(most, ceil_div(std::ssize(tokens), wanted));
  const std::vector<Tokens> bundles = make_bundles(tokens, limit);
  const auto scratch = device.thread_scratch(device.isa.attention_scratch_bytes(job, limit));
  device.pool.run(std::ssize(bundles) * heads, [&](Index task, Index thread) {
    const Tokens bundle = bundles[task % bundles.size()];
    const Index head = first_head + task / std::ssize(bundles);
    const Token* next = &bundle.back() == &tokens.back() ? nullptr : &bundle.back() + 1;
    device.isa.attend(job, bundle.data(), std::ssize(bundle), head, next, scratch[thread]);
  });
}

// One task for each token, KV head and span, and then the merges.
void attend_by_span(Device& device, const Attention& job, Tokens tokens, Index first_head,
                    Index heads) {
  struct Stream {
    const Token* token;
    Index head, first_span, spans, first_task;
  };
  std::vector<Stream> streams;
  Index tasks = 0;
  for (const Token& token : tokens) {
    const auto [first, spans] = spans_seen(job, token);
    for (Index head = first_head; head < first_head + heads; ++head, tasks += spans) {
      streams.push_back({&token, head, first, spans, tasks});
    }
  }
  const Isa& isa = device.isa;
  const Index stride = job.heads / job.cache.kv_heads * isa.partial_floats(job);
  if (const Index half = std::ssize(tokens) / 2; half > 0 && tasks * stride > kMostPartialFloats) {
    attend_by_span(device, job, tokens.first(half), first_head, heads);
    attend_by_span(device, job, tokens.subspan(half), first_head, heads);
    return;
  }
  float* partials = (float*)device.shared.reserve(tasks * stride * sizeof(float));
  const auto scratch = device.thread_scratch(isa.attention_scratch_bytes(job, 1));
  device.pool.run(tasks, [&](Index task, Index thread) {
    const Stream& s = *(std::ranges::upper_bound(streams, task, {}, &Stream::first_task) - 1);
    const Index span = s.first_span + task - s.first_task;
    isa.attend_span(job, *s.token, s.head, span, partials + task * stride, scratch[thread]);
  });
  for (const Stream& s : streams) {
    isa.merge_spans(job, *s.token, s.head, partials + s.first_task * stride, s.spans, scratch[0]);
  }
}

}  // namespace

KVCache::KVCache(const Device& device, Index count, Index page_size, Index kv_heads, Index head_dim,
                 Format format, Index latent)
    : isa_(device.isa) {
  const bool is_byte = format == Format::kFp8 || format == Format::kE5M2;
  require(format <= Format::kF16 || is_byte, "a KV cache must be f32, bf16, f16 or FP8");
  require_within("num_pages", count, 0, INT32_MAX);
  require_within("page_size", page_size, 1, 1 << 20);
  require_within("kv_heads", kv_heads, 1, 1 << 12);
  require_within("head_dim", head_dim, 1, kMostHeadDim);
  require_within("latent", latent, 0, head_dim);
  const Index element_bytes = format == Format::kF32 ? 4 : is_byte ? 1 : 2;
  const Index page_bytes = (latent ? 1 : 2) * page_size * kv_heads * head_dim * element_bytes;
  require(count <= (Index(1) << 46) / page_bytes, "a layer's KV cache must be at most 64 TiB");
  // Values are read in whole vectors, and so past the end of the last slot.
  const Index overhang_bytes = (isa_.lanes - 1) * element_bytes;
  memory_ = std::make_shared<Mapping>(count * page_bytes + overhang_bytes, Mapping::kSparse);
  const Index key_tile = !latent && page_size % isa_.lanes == 0 ? isa_.lanes : 1;
  const Index page_elements = page_bytes / element_bytes;
  pages_ = {memory_->data(), format, count, page_size, kv_heads, head_dim, key_tile, page_elements,
            latent ? latent : head_dim, latent > 0};
}

KVCache::KVCache(const KVCache& wider, Index kv_heads, Index head_dim) : KVCache(wider) {
  require(!pages_.latent, "latent pages cannot be narrowed");
  require_within("kv_heads", kv_heads, 1, 1 << 12);
  require_within("head_dim", head_dim, 1, kMostHeadDim);
  require_within("a token's values", kv_heads * head_dim, 1, pages_.kv_heads * pages_.head_dim);
  pages_.kv_heads = kv_heads, pages_.head_dim = pages_.value_dim = head_dim;
}

void store_tokens(Device& device, const Attention& job, Tokens tokens) {
  constexpr Index kTaskTokens = 16;
  const Index count = std::ssize(tokens);
  device.pool.run(ceil_div(count, kTaskTokens), [&](Index task, Index) {
    for (Index t = task * kTaskTokens; t < std::min(count, (task + 1) * kTaskTokens); ++t) {
      device.isa.store_token(job, tokens[t]);
    }
  });
}

void attend_heads(Device& device, const Attention& job, Tokens tokens, Index first_head,
                  Index heads) {
  if (tokens.empty() || heads == 0) return;
  const Index threads = device.pool.size(), streams = std::ssize(tokens) * heads;
  if (threads > 1 && streams < kTasksPerThread * threads) {
    attend_by_span(device, job, tokens, first_head, heads);
  } else {
    attend_by_bundle(device, job, tokens, first_head, heads);
  }
}

}  // namespace lockstep
