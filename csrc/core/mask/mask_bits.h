// Reads a plan's bits, which a kernel needs only in the tiles that its walk calls partial.
//
// "Own" rows are the ones that the kernel holds: queries, or keys in a plan for Streams::kQueries, whose bits are
// transposed. Any position may be asked for. Past the mask's edge the bits mean nothing, and Mask hides the scores.
#pragma once

#include "core/problem.h"

namespace fa {

// For one (sequence, query head), and the own rows of one cell.
class MaskBits {
 public:
  static constexpr int kSide = MaskCells::kSide;

  MaskBits() = default;
  FA_INLINE MaskBits(const MaskCells& cells, int sequence, int head, int own_row)
      : slots_(cells.slots + sequence * cells.batch_stride + head * cells.head_stride +
               int64_t{min_of<int>(cell_of(own_row), cells.last_own)} * cells.own_stride) {}

  // The first of two loads. It is the same for all the cell's rows, so a warp may make it early, and once.
  FA_INLINE int slot(const MaskCells& cells, int streamed_row) const {
    return slots_[min_of<int>(cell_of(streamed_row), cells.last_streamed)];
  }
  // The second: bit j is set if the own row meets streamed row j of the cell.
  FA_INLINE static uint64_t row(const MaskCells& cells, int slot, int own_row) { return *row_at(cells, slot, own_row); }
  // The half of that which holds `streamed_row`.
  FA_INLINE static uint32_t word(const MaskCells& cells, int slot, int own_row, int streamed_row) {
    return reinterpret_cast<const uint32_t*>(row_at(cells, slot, own_row))[streamed_row >> 5 & 1];
  }
  FA_INLINE static const uint64_t* row_at(const MaskCells& cells, uint32_t slot, int own_row) {
    return cells.bits + uint64_t{slot} * kSide + (own_row & (kSide - 1));
  }

 private:
  FA_INLINE static uint32_t cell_of(uint32_t row) { return row / kSide; }

  const int32_t* slots_;
};

}  // namespace fa
