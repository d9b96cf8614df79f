// A tile on its way from global memory to LDS. RDNA has no load that goes there directly, so the tile waits in the
// registers of all the block's waves while the one before it is in use.
#pragma once

#include "amd/common/key_stream.hpp"
#include "amd/rdna/operand_tile.hpp"

namespace fa::rdna {

// (row, chunk, word) of kRows evenly spaced rows from `first` on, padded with zeros to kChunks.
template <int kRows, int kChunks>
FA_DEVICE auto tile_view(const Rows& rows, int first) {
  using namespace ck_tile;
  const int row_words = rows.row_bytes / 4, chunks = rows.width / kChunkValues;
  // A buffer has 32-bit offsets, so the view begins at the tile. The buffer's range check finds its last row.
  auto view = make_naive_tensor_view<address_space_enum::global>(
      (int32_t*)rows.at(first), make_tuple(number<kRows>{}, chunks, number<kChunkWords>{}),
      make_tuple(row_words, number<kChunkWords>{}, number<1>{}), number<kChunkWords>{}, number<1>{});
  view.get_buffer_view().buffer_size_ = rows.bytes(first, kRows) / 4;
  return pad_tensor_view(view, make_tuple(number<kRows>{}, kChunks, number<kChunkWords>{}),
                         sequence<false, true, false>{});
}

// kRows rows of kWidth channels, dealt to kWaves waves in patches. FP8 rows are widened as they leave.
template <int kRows, int kWidth, int kWaves, bool kFp8 = false>
class StagedTile {
  static constexpr int kChunks = kWidth / kChunkValues;
  static constexpr int kWavesDown = min_of(kWaves, kRows / Patch::kRows), kWavesAcross = kWaves / kWavesDown;
  // A wave's patches lie one below another, and kStride chunks apart.
  static constexpr int kStride = kWavesAcross * Patch::kChunks;
  static constexpr int kDown = kRows / Patch::kRows / kWavesDown, kAcross = ceil_div(kChunks, kStride);
  static_assert(kWaves % kWavesDown == 0 && kRows % (kWavesDown * Patch::kRows) == 0 && kChunks % Patch::kChunks == 0);
  using Packet = typename GatheredTile<kFp8>::template Packet<kChunkValues>;

 public:
  // The first of this wave's rows.
  FA_DEVICE static int first_row() { return wave() / kWavesAcross * kDown * Patch::kRows; }

  // Evenly spaced rows from `first` on. Rows past their count and channels past their width read as zeros.
  FA_DEVICE void request(const Rows& rows, int first) {
    const auto padded = tile_view<kRows, kAcross * kStride>(rows, first);
    for_each_patch([&](Packet(&packets)[2], int row, int chunk) FA_LAMBDA {
      const Patch patch = load_share<Patch>(window_on<distribution::Patch>(padded, {row, chunk, 0}));
      packets[0] = patch.rows[0], packets[1] = patch.rows[1];
    });
  }

  // Rows that lie anywhere, and so beyond the reach of one view. Lane i of `source` knows row first_row() + i.
  FA_DEVICE void request(const GatheredTile<kFp8>& source) {
    static_assert(kDown * Patch::kRows <= kLanes);
    for_each_patch([&](Packet(&packets)[2], int row, int chunk) FA_LAMBDA {
      unrolled<2>([&](int index) FA_LAMBDA {
        packets[index] = source.for_row(row - first_row() + lane_index() / Patch::kChunks * 2 + index)
                             .template load<kChunkValues>(0, (chunk + lane_index() % Patch::kChunks) * kChunkValues);
      });
    });
  }

  // As the A operand of a GEMM that sums over the channels.
  FA_DEVICE void write(OperandTile<kRows, kWidth> tile, auto widener) {
    for_each_wide_patch<kWidth>(
        widener, [&](const Patch& patch, int row, int chunk) FA_LAMBDA { tile.write(patch, row, chunk); });
  }
  // The first kChannels channels, as the A operand of a GEMM that sums over the rows.
  template <int kChannels>
  FA_DEVICE void write_transposed(OperandTile<kChannels, kRows> tile, auto widener) {
    for_each_wide_patch<kChannels>(
        widener, [&](const Patch& patch, int row, int chunk) FA_LAMBDA { tile.write_transposed(patch, row, chunk); });
  }

 private:
  FA_DEVICE static uint32_t wave() { return wave_of_lane() % kWaves; }

  FA_DEVICE void for_each_patch(auto&& visit) {
    unrolled<kDown * kAcross>([&](int index) FA_LAMBDA {
      visit(packets_[index], first_row() + index / kAcross * Patch::kRows,
            wave() % kWavesAcross * Patch::kChunks + index % kAcross * kStride);
    });
  }
  template <int kChannels>
  FA_DEVICE void for_each_wide_patch(auto widener, auto&& visit) {
    for_each_patch([&](const Packet(&packets)[2], int row, int chunk) FA_LAMBDA {
      if (chunk * kChunkValues >= kChannels) return;
      const auto wide = [&](int index) FA_LAMBDA { return widener.template widen<kChunkValues>(packets[index]); };
      visit(Patch{{wide(0), wide(1)}}, row, chunk);
    });
  }

  Packet packets_[kDown * kAcross][2];
};

}  // namespace fa::rdna
