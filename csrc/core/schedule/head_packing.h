// Packs several query heads of one GQA group into a tile's rows.
//
// A sequence with few queries would leave most rows of a tile empty, and yet stream all its keys once for each query
// head. So a tile may instead hold the same few queries of several heads, one head below the other. If those queries
// are a multiple of a warp's rows, each warp still has consecutive queries of one head, and needs no other change.
#pragma once

#include "core/problem.h"

namespace fa {

// A row of a tile, counted from the tile's first head and first query.
struct PackedRow {
  int head, query;
  bool live;  // false below the last head, where `head` repeats that one
};

struct HeadPacking {
  int heads;        // in a tile; a divisor of the group
  Divisor queries;  // of each head; a divisor of the tile's height, and a multiple or a divisor of 16

  FA_INLINE PackedRow row(int row) const {
    const int head = queries.quotient(row);
    return {min_of(head, heads - 1), row - head * queries.value, head < heads};
  }
};

// About how many tiles of so many queries cover one head of the batch.
inline double query_tiles(const Geometry& geometry, int queries) {
  const int64_t if_equal = int64_t{geometry.batch} * ceil_div(min_of(geometry.max_len_q, geometry.rows_q), queries);
  if (!geometry.cu_seqlens_q || int64_t{geometry.batch} * geometry.max_len_q == geometry.rows_q) return if_equal;
  // With unequal lengths, a sequence's last tile is half empty on average.
  return 1.0 * geometry.rows_q / queries + min_of(geometry.batch, geometry.rows_q) * (0.5 - 0.5 / queries);
}

// The packing with the fewest tiles, among those whose queries are a multiple of `granule`; 0 forbids any. It changes
// no bit of the result.
inline HeadPacking choose_packing(const Problem& problem, int block_q, int granule) {
  const int group = problem.group_size();
  int best_heads = 1, best_queries = block_q;
  double fewest = query_tiles(problem.geometry, block_q);
  for (int queries = block_q / 32 * 16; granule > 0 && queries >= granule && best_heads < group;
       queries = queries > 16 ? queries - 16 : queries / 2) {
    if (block_q % queries != 0 || queries % granule != 0) continue;
    int heads = min_of(block_q / queries, group);
    while (group % heads != 0) --heads;
    if (const double tiles = query_tiles(problem.geometry, queries) / heads; tiles < 0.97 * fewest) {
      best_heads = heads, best_queries = queries, fewest = tiles;
    }
  }
  return {best_heads, Divisor::of(best_queries)};
}

}  // namespace fa
