// Follows a TileWalk, for loaders that run some steps ahead of their main loop.
#pragma once

#include "amd/common/buffer.hpp"
#include "core/mask/tile_walk.h"

namespace fa::amd {

// The compiler may compute a mask's intervals on the vector unit, and would then test them there in every step.
FA_DEVICE Interval uniform(Interval rows) { return {uniform(rows.begin), uniform(rows.end)}; }

// Names the row `offset` rows into each tile of a walk in turn, from `step` on. Past the walk's end it names rows past
// the last one, which loaders read as zeros and masks hide.
template <class Walk>
class RowCursor {
 public:
  FA_DEVICE explicit RowCursor(const Walk& walk, int step = 0, int offset = 0)
      : walk_(walk), step_(step), first_(walk.first_row(step)), row_(first_ + offset) {}

  FA_DEVICE int row() const { return row_; }
  // Returns the distance moved.
  FA_DEVICE int advance() {
    const int rows = walk_.row_after(step_++, first_) - first_;
    first_ += rows;
    row_ += rows;
    return rows;
  }
  FA_DEVICE RowCursor shifted(int rows) const { return RowCursor(walk_, step_, row_ - first_ + rows); }

 private:
  Walk walk_;
  int step_, first_, row_;
};

// Tiles of kRows evenly spaced 16-bit rows, from each row that a cursor names. Rows past the count read as zeros.
// scalar_address() may cost a loop an instruction or two, which a caller can spare it by making its inputs scalar.
template <int kRows, class Walk, bool kScalarAddress = true>
class DenseStream {
 public:
  struct Source : GlobalTile {
    FA_DEVICE Source for_row(uint32_t) const { return *this; }
  };

  FA_DEVICE DenseStream(const Rows& rows, const RowCursor<Walk>& cursor) : rows_(rows), cursor_(cursor) {
    rows_.skip(cursor.row());
    if constexpr (kScalarAddress) rows_.data = scalar_address(rows_.data);
  }

  FA_DEVICE Source next() {
    const GlobalTile tile = rows_.tile(0, kRows);
    rows_.skip(cursor_.advance());
    return {tile};
  }

 private:
  Rows rows_;
  RowCursor<Walk> cursor_;
};

}  // namespace fa::amd
