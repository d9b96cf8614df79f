// What a cache call does before it attends: it stores the new keys and values, and rotates a copy of the queries.
#pragma once

#include "core/cache/rotary.h"

namespace fa {

struct Append {
  static constexpr int kKeys = 0, kValues = 1, kQueries = 2, kMoves = 3;

  RowMove moves[kMoves];
  HeadValues descales[kMoves];    // what is stored is the value divided by this
  Geometry geometry;              // seqused_k holds the lengths before the append
  const int32_t* cu_seqlens_new;  // (batch + 1) when the new keys are ragged, or null
  int32_t* lengths_after;         // (batch), filled for ragged new keys
  const int32_t* rotary_seqlens;  // (batch) or null: the first new token's rotary position, in place of seqused_k
  bool queries_advance;           // otherwise every query takes the first new key's position

  bool wide() const { return moves[kKeys].wide() && moves[kValues].wide() && moves[kQueries].wide(); }

  // The first threads of the values' move also fill lengths_after.
  template <int kWidth>
  FA_INLINE int64_t spans(int which) const {
    return max_of<int64_t>(moves[which].spans<kWidth>(), which == kValues && lengths_after ? geometry.batch : 0);
  }

  template <int kWidth>
  FA_INLINE void run(int which, int64_t number) const {
    const RowMove& rows = moves[which];
    if (which == kValues && lengths_after && number < geometry.batch) add_length(static_cast<int>(number));
    if (number >= rows.spans<kWidth>()) return;
    const Span span = rows.locate<kWidth>(number);
    const bool queries = which == kQueries;
    const TokenPlace token = locate_token(span, queries ? geometry.cu_seqlens_q : cu_seqlens_new, geometry.batch);
    KeyPlace destination{span.batch, span.row};
    if (!token.live) return queries ? rows.move<kWidth>(span, destination, -1, 1.f) : void();
    const int64_t cached = cached_keys(token.sequence);
    if (!queries && !find_slot(token.sequence, cached + token.index, destination)) return;
    const int64_t position =
        (rotary_seqlens ? rotary_seqlens[token.sequence] : cached) + (!queries || queries_advance ? token.index : 0);
    rows.move<kWidth>(span, destination, position, descales[which].get(token.sequence, span.head, 1.f));
  }

 private:
  FA_INLINE int64_t cached_keys(int sequence) const { return max_of<int>(geometry.seqused_k[sequence], 0); }

  FA_INLINE void add_length(int sequence) const {
    const int tokens = moves[kKeys].rows;
    const int added = boundary(cu_seqlens_new, sequence + 1, geometry.batch, tokens) -
                      boundary(cu_seqlens_new, sequence, geometry.batch, tokens);
    lengths_after[sequence] = static_cast<int32_t>(min_of<int64_t>(cached_keys(sequence) + added, kMaxLength));
  }

  // A token with no slot of its own is dropped: bounding its place would overwrite another's.
  FA_INLINE bool find_slot(int sequence, int64_t position, KeyPlace& slot) const {
    if (position >= geometry.rows_k) return false;
    slot = {sequence, static_cast<int>(position)};
    if (geometry.block_table) slot = stated_page_place(geometry, sequence, slot.row);
    if (geometry.cache_batch_idx) slot.batch = geometry.cache_batch_idx[sequence];
    return slot.batch >= 0 && slot.batch < geometry.entries_k;
  }
};

}  // namespace fa
