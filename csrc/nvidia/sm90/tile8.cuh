// Tiles of the operands in core/quant/operands.h. To TMA and to shared memory, two bytes are one 16-bit element.
#pragma once

#include "core/quant/operands.h"
#include "nvidia/common/e4m3.cuh"
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

template <int kRows, int kWidth>
using RowMajorTile = Tile<kRows, kWidth / 2>;

// A row of this tile is one channel of kOperandRows rows of the operand.
template <int kWidth>
using TransposedTile = Tile<kWidth, kOperandRows / 2>;

// For a tensor of bytes.
inline Strided in_pairs(const Strided& tensor) {
  return {tensor.data, tensor.batch_stride / 2, tensor.row_stride / 2, tensor.head_stride / 2};
}

inline CUtensorMap row_major_map(const QuantizedOperand& operand, int heads, int box_rows) {
  const int64_t head_bytes = int64_t{operand.rows} * operand.row_bytes;
  return make_tensor_map(in_pairs({operand.data, heads * head_bytes, operand.row_bytes, head_bytes}), 2,
                         {operand.row_bytes / 2, operand.rows, heads, 1}, box_rows);
}

inline CUtensorMap transposed_map(const QuantizedOperand& operand, int heads) {
  const int width = operand.row_bytes;
  return make_tensor_map(in_pairs({operand.data, int64_t{operand.rows} * width, kOperandRows, kOperandRows * width}), 2,
                         {kOperandRows / 2, width, operand.rows / kOperandRows, heads}, width);
}

FA_DEVICE Origin row_major_origin(int row, int head) { return {row, head, 0}; }
FA_DEVICE Origin transposed_origin(int row, int head) { return {0, row / kOperandRows, head}; }

// An item that sees nothing may have no rows in the operands. It goes through one tile like any other, but loads from
// beyond their end, which gives zeros.
constexpr int kBeyondOperands = 1 << 30;

template <Streams kStreams>
struct QuantizedWork : TileWork<kStreams, kOperandRows> {
  using TileWork<kStreams, kOperandRows>::walk;
  QuantizedSequence start;

  FA_DEVICE void stream_operands(const Interval& seen, const Geometry& geometry, const int32_t* paged_rows_k) {
    this->stream(seen);
    start = seen.empty() ? QuantizedSequence{kBeyondOperands, kBeyondOperands}
                         : locate_quantized(geometry, paged_rows_k, this->sequence.index);
  }
  // The forward pass counts its steps down: `left` of them come after the tile in question.
  FA_DEVICE int first_key(int left) const { return walk.first_row(walk.steps() - 1 - left); }
  FA_DEVICE int tiles_below(int tile) const { return walk.steps() - walk.steps_before(tile - 1); }
  FA_DEVICE bool has_operands() const { return start.first_row_k != kBeyondOperands; }
};

}  // namespace fa::sm90
