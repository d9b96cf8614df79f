// Top-k attention as paged attention. Each query becomes a sequence of its own, the cache a pool of pages of one token,
// and the query's list of keys its row of the page table. Entries that do not count are left out of that row, so no
// attention kernel needs to know about lists.
#pragma once

#include "core/cache/rotary.h"
#include "core/mask/mask.h"

namespace fa {

struct KeyLists {
  static constexpr int kDescales = 3;

  Geometry geometry;
  Window window;
  const int32_t* positions;  // (query, top): the caller's gather_kv_indices
  int top;
  int entry_pages, row_pages;  // how many pages of one token lie between two entries of the cache, and two rows
  int32_t* pages;              // (query, top), of which each query fills the first counts[query]
  int32_t* counts;
  int heads_k;
  HeadValues descales[kDescales];
  float* query_descales[kDescales];  // (query, heads_k), or null where all sequences share the value

  struct Query {
    Sequence sequence;
    Interval seen;
    int64_t number;
  };

  FA_INLINE Query locate(int number) const {
    Span span{};
    span.batch = number / geometry.rows_q;
    span.row = number % geometry.rows_q;
    const TokenPlace token = locate_token(span, geometry.cu_seqlens_q, geometry.batch);
    const Sequence sequence = locate_sequence(geometry, token.sequence);
    const bool live = token.live && token.index < sequence.len_q;
    return {sequence, live ? Mask(window, sequence).keys_of(token.index) : Interval{0, 0}, number};
  }

  // How many of these entries of the query's list name a key that it sees.
  FA_INLINE int count(const Query& query, Interval entries) const {
    int total = 0;
    for (int i = entries.begin; i < entries.end; ++i) total += query.seen.contains(positions[query.number * top + i]);
    return total;
  }

  // Writes their pages into the query's row from `filled` on, and returns how much of the row is then filled.
  FA_INLINE int write(const Query& query, Interval entries, int filled) const {
    for (int i = entries.begin; i < entries.end; ++i) {
      const int position = positions[query.number * top + i];
      if (!query.seen.contains(position)) continue;
      const KeyPlace place = locate_key(geometry, query.sequence, position);
      pages[query.number * top + filled++] = place.batch * entry_pages + place.row * row_pages;
    }
    return filled;
  }

  FA_INLINE void finish(const Query& query, int filled) const {
    counts[query.number] = filled;
    for (int which = 0; which < kDescales; ++which) {
      for (int head = 0; query_descales[which] && head < heads_k; ++head) {
        query_descales[which][query.number * heads_k + head] = descales[which].get(query.sequence.index, head, 1.f);
      }
    }
  }
};

}  // namespace fa
