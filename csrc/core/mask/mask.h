// The mask, as the interval of keys that a query sees and its inverse. Positions count from the sequence's start.
#pragma once

#include "core/sequence.h"

namespace fa {

// [begin, end); empty when end <= begin.
struct Interval {
  int begin, end;

  FA_INLINE bool empty() const { return end <= begin; }
  FA_INLINE int size() const { return max_of(end - begin, 0); }
  FA_INLINE bool contains(int position) const { return begin <= position && position < end; }
  FA_INLINE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  FA_INLINE Interval overlap(Interval other) const { return {max_of(begin, other.begin), min_of(end, other.end)}; }
  // The tiles of `block` positions that this interval touches.
  FA_INLINE Interval tiles(int block) const {
    return empty() ? Interval{0, 0} : Interval{begin / block, ceil_div(end, block)};
  }
};

// Both ends of either interval never decrease with the position, so a tile's first and last rows speak for it.
struct Mask {
  int len_q, len_k;
  int lowest, highest;  // a query sees a key when lowest <= key - query <= highest, within a chunk
  Chunks chunks;

  FA_INLINE Mask(const Window& window, const Sequence& sequence)
      : len_q(sequence.len_q),
        len_k(sequence.len_k),
        lowest(sequence.len_k - sequence.len_q - window.left),
        highest(sequence.len_k - sequence.len_q + window.right),
        chunks(window.chunks) {}

  // The key that lies on a query's diagonal is query + diagonal().
  FA_INLINE int diagonal() const { return len_k - len_q; }

  FA_INLINE Interval keys_of(int query) const {
    const int chunk = chunks.start_of(query + diagonal());
    return Interval{query + lowest, query + highest + 1}
        .overlap({chunk, chunk + chunks.size.value})
        .overlap({0, len_k});
  }
  FA_INLINE Interval queries_of(int key) const {
    const int chunk = chunks.start_of(key) - diagonal();
    return Interval{key - highest, key - lowest + 1}
        .overlap({chunk, chunk + chunks.size.value})
        .overlap({0, key < len_k ? len_q : 0});
  }

  // Keys that some live query of [first, first + count) sees.
  FA_INLINE Interval keys_of_any(int first, int count) const {
    return {keys_of(first).begin, first < len_q ? keys_of(min_of(first + count, len_q) - 1).end : 0};
  }
  // Keys that every live query of [first, first + count) sees: tiles inside it need no masking.
  FA_INLINE Interval keys_of_all(int first, int count) const {
    return {keys_of(min_of(first + count, len_q) - 1).begin, keys_of(first).end};
  }
  // Queries that see some live key of [first, first + count).
  FA_INLINE Interval queries_of_any(int first, int count) const {
    return {queries_of(first).begin, first < len_k ? queries_of(min_of(first + count, len_k) - 1).end : 0};
  }
  // Queries that see every key of [first, first + count): none, if some of these keys are not live.
  FA_INLINE Interval queries_of_all(int first, int count) const {
    return {queries_of(first + count - 1).begin, first + count <= len_k ? queries_of(first).end : 0};
  }

  // The same three, for kernels that serve both directions.
  template <Streams kStreams>
  FA_INLINE Interval met_by(int row) const {
    return kStreams == Streams::kKeys ? keys_of(row) : queries_of(row);
  }
  template <Streams kStreams>
  FA_INLINE Interval met_by_any(int first, int count) const {
    return kStreams == Streams::kKeys ? keys_of_any(first, count) : queries_of_any(first, count);
  }
  template <Streams kStreams>
  FA_INLINE Interval met_by_all(int first, int count) const {
    return kStreams == Streams::kKeys ? keys_of_all(first, count) : queries_of_all(first, count);
  }
};

}  // namespace fa
