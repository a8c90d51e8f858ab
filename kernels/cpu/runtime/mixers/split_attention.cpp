// A stream is one token's attention under one KV head. The streams are lined up head by head, and
// cut into one stretch for each rank, with as many spans in each. A rank sends the results of its
// whole streams, and each partial result of a stream that is cut. Every rank then merges those in
// order, so the bits are those of a lone rank.
#include "runtime/mixers/split_attention.h"

#include <cstring>

#include "runtime/machine/check.h"

namespace lockstep {
namespace {

Index first_head(const Split& split) {
  return split.exchange->rank() * split.kv_heads / split.exchange->size();
}

// Where a rank's stretch begins. At a `span` above 0, the stream is cut.
struct Point {
  Index stream, span;
};

// The stretches, and where each stream lies in the message that the ranks gather.
class Stretches {
 public:
  Stretches(const Attention& job, Tokens tokens, const Split& split, Index width, Index stride)
      : count_(std::ssize(tokens)), width_(width), stride_(stride) {
    for (const Token& token : tokens) {
      starts_.push_back(starts_.back() + spans_seen(job, token).count);
    }
    const Index total = starts_.back(), ranks = split.exchange->size();
    for (Index rank = 0; rank <= ranks; ++rank) {
      const Index at = rank * split.kv_heads * total / ranks;
      const Index token = std::ranges::upper_bound(starts_, at % total) - starts_.begin() - 1;
      const Point point = {at / total * count_ + token, at % total - starts_[token]};
      points.push_back(point);
      if (point.span > 0 && !is_cut(point.stream)) cut.push_back(point.stream);
    }
  }

  Index spans(Index stream) const {
    return starts_[stream % count_ + 1] - starts_[stream % count_];
  }

  bool is_cut(Index stream) const { return std::ranges::binary_search(cut, stream); }

  Index offset(Point point) const {
    Index floats = point.stream * width_ + point.span * stride_;
    for (const Index stream : cut) {
      if (stream < point.stream) floats += spans(stream) * stride_ - width_;
    }
    return floats;
  }

  std::vector<Point> points;  // one for each rank, and the end
  std::vector<Index> cut;     // streams, in order

 private:
  const Index count_, width_, stride_;
  std::vector<Index> starts_{0};  // of each token, in spans
};

// The streams [first, end), which are numbered from this rank's first head.
void attend_streams(Device& device, const Attention& job, Tokens tokens, Index first, Index end) {
  const Index count = std::ssize(tokens);
  while (first < end) {
    const Index token = first % count, length = std::min(count - token, end - first);
    const Index heads = length == count ? (end - first) / count : 1;
    attend_heads(device, job, tokens.subspan(token, length), first / count, heads);
    first += heads * length;
  }
}

}  // namespace

Matrix own_columns(const Split& split, Index held, Matrix out) {
  require_within("all_kv_heads", split.kv_heads, 1, 1 << 12);
  const Index first = first_head(split), width = out.cols / split.kv_heads;
  const Index end = ceil_div((split.exchange->rank() + 1) * split.kv_heads, split.exchange->size());
  require_size("kv_heads", held, end - first);
  require_size("the width of out", out.cols, width * split.kv_heads);
  return {out.data + first * width, out.rows, held * width, out.stride};
}

void attend_split(Device& device, const Attention& job, Tokens tokens, const Split& split,
                  Matrix out) {
  if (tokens.empty()) return;
  const Isa& isa = device.isa;
  const Index count = std::ssize(tokens), width = out.cols / split.kv_heads;
  const Index stride = job.heads / job.cache.kv_heads * isa.partial_floats(job);
  const Stretches all(job, tokens, split, width, stride);
  std::vector<Index> bounds;
  for (const Point& point : all.points) bounds.push_back(all.offset(point));
  const Matrix message = device.matrix_between(1, bounds.back());
  const auto sent = [&](Index stream, Index span = 0) {
    return message.data + all.offset({stream, span});
  };
  const auto result = [&](Index stream) {
    return row_of(out, tokens[stream % count].row) + stream / count * width;
  };

  const Index rank = split.exchange->rank();
  const Point from = all.points[rank], to = all.points[rank + 1];
  const Index first_whole = from.stream + (from.span > 0), skipped = first_head(split) * count;
  attend_streams(device, job, tokens, first_whole - skipped, to.stream - skipped);
  for_each_row(device, to.stream - first_whole, width, [&](Index i) {
    std::memcpy(sent(first_whole + i), result(first_whole + i), width * sizeof(float));
  });
  const auto scratch = device.thread_scratch(isa.attention_scratch_bytes(job, 1));
  for (const Index stream : all.cut) {
    if (stream < from.stream || stream > to.stream) continue;
    const Index first = stream == from.stream ? from.span : 0;
    const Index end = stream == to.stream ? to.span : all.spans(stream);
    const Token& token = tokens[stream % count];
    const Index head = (stream - skipped) / count, lowest = spans_seen(job, token).first;
    device.pool.run(end - first, [&](Index task, Index thread) {
      const Index span = first + task;
      isa.attend_span(job, token, head, lowest + span, sent(stream, span), scratch[thread]);
    });
  }

  Fetcher fetcher(device.pool.forecast, 0, device.pool.size());
  split.exchange->all_gather(message, bounds, &fetcher);
  for_each_row(device, split.kv_heads * count, width, [&](Index stream) {
    if (all.is_cut(stream) || (first_whole <= stream && stream < to.stream)) return;
    std::memcpy(result(stream), sent(stream), width * sizeof(float));
  });
  Attention whole = job;
  whole.out = out;
  for (const Index stream : all.cut) {
    isa.merge_spans(whole, tokens[stream % count], stream / count, sent(stream), all.spans(stream),
                    scratch[0]);
  }
}

}  // namespace lockstep
