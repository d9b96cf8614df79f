// The GEMMs of the kernels for head sizes past 256, in which the warps divide the channels.
//
// A warp's registers hold 16 rows of only a quarter of the channels, of both the resident operand and the result. So
// four warps share a strip of 16 rows. Each finds its quarter's part of the scores, and all four add up the parts and
// work on the same scores. Each then multiplies them by its quarter of the streamed tile.
#pragma once

#include "nvidia/common/store_row.cuh"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80::wide {

constexpr int kQuarters = 4, kQuarterChannels = kMaxHeadDim / kQuarters;
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kResidentRows = kWarps / kQuarters * kStripRows;

FA_DEVICE int own_quarter() { return warp_index() % kQuarters; }
FA_DEVICE int own_first_row() { return warp_index() / kQuarters * kStripRows; }

// One row in global memory. With a tail, up to 64 more channels follow the first 512 in a tile.
struct RowParts {
  const void *main, *tail;
  int main_channels, tail_channels;  // 0 for a row of zeros
};

template <class Tile>
FA_DEVICE Tile own_quarter_of(Tile tile) {
  return {tile.base + own_quarter() * kQuarterChannels * kHalfBytes};
}

// The warp's quarter of its resident rows, and of their tail.
template <DType kDType, bool kHasTail = false>
class ResidentQuarter {
 public:
  FA_DEVICE void load(int half, const RowParts& row) {
    unrolled<2 * (kSteps + kHasTail)>([&](int chunk) {
      const bool main = chunk < 2 * kSteps;
      const int channel = own_quarter() * (main ? kQuarterChannels : 16) + chunk % (2 * kSteps) * kChunkChannels;
      const auto* words = static_cast<const uint32_t*>(main ? row.main : row.tail) + channel / 2 + lane_index() % 4;
      operands_[chunk / 2].word[chunk % 2 * 2 + half] =
          channel < (main ? row.main_channels : row.tail_channels) ? *words : 0;
    });
  }

  // Adds the warp's part of rows tile^T.
  template <int kBlocks, class Tile>
  FA_DEVICE void multiply(Accumulator (&scores)[1][kBlocks], Tile tile) const {
    gemm<kDType, 16 * (kSteps + kHasTail)>(
        scores, [&](int, int step) { return operands_[step]; },
        [&](int pair, int step) {
          return step < kSteps ? own_quarter_of(tile).load_b(16 * pair, 2 * step)
                               : tile.load_b(16 * pair, kMaxHeadDim / kChunkChannels + 2 * own_quarter());
        });
  }

 private:
  static constexpr int kSteps = kQuarterChannels / 16;
  Fragment operands_[kSteps + kHasTail];
};

// Where the warps of a strip add up their parts. The block needs a barrier between two uses.
template <int kBlocks>
struct ScoreExchange {
  float4 parts[kWarps][kBlocks][kWarpSize];

  // Every warp adds in the same order, and so gets the same bits.
  FA_DEVICE void add_up(Accumulator (&scores)[kBlocks]) {
    const int warp = warp_index();
    unrolled<kBlocks>([&](int block) { parts[warp][block][lane_index()] = bit_cast<float4>(scores[block]); });
    wait_at_barrier<kQuarters * kWarpSize>(1 + warp / kQuarters);
    unrolled<kQuarters * kBlocks>([&](int index) {
      const int quarter = index / kBlocks, block = index % kBlocks;
      const auto part = bit_cast<Accumulator>(parts[warp - own_quarter() + quarter][block][lane_index()]);
      unrolled<4>(
          [&](int i) { scores[block].value[i] = quarter ? scores[block].value[i] + part.value[i] : part.value[i]; });
    });
  }
};

// The warp's quarter of a result.
template <DType kDType>
struct QuarterSums {
  Accumulator sums[1][kQuarterChannels / 8] = {};

  template <int kBlocks, class Tile>
  FA_DEVICE void add(const Accumulator (&p)[1][kBlocks], Tile tile) {
    gemm_mn_major<kDType>(sums, rounded<kDType>(p), own_quarter_of(tile));
  }

  // `row` is the start of one of the lane's two rows, which has `channels` in all.
  FA_DEVICE void store(int half, uint16_t* row, int channels, float scale) const {
    const int first = own_quarter() * kQuarterChannels;
    store_row<kDType>(sums[0], half, row + first, channels - first, scale);
  }
  FA_DEVICE void store(int half, float* row, int channels) const {
    const int first = own_quarter() * kQuarterChannels;
    store_float_row(sums[0], half, row + first, channels - first);
  }
};

}  // namespace fa::sm80::wide
