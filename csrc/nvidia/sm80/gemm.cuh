// A warp's GEMMs. Their results lie in strips of 16 rows, each made of blocks of 8 columns; a step sums
// over 16.
#pragma once

#include "nvidia/common/score_tile.cuh"
#include "nvidia/common/smem_tile.cuh"

namespace fa::sm80 {

using namespace nvidia;

constexpr int kStripRows = 16;
constexpr int kHalfBytes = 2;
constexpr int kChunkChannels = kChunkBytes / kHalfBytes;

template <int kRows, int kChannels>
using HalfTile = SharedTile<kRows, kChannels * kHalfBytes>;

template <int kCount, class Visit>
FA_DEVICE void unrolled(Visit visit) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) visit(index);
}

// Calls visit(value) for a lane's row `row`, which is half row % 2 of strip row / 2.
template <int kStrips, int kBlocks, class Visit>
FA_DEVICE void for_each_in_row(Accumulator (&tile)[kStrips][kBlocks], int row, Visit visit) {
  unrolled<2 * kBlocks>([&](int column) { visit(tile[row / 2][column / 2].value[row % 2 * 2 + column % 2]); });
}

// Runs `body` if `wanted`. ptxas would turn an `if` into predicated instructions, which cost issue slots even when they
// are off; around a loop it must branch.
template <class Body>
FA_DEVICE void rarely(bool wanted, Body body) {
  int repeats = wanted;
#pragma unroll 1
  while (repeats) {
    body();
    asm volatile("sub.s32 %0, %0, 1;" : "+r"(repeats));
  }
}

// A copy in shared memory, for what a block reads too seldom to deserve registers. The whole block calls this, once.
template <class Record>
FA_DEVICE const Record& set_aside(const Record& record) {
  __shared__ Record copy;
  if (threadIdx.x == 0) copy = record;
  __syncthreads();
  return copy;
}
// Room for those copies, with the padding up to the first tile.
constexpr int kAsideBytes = 256;

// The same tile from `row` on, a multiple of 8.
template <int kRows, int kRowBytes>
FA_DEVICE SharedTile<kRows, kRowBytes> rows_from(SharedTile<kRows, kRowBytes> tile, int row) {
  return {tile.base + row * kRowBytes};
}

// Starts copying `rows` rows of one head, from `row` on. The rest of the tile becomes zeros.
template <int kThreads, class Tile>
FA_DEVICE void start_rows(Tile tile, const Strided& tensor, int batch, int row, int head, int rows, int channels) {
  tile.template fill_async<kThreads>(tensor.at<const uint16_t>(batch, row, head), tensor.row_stride * kHalfBytes, rows,
                                     channels / kChunkChannels);
}

// load_a(strip, step) gives an A operand, and load_b(pair, step) the B operands of two blocks.
template <DType kDType, int kDepth, int kStrips, int kBlocks, class A, class B>
FA_DEVICE void gemm(Accumulator (&sum)[kStrips][kBlocks], const A& load_a, const B& load_b) {
  static_assert(kDepth % 16 == 0 && kBlocks % 2 == 0);
  unrolled<kDepth / 16>([&](int step) {
    Fragment a[kStrips];
    unrolled<kStrips>([&](int strip) { a[strip] = load_a(strip, step); });
    unrolled<kBlocks / 2>([&](int pair) {
      const Fragment b = load_b(pair, step);
      unrolled<kStrips>([&](int strip) {
        mma<kDType>(sum[strip][2 * pair], a[strip], b.word[0], b.word[1]);
        mma<kDType>(sum[strip][2 * pair + 1], a[strip], b.word[2], b.word[3]);
      });
    });
  });
}

// sum += A tile^T. The tile is K-major: its channels are summed, and its rows become the columns.
template <DType kDType, int kStrips, int kBlocks, class A, int kRows, int kRowBytes>
FA_DEVICE void gemm_k_major(Accumulator (&sum)[kStrips][kBlocks], const A& load_a, SharedTile<kRows, kRowBytes> tile) {
  gemm<kDType, kRowBytes / kHalfBytes>(sum, load_a,
                                       [&](int pair, int step) { return tile.load_b(16 * pair, 2 * step); });
}

// sum += A tile. The tile is MN-major: its rows are summed, and its channels from `channel` on become the columns.
template <DType kDType, int kStrips, int kBlocks, class A, int kRows, int kRowBytes>
FA_DEVICE void gemm_mn_major(Accumulator (&sum)[kStrips][kBlocks], const A& load_a, SharedTile<kRows, kRowBytes> tile,
                             uint32_t channel = 0) {
  gemm<kDType, kRows>(sum, load_a, [&](int pair, int step) {
    return tile.load_b_transposed(16 * step, channel / kChunkChannels + 2 * pair);
  });
}

// As A operands: a tile's leading rows, and an earlier GEMM's result, rounded.
template <class Tile>
FA_DEVICE auto operand_a(Tile tile) {
  return [tile](int strip, int step) { return tile.load_a(kStripRows * strip, 2 * step); };
}

template <DType kDType, int kStrips, int kBlocks>
FA_DEVICE auto rounded(const Accumulator (&tile)[kStrips][kBlocks]) {
  return [&tile](int strip, int step) { return pack<kDType>(tile[strip][2 * step], tile[strip][2 * step + 1]); };
}

// The rows that stay with a block for its whole life, as the A operand of each warp's strips.
template <int kThreads, int kRows, int kChannels, int kStrips, bool kInRegisters>
class ResidentRows {
 public:
  using Tile = HalfTile<kRows, kChannels>;
  static constexpr int kBytes = kInRegisters ? 0 : Tile::kBytes;

  FA_DEVICE ResidentRows(uint32_t address, int warp_row) : tile_{address}, warp_row_(warp_row) {}

  // Takes start_rows' arguments. In shared memory, the rows arrive with the next group of copies.
  FA_DEVICE void start(const Strided& tensor, int batch, int row, int head, int rows, int channels) {
    if constexpr (kInRegisters) {
      unrolled<2 * kStrips>([&](int half) {
        const int own_row = warp_row_ + lane_row(half);
        const auto* words = reinterpret_cast<const uint32_t*>(tensor.at<uint16_t>(batch, row + own_row, head));
        const int live_channels = own_row < rows ? channels : 0;
        unrolled<kChannels / kChunkChannels>([&](int chunk) {
          operands_[half / 2][chunk / 2].word[chunk % 2 * 2 + half % 2] =
              chunk * kChunkChannels < live_channels ? words[4 * chunk + lane_index() % 4] : 0;
        });
      });
    } else {
      start_rows<kThreads>(tile_, tensor, batch, row, head, rows, channels);
    }
  }

  FA_DEVICE Fragment operator()(int strip, int step) const {
    if constexpr (kInRegisters) return operands_[strip][step];
    return operand_a(rows_from(tile_, warp_row_))(strip, step);
  }

  FA_DEVICE Tile tile() const { return tile_; }

 private:
  Tile tile_;
  int warp_row_;
  Fragment operands_[kStrips][kChannels / 16];
};

}  // namespace fa::sm80
