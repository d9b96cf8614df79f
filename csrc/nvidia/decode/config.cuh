// How the four consumer warps of a decode block divide a segment.
//
// As many warps as its rows need take 16 each, and the others repeat those rows on other keys of each tile. Their
// results meet in shared memory, in the epilogue.
//
// Config adds kStages, the tiles in the pipeline, and kResidentBlocks, the blocks that fit on a multiprocessor.
#pragma once

#include "core/schedule/split.h"
#include "nvidia/common/smem_tile.cuh"

namespace fa::nvidia {

constexpr int kStepRows = 16, kStepKeys = 16;

constexpr int kDecodeWarps = 4, kDecodeThreads = kDecodeWarps * kWarpSize;

struct WarpRoles {
  int row_warps, key_warps;
  int first_row, first_key;  // of this warp

  FA_DEVICE explicit WarpRoles(int rows) {
    const int shift = (rows > kStepRows) + (rows > 2 * kStepRows), warp = threadIdx.x / kWarpSize;
    row_warps = 1 << shift;
    key_warps = kDecodeWarps >> shift;
    first_row = (warp & (row_warps - 1)) * kStepRows;
    first_key = (warp >> shift) * kStepKeys;
  }
};

template <class Config>
struct WarpResults {
  static constexpr int kRows = kDecodeWarps * kStepRows;
  PartStatistics statistics[kRows];
  alignas(16) float sums[kRows][Config::kHeadDimV + 8];  // padded against bank conflicts
};

}  // namespace fa::nvidia
