// Deals a contiguous matrix to blocks, a tile each. A thread takes the same pack of several rows, so it works out its
// place, its partial pack and its weights once for all of them.
//
// In a pass, the block's threads lie along one or more rows, end to end. Here rows of 20 need 3 lanes each:
//
//   elements   | row 0 . . . . . . . . . . . . . . . . | row 1 . . . . . . . . . . . . . . . . |
//   packs      |               |               |               |               |               |
//   threads    | 0             | 1             | 2     | 3     | 4             | 5             |
//
// A row that is too wide for a block is cut into chunks, and each has a block of its own.
#pragma once

#include <numeric>

#include "portable/fused/team.cuh"

namespace fa::portable {

constexpr int kMostTileThreads = 320, kChunkLanes = 128;

// Such a row's ends fall inside packs, and make up much of it.
inline bool is_narrow_and_odd(int width) { return width % kPack != 0 && width < 320; }

// A pack must not touch three rows.
inline bool is_tileable(const Matrix& matrix, DType dtype, int rows, int width) {
  return !matrix || (width > kPack && dtype != DType::kFp32 && matrix.dtype == dtype && matrix[0].phase() == 0 &&
                     (rows == 1 || matrix.row_bytes == 2 * int64_t{width}));
}

struct Tiling {
  int rows, width;
  Divisor chunks = Divisor::of(1), lanes;  // of a row, and of a chunk
  int threads;                             // of a block
  int resident_blocks;                     // on a multiprocessor
  Divisor pass_rows;
  int tile_rows;  // of all its passes
  // A thread's rows must have one phase, which repeats every few rows. If a pass cannot hold that many, so many tiles
  // take turns at the rows.
  int interleaved;
  int pass_step;  // in rows
  int64_t pass_bytes;
  int row_lanes_log2 = 0;  // So many threads add up one of the tile's rows.
  int tiles;               // in the grid

  // `resident_threads` is what the kernel's registers allow.
  Tiling(int rows, int width, int passes, int resident_threads) : rows(rows), width(width) {
    const int period = kPack / std::gcd(width, kPack), packs = ceil_div(width + kPack - kPack / period, kPack);
    if (packs > kMostTileThreads) {
      chunks = Divisor::of(ceil_div(packs, kChunkLanes));
      take_chunks(passes);
    } else {
      take_whole_rows(packs, period, passes, resident_threads);
    }
    resident_blocks = resident_threads / threads, interleaved = ceil_div(period, pass_rows.value);
    pass_step = interleaved * pass_rows.value, pass_bytes = int64_t{2} * pass_step * width;
    tiles = ceil_div(rows, interleaved * tile_rows) * interleaved;
  }

  // A kernel calls this too, and so has these as constants.
  FA_INLINE void take_chunks(int passes) {
    static_assert(kChunkLanes == 1 << 7);
    lanes = {kChunkLanes, 1, 7}, pass_rows = {1, 1, 0};
    threads = kChunkLanes, tile_rows = passes, row_lanes_log2 = 5;
  }

  FA_INLINE int first_row(int tile) const {
    return (tile & -interleaved) * tile_rows + (tile & (interleaved - 1)) * pass_rows.value;
  }
  unsigned blocks() const { return checked_grid(int64_t{tiles} * chunks.value, threads); }

  // Keeps the grid to the blocks that run at once, each of which then takes several tiles. False if one row needs more.
  bool make_persistent(const Launch& launch) {
    tiles = min_of(tiles, launch.multiprocessors * resident_blocks / chunks.value & -interleaved);
    return tiles > 0;
  }

 private:
  // Chooses the rows of a pass that keep most lanes busy. Each of a tile's rows needs a thread.
  void take_whole_rows(int packs, int period, int passes, int resident_threads) {
    constexpr int kFewestThreads = 128;
    lanes = Divisor::of(packs);
    const int row_threads = max_of(lanes.value, passes);
    const int most = kMostTileThreads / row_threads;
    int most_busy = 0, step = period;
    while (step > most) step /= 2;
    for (int count = step; count <= most; count += step) {
      const int block = max_of(round_up(count * row_threads, kWarp), kFewestThreads);
      const int busy = count * lanes.value * (resident_threads / block);
      if (busy > most_busy) most_busy = busy, pass_rows = Divisor::of(count), threads = block;
    }
    tile_rows = passes * pass_rows.value;
    while (2 << row_lanes_log2 <= min_of(packs / max_of(passes, 5), kWarp)) ++row_lanes_log2;
  }
};

}  // namespace fa::portable
