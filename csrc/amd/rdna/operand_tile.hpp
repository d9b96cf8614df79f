// A tile in LDS from which a GEMM takes its A operand: kRows rows, each of kDepth 16-bit terms of the sum.
//
// It is laid out as [chunk of the depth][row], in slots of 16 bytes. LDS serves eight lanes' slots at once if they
// differ modulo 8. Three kinds of access must do so, and the spare slots see to that:
//   reading a fragment          8 rows of one chunk: adjacent rows, or on gfx11 rows 0, 8, 1, 9 and so on;
//   writing a patch             8 chunks of one row, so a chunk takes an odd number of slots;
//   writing a transposed patch  8 rows that lie eight apart, so 16 rows take 18 slots.
#pragma once

#include "amd/rdna/windows.hpp"

namespace fa::rdna {

// A lane's share of 8 rows x 8 chunks.
struct Patch {
  static constexpr int kRows = 8, kChunks = 8;
  Chunk rows[2];
};

template <int kRows, int kDepth>
class OperandTile {
  // In words: to the next row, to the row eight further, to the row 16 further, and to the next chunk.
  static constexpr int kRow = (kGfx11 ? 2 : 1) * kChunkWords, kEightRows = (kGfx11 ? 1 : 9) * kChunkWords;
  static constexpr int kSixteenRows = 18 * kChunkWords, kChunk = kRows / 16 * kSixteenRows + kChunkWords;

 public:
  struct alignas(16) Storage {
    int32_t words[kDepth / kChunkValues * kChunk];
  };

  FA_DEVICE OperandTile(Storage& storage) : words_(storage.words) {}

  // The part from this row and this term on, both multiples of 16.
  FA_DEVICE OperandTile from(int row, int term) const { return OperandTile(at(row, term / kChunkValues)); }

  FA_DEVICE Fragment fragment(int row_tile, int depth_tile) const {
    return load_share<Fragment>(
        lds_window<distribution::Operand, kEightRows, kRow, kChunk, 1>(at(row_tile * kWmmaRows, 2 * depth_tile)));
  }

  // These take the patch's place in the tile that it came from.
  FA_DEVICE void write(const Patch& patch, int row, int chunk) const {
    store_share(lds_window<distribution::Patch, kRow, kChunk, 1>(at(row, chunk)), patch);
  }
  // A patch with one chunk for each lane, which may begin at a multiple of 4 rows.
  template <class Encoding>
  FA_DEVICE void write(const Chunk& own, uint32_t row, int chunk) const {
    store_share(lds_window<Encoding, kRow, kChunk, 1>(at(row, chunk) + row % 8 * kRow), own);
  }
  FA_DEVICE void write_transposed(const Patch& patch, int row, int chunk) const {
    Words<kChunkValues> pairs;
    unrolled<kChunkWords>([&](int word) FA_LAMBDA {
      pairs[2 * word] = low_halves(patch.rows[0][word], patch.rows[1][word]);
      pairs[2 * word + 1] = high_halves(patch.rows[0][word], patch.rows[1][word]);
    });
    store_share(lds_window<distribution::TransposedPatch, kSixteenRows, kEightRows, kRow, 1>(
                    at(chunk * kChunkValues, row / kChunkValues)),
                pairs);
  }

 private:
  FA_DEVICE explicit OperandTile(int32_t* words) : words_(words) {}

  // `row` is a multiple of 8.
  FA_DEVICE int32_t* at(uint32_t row, uint32_t chunk) const {
    return words_ + (row / 16 * kSixteenRows + row / 8 % 2 * kEightRows + chunk * kChunk);
  }

  int32_t* words_;
};

}  // namespace fa::rdna
