// A tile of byte rows in LDS, free of bank conflicts, and the copy that fills it.
#pragma once

#include "amd/cdna/byte_rows.hpp"
#include "amd/cdna/mfma.hpp"

namespace fa::cdna {

// Each group of 64 rows is dealt in turn to kRowBytes / 16 piles, which lie 16 bytes apart. That staggers neighbouring
// rows over the banks with no swizzle, so one address register reaches every fragment, and a pile is the 1,024
// adjacent bytes that a wave's load straight to LDS fills.
template <int kRowCount, int kBytesInRow>
struct LdsTile8 {
  static constexpr int kRows = kRowCount, kRowBytes = kBytesInRow;
  static constexpr int kGroupRows = min_of(kRows, 64), kPiles = kRowBytes / 16, kPileBytes = kGroupRows * 16;
  static constexpr int kBytes = kRows / kGroupRows * kPiles * (kPileBytes + 16);
  static_assert(kRows % kGroupRows == 0 && kGroupRows % 32 == 0 && kRowBytes >= 32 && 256 % kRowBytes == 0);

  FA_DEVICE static constexpr uint32_t address(uint32_t row) {
    return (row / kGroupRows * kPiles + row % kPiles) * (kPileBytes + 16) + row % kGroupRows / kPiles * kRowBytes;
  }
  // A copy counts the tile's bytes in the order in which they lie, without the gaps.
  FA_DEVICE static constexpr uint32_t address_of_byte(uint32_t byte) { return byte + byte / kPileBytes * 16; }
  FA_DEVICE static constexpr uint32_t row_of_byte(uint32_t byte) {
    const uint32_t pile = byte / kPileBytes;
    return pile / kPiles * kGroupRows + byte % kPileBytes / kRowBytes * kPiles + pile % kPiles;
  }

  // Row 32 * row_tile + lane_column(); bytes 32 * step + 16 * lane_half() and the next fifteen.
  FA_DEVICE static Fragment fragment(const Lds<char>* tile, int row_tile, int step, uint32_t lane = lane_offset()) {
    return lds_read<Fragment>(tile + lane + (address(32 * row_tile) + 32 * step));
  }
  // A loop can keep this behind refresh(), or the compiler adds up its terms again for each stage.
  FA_DEVICE static uint32_t lane_offset() { return address(lane_column()) + 16 * lane_half(); }
};

// From a row-major operand, for GEMMs that sum over channels.
template <int kRows, int kRowBytes>
struct RowMajorTile8 : LdsTile8<kRows, kRowBytes> {
  FA_DEVICE static uint32_t source_row(uint32_t row) { return row; }
};

// From a transposed operand: fragment(tile, channel_tile, step) is the A operand against the rounded elements of an
// accumulator for rows 32 * step on. The channels are permuted so that element s of the result holds channel
// 32 * channel_tile + 16 * lane_half() + s.
template <int kRows, int kWidth>
struct TransposedTile8 : LdsTile8<kWidth, kRows> {
  FA_DEVICE static uint32_t source_row(uint32_t row) { return (row & ~31u) | permuted_row(RowOrder::kMfma, row % 32); }
};

// Copies a GlobalByteTile in kParts loads for each thread. As with a TileCopy, a part is requested and later committed,
// or on gfx950 goes straight to LDS and needs wait_for_loads() before the barrier that publishes it.
template <class Tile, int kThreads>
struct TileCopy8 {
  static constexpr bool kDirect = kCdna4;
  static constexpr int kShare = Tile::kRows * Tile::kRowBytes / kThreads;
  static constexpr int kLoadBytes = kShare >= 16 ? 16 : kDirect ? 4 : kShare, kParts = kShare / kLoadBytes;
  static_assert(kShare >= 4 && (!kDirect || Tile::kPileBytes % (kWaveSize * kLoadBytes) == 0));

  Words<kLoadBytes / 4> packets[kParts];
  uint32_t wave = static_cast<uint32_t>(wave_index()) % (kThreads / kWaveSize);

  // Only a direct copy uses `tile`.
  FA_DEVICE void request(int part, const GlobalByteTile& source, LdsBytes tile) {
    const uint32_t byte = (part * kThreads + thread_index() % kThreads) * kLoadBytes;
    const uint32_t offset = source.offset(Tile::source_row(Tile::row_of_byte(byte)), byte % Tile::kRowBytes);
    if constexpr (kDirect) {
      source.buffer.load_to_lds<kLoadBytes>(offset, address(tile, part, wave * kWaveSize));
    } else {
      packets[part] = source.buffer.load<Words<kLoadBytes / 4>>(offset);
    }
  }

  FA_DEVICE void commit(int part, LdsBytes tile) const {
    if constexpr (!kDirect) lds_write(address(tile, part, thread_index() % kThreads), packets[part]);
  }

 private:
  FA_DEVICE static LdsBytes address(LdsBytes tile, int part, uint32_t thread) {
    static_assert(kThreads * kLoadBytes % Tile::kPileBytes == 0);
    return tile + Tile::address_of_byte(thread * kLoadBytes) + Tile::address_of_byte(part * kThreads * kLoadBytes);
  }
};

}  // namespace fa::cdna
