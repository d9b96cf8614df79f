// A walk over a mask's list of tiles, for main loops that must not wait for the list.
#pragma once

#include "amd/common/row_cursor.hpp"

namespace fa::amd {

// A number for each step of a walk. Each lane keeps one step's, so a wave goes to memory once in kWaveSize steps.
// value_of(step) gives them, and the steps must come in order.
class StepValues {
 public:
  FA_DEVICE int first(int step, auto value_of) {
    values_ = value_of(step / kWaveSize * kWaveSize + lane_index());
    pin_value(values_);  // or every step would wait for the load that only this branch makes
    return in_lane(values_, step % kWaveSize);
  }
  FA_DEVICE int next(uint32_t step, auto value_of) {
    if (__builtin_expect(step % kWaveSize == 0, false)) first(step, value_of);
    return in_lane(values_, step % kWaveSize);
  }

 private:
  uint32_t values_;
};

// A ListedWalk that ends as an interval's does: the steps past its end lie past `rows`.
template <Streams kStreams, int kBlock>
class ListWalk {
 public:
  FA_DEVICE ListWalk(Interval rows, const TileLists& lists, int sequence, int head, int own_tile)
      : listed_(rows, lists, sequence, head, own_tile),
        rows_(rows),
        lists_(lists),
        sequence_(sequence),
        head_(head),
        own_tile_(own_tile) {}

  FA_DEVICE int steps() const { return listed_.steps(); }
  FA_DEVICE bool empty() const { return listed_.empty(); }
  FA_DEVICE int first_row(int step) const {
    return step < steps() ? listed_.first_row(step) : round_up(rows_.end, kBlock);
  }
  FA_DEVICE int steps_before(int tile) const {
    return ListWalk(rows_.overlap({0, tile * kBlock}), lists_, sequence_, head_, own_tile_).steps();
  }

 private:
  ListedWalk<kStreams, kBlock> listed_;
  Interval rows_;
  const TileLists& lists_;
  int sequence_, head_, own_tile_;
};

template <Streams kStreams, int kBlock>
class RowCursor<ListWalk<kStreams, kBlock>> {
 public:
  FA_DEVICE explicit RowCursor(const ListWalk<kStreams, kBlock>& walk, int step = 0, int offset = 0)
      : walk_(walk), step_(step), offset_(offset), first_(firsts_.first(step, first_row())) {}

  FA_DEVICE int row() const { return first_ + offset_; }
  FA_DEVICE int advance() {
    const int before = first_;
    first_ = firsts_.next(++step_, first_row());
    return first_ - before;
  }

 private:
  FA_DEVICE auto first_row() const {
    return [this](int step) FA_LAMBDA { return walk_.first_row(step); };
  }

  ListWalk<kStreams, kBlock> walk_;
  StepValues firsts_;
  int step_, offset_, first_;
};

template <Features kFeatures, Streams kStreams, int kBlock>
using WalkOf =
    std::conditional_t<has_any(kFeatures, kTileMask), ListWalk<kStreams, kBlock>, TileWalk<kStreams, kBlock>>;

}  // namespace fa::amd
