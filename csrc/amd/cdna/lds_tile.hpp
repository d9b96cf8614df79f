// Layouts of a (rows x channels) tile of 16-bit elements in LDS, free of padding and of bank conflicts.
#pragma once

#include "amd/cdna/mfma.hpp"

namespace fa::cdna {

#if defined(__gfx950__)
FA_DEVICE Words<2> lds_read_transposed(const Lds<char>* __restrict__ address) {
  return __builtin_bit_cast(Words<2>, __builtin_amdgcn_ds_read_tr16_b64_v4i16((Lds<Vector<short, 4>>*)address));
}
#endif

// For a GEMM that sums over the channels, as Q K' does. Panels of 64 channels follow each other; within one, a row has
// eight 16-byte chunks, whose order is swizzled by the row.
template <int kRowCount, int kWidth>
struct KMajorTile {
  static_assert(kRowCount % 16 == 0 && kWidth % 64 == 0);
  static constexpr int kRows = kRowCount, kChannels = kWidth;
  static constexpr int kPanelBytes = kRows * 128, kBytes = kRows * kChannels * 2;
  static constexpr bool kTransposedOnWrite = false;

  // With 32 banks, the 8 rows that a read serves at once must differ in their chunk. With 64 banks, that goes for the
  // 8 rows of each parity, and a transposing read also needs rows r and r + 2 in different halves of the 128 bytes.
  FA_DEVICE static uint32_t swizzle(uint32_t row) { return kCdna4 ? (row & 2) << 1 | (row >> 2 & 3) : row & 7; }
  FA_DEVICE static uint32_t in_panel(uint32_t row, uint32_t channel) {
    return (row * 128 + channel * 2) ^ swizzle(row) * 16;
  }

  // Rows 32 * row_tile + lane_column(); channels 16 * step + 8 * lane_half() and the next seven.
  FA_DEVICE static Fragment fragment(const Lds<char>* tile, int row_tile, int step) {
    const Lds<char>* lane_address = tile + in_panel(lane_column(), step % 4 * 16 + 8 * lane_half());
    return lds_read<Fragment>(lane_address + (step / 4 * kPanelBytes + row_tile * 32 * 128));
  }
};

// For a GEMM that sums over the rows, as P V does: the A operand against a rounded accumulator whose rows are this
// tile's. A fragment's 32 channels are dealt so that each lane of the result gets 16 adjacent ones.
//
// On gfx950 the bytes are a KMajorTile's, which the reads transpose, so one copy can serve as both.
// Elsewhere the tile is transposed as it is written, into [step][half][channel tile][channel % 4][channel / 4][8 rows].
template <int kRowCount, int kWidth>
struct MnMajorTile : KMajorTile<kRowCount, kWidth> {
  using Base = KMajorTile<kRowCount, kWidth>;
  static constexpr bool kTransposedOnWrite = !kCdna4;

  // Where a channel's four rows from `row` on lie, when transposed on write.
  FA_DEVICE static uint32_t transposed(uint32_t row, uint32_t channel) {
    const uint32_t position = channel / 32 * 32 + channel % 4 * 8 + channel % 32 / 4;
    return ((row / 16 * 2 + row / 4 % 2) * kWidth + position) * 16 + (row & 8);
  }

  // Rows 16 * step to 16 * step + 15 of channels 32 * channel_tile to 32 * channel_tile + 31.
  FA_DEVICE static Fragment fragment(const Lds<char>* tile, int step, int channel_tile) {
#if defined(__gfx950__)
    // Each group of 16 lanes names four rows of 16 channels, four channels to a lane, and receives a channel to a lane.
    const uint32_t lane = lane_index();
    const uint32_t quad = lane % 2 * 4 + lane / 16 % 2 * 2 + lane / 2 % 2;
    Words<2> halves[2];
    unrolled<2>([&](int upper) FA_LAMBDA {
      const uint32_t row = 8 * upper + 4 * lane_half() + lane / 4 % 4;
      const Lds<char>* lane_address = tile + Base::in_panel(row, channel_tile % 2 * 32 + quad * 4);
      const Lds<char>* address = lane_address + (channel_tile / 2 * Base::kPanelBytes + step * 16 * 128);
      halves[upper] = lds_read_transposed(address);
    });
    return {halves[0].x, halves[0].y, halves[1].x, halves[1].y};
#else
    const Lds<char>* lane_address = tile + (lane_half() * kWidth + lane_column()) * 16;
    return lds_read<Fragment>(lane_address + (step * 2 * kWidth + channel_tile * 32) * 16);
#endif
  }
};

// Where A came from an MnMajorTile, the element of the result that holds channel 16 * lane_half() + index of the 32.
FA_DEVICE constexpr int element_of_channel(int index) { return kCdna4 ? index : index % 4 * 4 + index / 4; }

// Of such a result, channels 16 * lane_half() + 8 * octet and the next seven, scaled and rounded.
template <DType kDType>
FA_DEVICE Words<4> pack_channels(const Accumulator& result, int octet, float scale) {
  Words<4> packed;
  unrolled<4>([&](int word) FA_LAMBDA {
    const int index = 8 * octet + 2 * word;
    packed[word] =
        pack<kDType>(result[element_of_channel(index)] * scale, result[element_of_channel(index + 1)] * scale);
  });
  return packed;
}

}  // namespace fa::cdna
