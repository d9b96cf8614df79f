// Packs several query heads of one GQA group into a tile's rows.
//
// A sequence with few queries would leave most rows of a tile empty, and yet stream all its keys once for each query
// head. So a tile may instead hold the same few queries of several heads, one head below the other. The queries are a
// multiple of 16, so each warp still has consecutive queries of one head, and its masks and stores need no change.
#pragma once

#include "nvidia/sm90/sync.cuh"

namespace fa::sm90 {

// A consumer warp's rows, counted from its item's first head and first query.
struct WarpRows {
  int head, query;
  bool live;
};

struct HeadPacking {
  int heads;        // in a tile; a divisor of the group
  Divisor queries;  // of each head; a divisor of the tile's height

  // A warp below the last head has no rows to store.
  FA_DEVICE WarpRows rows_of(int warp) const {
    const int head = queries.quotient(warp * kWarpRows);
    return {min(head, heads - 1), queries.remainder(warp * kWarpRows), head < heads};
  }
};

// The packing with the fewest tiles. It changes no bit of the result.
inline HeadPacking choose_packing(const Problem& problem, int block_q) {
  const Geometry& geometry = problem.geometry;
  const auto tiles = [&](int heads, int queries) {
    const int64_t dense = int64_t{geometry.batch} * ceil_div(min_of(geometry.max_len_q, geometry.rows_q), queries);
    // In a ragged batch of unequal lengths, a sequence's last tile is half empty on average.
    const bool uneven = geometry.cu_seqlens_q && int64_t{geometry.batch} * geometry.max_len_q > geometry.rows_q;
    return (uneven ? 1.0 * geometry.rows_q / queries + geometry.batch / 2.0 : dense) / heads;
  };
  int best_heads = 1, best_queries = block_q;
  for (int heads = 2; heads * kWarpRows <= block_q; ++heads) {
    int queries = block_q / heads / kWarpRows * kWarpRows;
    while (block_q % queries != 0) queries -= kWarpRows;
    if (problem.group_size() % heads == 0 && tiles(heads, queries) < 0.97 * tiles(best_heads, best_queries)) {
      best_heads = heads, best_queries = queries;
    }
  }
  return {best_heads, Divisor::of(best_queries)};
}

}  // namespace fa::sm90
