// Deals a contiguous matrix to blocks, a tile each. A thread takes the same pack of several rows, so it works out its
// place, its partial pack and its weights once for all of them.
//
// In a pass, the block's threads lie along one or more rows, end to end. Here rows of 20 need 3 lanes each:
//
//   elements   | row 0 . . . . . . . . . . . . . . . . | row 1 . . . . . . . . . . . . . . . . |
//   packs      |               |               |               |               |               |
//   threads    | 0             | 1             | 2     | 3     | 4             | 5             |
//
// A thread's rows must have one phase, which repeats every few rows. So its passes lie a multiple of that apart. A row
// that is too wide for a block is cut into chunks (chunks.cuh).
#pragma once

#include <numeric>

#include "portable/fused/team.cuh"

namespace fa::portable {

constexpr int kMostTileThreads = 320;

// Such a row's ends fall inside packs, and make up much of it.
inline bool is_narrow_and_odd(int width) { return width % kPack != 0 && width < 320; }

// A pack must not touch three rows.
inline bool is_tileable(const Matrix& matrix, DType dtype, int rows, int width) {
  return !matrix || (width > kPack && dtype != DType::kFp32 && matrix.dtype == dtype && matrix[0].phase() == 0 &&
                     (rows == 1 || matrix.row_bytes == 2 * int64_t{width}));
}

// After so many rows, the phases repeat.
inline int period_of(int width) { return kPack / std::gcd(width, kPack); }
// In its worst phase.
inline int packs_of_row(int width) { return ceil_div(width + kPack - kPack / period_of(width), kPack); }

struct Tiling {
  int rows, width;
  Divisor chunks = Divisor::of(1), lanes;  // of a row, and of a chunk
  int threads;                             // of a block
  Divisor pass_rows;
  int tile_rows;    // of all its passes
  int interleaved;  // So many tiles take turns at the rows. A power of two.
  int pass_step;    // in rows
  int64_t pass_bytes;
  int row_lanes_log2 = 0;  // So many threads add up one of the tile's rows.
  int tiles;               // in the grid

  // A block for each tile, which has as many rows in a pass as keeps most lanes busy, and a thread for every `turns` of
  // its rows. `resident_threads` is what the kernel's registers allow.
  static Tiling once(int rows, int width, int passes, int resident_threads, int turns = 1) {
    constexpr int kFewestThreads = 128;
    Tiling tiling{rows, width};
    const int lanes = packs_of_row(width), spacing = max_of(lanes, passes / turns), most = kMostTileThreads / spacing;
    int most_busy = 0, pass_rows = 0, step = period_of(width);
    while (step > most) step /= 2;
    for (int count = step; count <= most; count += step) {
      const int block = max_of(round_up(count * spacing, kWarp), kFewestThreads);
      const int busy = count * lanes * (resident_threads / block);
      if (busy > most_busy) most_busy = busy, pass_rows = count, tiling.threads = block;
    }
    tiling.interleaved = ceil_div(period_of(width), pass_rows);
    tiling.tiles = ceil_div(rows, tiling.interleaved * passes * pass_rows) * tiling.interleaved;
    tiling.lay_out(lanes, pass_rows, passes, tiling.interleaved, lanes / max_of(passes, 5));
    return tiling;
  }

  FA_INLINE int first_row(int tile) const {
    return (tile & -interleaved) * tile_rows + (tile & (interleaved - 1)) * pass_rows.value;
  }
  unsigned blocks() const { return checked_grid(int64_t{tiles} * chunks.value, threads); }

  // For `most_tiles` blocks, or groups of them, that each take tile after tile.
  void lay_out_persistent(int chunk_lanes, int rows_of_pass, int passes, int most_tiles, int most_row_lanes) {
    lay_out(chunk_lanes, rows_of_pass, passes, most_tiles, most_row_lanes);
    interleaved = kMaxExtent, tiles = ceil_div(min_of(rows, pass_step), rows_of_pass);
  }

  void lay_out(int chunk_lanes, int rows_of_pass, int passes, int tiles_between_passes, int most_row_lanes) {
    lanes = Divisor::of(chunk_lanes), pass_rows = Divisor::of(rows_of_pass), tile_rows = passes * rows_of_pass;
    pass_step = tiles_between_passes * rows_of_pass, pass_bytes = int64_t{2} * pass_step * width;
    while (2 << row_lanes_log2 <= min_of(most_row_lanes, kWarp)) ++row_lanes_log2;
  }
};

}  // namespace fa::portable
