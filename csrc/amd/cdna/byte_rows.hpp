// Rows of bytes in global memory: a quantized operand in either layout, or an FP8 tensor that is read in place.
#pragma once

#include "amd/cdna/arch.hpp"
#include "amd/common/buffer.hpp"
#include "core/quant/operands.h"

namespace fa::cdna {

// Up to 256 rows. Rows past the count and bytes past the width read as zeros.
struct GlobalByteTile {
  Buffer buffer;
  uint32_t stride, width;

  FA_DEVICE uint32_t offset(uint32_t row, uint32_t byte) const {
    return byte < width ? row * stride + byte : kOutOfRange;
  }
};

// The first `count` rows of one (sequence, head).
struct ByteRows {
  const uint8_t* data;
  uint32_t stride, width;
  int count;

  FA_DEVICE static ByteRows of(const QuantizedOperand& operand, int head, int first_row, int count, uint32_t width) {
    return {operand.at(head, first_row), width, width, count};
  }

  // Rows [first, first + size), for any first >= 0.
  FA_DEVICE GlobalByteTile tile(int first, int size) const {
    const int live = min_of(count - first, size);
    const uint32_t bytes = ((live - 1) * stride + width) & -live >> 31;  // 0 without rows, and no branch
    return {Buffer(data + uint64_t{stride} * static_cast<uint32_t>(first), bytes), stride, width};
  }
};

// The same in a transposed operand, whose tiles have a row for each channel.
template <int kWidth>
struct TransposedBytes {
  const uint8_t* data;
  int count;

  FA_DEVICE static TransposedBytes of(const QuantizedOperand& operand, int head, int first_row, int count) {
    return {operand.at(head, first_row), count};
  }

  // `size` divides kOperandRows and `first`. A tile that begins at or past the count reads as zeros.
  FA_DEVICE GlobalByteTile tile(int first, int size) const {
    const uint32_t within = static_cast<uint32_t>(first) % kOperandRows;
    const uint32_t bytes = ((kWidth - 1) * kOperandRows + size) & (first - count) >> 31;
    return {Buffer(data + (uint64_t{first - within} * kWidth + within), bytes), kOperandRows, kOperandRows};
  }
};

}  // namespace fa::cdna
