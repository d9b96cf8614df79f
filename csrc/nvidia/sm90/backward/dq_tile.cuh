// A tile of dQ in shared memory, on its way to the sums of dq_accumulator.cuh.
#pragma once

#include "nvidia/sm90/tile.cuh"

namespace fa::sm90 {

// 64 queries x 64 channels: two panels of floats, or one of rounded values.
using DqTile = Tile<kGroupRows, 2 * kPanelChannels>;
constexpr int kPanelFloats = kPanelRowBytes / sizeof(float);

// A consumer warp's 16 rows of a tile. stmatrix and ldmatrix move floats as if they were pairs.
class DqRows {
 public:
  using Part = Accumulator[kPanelChannels / 8];

  FA_DEVICE DqRows(DqTile& tile, int first_row) : tile_(tile), first_row_(first_row) {
    const int lane = fresh_lane_index();
    floats_ = tile.chunk_address(first_row + lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  // TMA drops the channels past the head size, and shared memory's bandwidth is scarce.
  template <int kBlocks>
  FA_DEVICE void store(const Accumulator (&part)[kBlocks], int channels = kPanelChannels) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (8 * block >= channels) continue;
      const auto word = [&](int index) { return __float_as_uint(part[block].value[index]); };
      store_matrices(tile_.further(floats_, 2 * block), word(0), word(1), word(2), word(3));
    }
  }

  // Stores the rounded sum of `part` and, unless it is alone, of what the tile holds.
  template <DType kDType, int kBlocks>
  FA_DEVICE void finish(const Accumulator (&part)[kBlocks], bool alone, float scale) const {
    Fragment rounded[kBlocks / 2];
#pragma unroll
    for (int step = 0; step < kBlocks / 2; ++step) {
      const Accumulator low = total(part, 2 * step, alone, scale), high = total(part, 2 * step + 1, alone, scale);
      rounded[step] = pack<kDType>(low, high);
    }
    __syncwarp();
    tile_.store_operands(rounded, first_row_, fresh_lane_index());
  }

  // The same for a dtype that is known only at run time. Floats stay in place, but in the order of their channels.
  FA_DEVICE void finish_as(DType dtype, const Part& part, bool alone, float scale) const {
    if (dtype == DType::kBf16) return finish<DType::kBf16>(part, alone, scale);
    if (dtype == DType::kFp16) return finish<DType::kFp16>(part, alone, scale);
    const int lane = fresh_lane_index();
    const uint32_t first = tile_.chunk_address(first_row_ + lane / 4, lane / 2 % 2) + lane % 2 * 8;
#pragma unroll
    for (int block = 0; block < kPanelChannels / 8; ++block) {
      const Accumulator sums = total(part, block, alone, scale);
      __syncwarp();
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        store_shared(tile_.further(first, 2 * block) + index / 2 * 8 * kPanelRowBytes + index % 2 * 4,
                     __float_as_uint(sums.value[index]));
      }
    }
  }

 private:
  FA_DEVICE Accumulator total(const Accumulator* part, int block, bool alone, float scale) const {
    const Fragment earlier = load_matrices(tile_.further(floats_, 2 * block));
    Accumulator sums = part[block];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (!alone) sums.value[index] += __uint_as_float(earlier.word[index]);
      sums.value[index] *= scale;
    }
    return sums;
  }

  DqTile& tile_;
  const int first_row_;
  uint32_t floats_;
};

}  // namespace fa::sm90
