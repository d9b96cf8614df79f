// The operands of core/quant/operands.h on gfx12. To tiles, views and fragments, two bytes are one 16-bit value.
#pragma once

#include "amd/common/fp8.hpp"
#include "amd/rdna/own_row.hpp"
#include "amd/rdna/staged_tile.hpp"
#include "core/quant/operands.h"

namespace fa::rdna {

// The terms of a GEMM that one fragment covers.
constexpr int kFragmentBytes = 2 * kWmmaRows;

template <int kRows, int kBytes>
using ByteTile = OperandTile<kRows, kBytes / 2>;

// `count` rows of `bytes` each, `stride` bytes apart.
FA_DEVICE Rows byte_rows(const uint8_t* first, int64_t stride, int count, int bytes) {
  return {Strided{const_cast<uint8_t*>(first), 0, stride / 2, 0}, 0, 0, 0, count, bytes / 2};
}

// One (sequence, head) of an operand, as far as a block streams it.
template <int kWidth>
struct OperandRows {
  const uint8_t* data;
  const float* scales;
  int end;  // positive

  FA_DEVICE OperandRows(const QuantizedOperand& operand, int head, int first_row, int end)
      : data(operand.at(head, first_row)), scales(operand.scale_at(head, first_row)), end(end) {}

  FA_DEVICE Rows row_major() const { return byte_rows(data, kWidth, end, kWidth); }

  // The kScaleRows rows from `first` on, as one row for each channel. Past the end there are none.
  FA_DEVICE Rows transposed(uint32_t first) const {
    const uint32_t within = first % kOperandRows;
    const int channels = static_cast<int>(first) < end ? kWidth : 0;
    return byte_rows(data + (uint64_t{first - within} * kWidth + within), kOperandRows, channels, kScaleRows);
  }

  // A scalar load, which gfx12 counts apart from all others. Rows past the end repeat the last scale.
  FA_DEVICE float scale(int row) const {
    using Scalar = const __attribute__((address_space(4))) float;
    return ((Scalar*)scales)[static_cast<uint32_t>(min_of(row, end - 1)) / kScaleRows];
  }
};

// Like StagedTile, but a lane has one chunk of each patch, and rows may be as short as 64 bytes. The eight lanes that
// LDS serves at once then take two rows that lie four apart.
template <int kRows, int kBytes, int kWaves>
class StagedBytes {
  static constexpr int kChunks = kBytes / sizeof(Chunk), kPatchChunks = min_of(kChunks, 8);
  static constexpr int kPatchRows = kLanes / kPatchChunks, kAcross = kChunks / kPatchChunks;
  static constexpr int kDown = kRows / kPatchRows / kWaves;
  static_assert(kDown * kPatchRows * kWaves == kRows);
  template <int... kValues>
  using Of = ck_tile::sequence<kValues...>;
  using Encoding = ck_tile::tile_distribution_encoding<
      Of<>, ck_tile::tuple<Of<kPatchRows / 4, 4>, Of<kPatchChunks>, Of<kChunkWords>>, ck_tile::tuple<Of<1, 1, 2>>,
      ck_tile::tuple<Of<1, 0, 0>>,  // lane: row % 4, row / 4, chunk
      Of<3>, Of<0>>;                // register: word

 public:
  FA_DEVICE void request(const Rows& rows, int first) {
    const auto view = tile_view<kRows, kChunks>(rows, first);
    for_each_patch([&](Chunk& own, int row, int chunk)
                       FA_LAMBDA { own = load_share<Chunk>(window_on<Encoding>(view, {row, chunk, 0})); });
  }

  FA_DEVICE void write(ByteTile<kRows, kBytes> tile) {
    for_each_patch([&](const Chunk& own, int row, int chunk)
                       FA_LAMBDA { tile.template write<Encoding>(own, row, chunk); });
  }

 private:
  FA_DEVICE void for_each_patch(auto&& visit) {
    unrolled<kDown * kAcross>([&](int index) FA_LAMBDA {
      visit(chunks_[index], (wave_of_lane() % kWaves + index / kAcross * kWaves) * kPatchRows,
            index % kAcross * kPatchChunks);
    });
  }

  Chunk chunks_[kDown * kAcross];
};

// Rounds two accumulators to the B operand of a GEMM that sums over their 32 rows, in RowOrder::kWmma.
// round(four) makes a word of four floats.
FA_DEVICE Fragment to_byte_operand(const Accumulator* pair, auto&& round) {
  Fragment operand;
  unrolled<4>([&](int word) FA_LAMBDA {
    const Accumulator& tile = pair[word / 2];
    const int first = word % 2 * 4;
    const float four[] = {tile[first], tile[first + 1], tile[first + 2], tile[first + 3]};
    operand[word] = round(four);
  });
  return operand;
}

// Stores a lane's row of `tensor` from `first_channel` on, in a dtype that is known only at run time.
template <int kCount>
FA_DEVICE void store_row_as(DType dtype, const Strided& tensor, int64_t offset, int width, int first_channel,
                            const Accumulator (&sums)[kCount], float factor, bool idle) {
  const OwnRow row{static_cast<char*>(tensor.data) + offset * element_bytes(dtype), width, first_channel};
  if (dtype == DType::kBf16) {
    row.store<DType::kBf16>(sums, factor, idle);
  } else if (dtype == DType::kFp16) {
    row.store<DType::kFp16>(sums, factor, idle);
  } else {
    row.store<DType::kFp32>(sums, factor, idle);
  }
}

}  // namespace fa::rdna
