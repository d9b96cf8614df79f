// What a cache call does before it attends: it stores the new keys and values, and rotates a copy of the queries.
#pragma once

#include "core/cache/rotary.h"

namespace fa {

struct Append {
  static constexpr int kKeys = 0, kValues = 1, kQueries = 2, kMoves = 3;

  RowMove moves[kMoves];
  HeadValues descales[kMoves];  // what is stored is the value divided by this
  Geometry geometry;            // seqused_k holds the lengths before the append
  bool queries_advance;         // otherwise every query takes the first new key's position

  FA_INLINE const RowMove& move(int which) const { return moves[which]; }

  template <int kWidth>
  FA_INLINE void run(int which, int64_t number) const {
    const RowMove& rows = moves[which];
    const Span span = rows.locate<kWidth>(number);
    const bool advances = which != kQueries || queries_advance;
    const int64_t position = int64_t{max_of<int>(geometry.seqused_k[span.batch], 0)} + (advances ? span.row : 0);
    KeyPlace destination{span.batch, span.row};
    if (which != kQueries) {
      // A token with no slot of its own is dropped: bounding its place would overwrite another's.
      if (position >= geometry.rows_k) return;
      destination.row = static_cast<int>(position);
      if (geometry.block_table) destination = stated_page_place(geometry, span.batch, destination.row);
      if (geometry.cache_batch_idx) destination.batch = geometry.cache_batch_idx[span.batch];
      if (destination.batch < 0 || destination.batch >= geometry.entries_k) return;
    }
    rows.move<kWidth>(span, destination, position, descales[which].get(span.batch, span.head, 1.f));
  }
};

}  // namespace fa
