// The tiles that stream past some resident rows: how many, which, and whether one needs masking.
//
// The forward pass holds queries and streams keys; the backward pass mostly does the reverse. A main loop counts steps
// and asks here where each lies, so it does not depend on the tiles being consecutive.
#pragma once

#include "core/mask/mask.h"

namespace fa {

enum class Order { kAscending, kDescending };

// Tiles have kBlock rows, and begin at its multiples.
template <Streams kStreams, int kBlock, Order kOrder = Order::kAscending>
class TileWalk {
 public:
  TileWalk() = default;
  // Every tile that one of the resident rows [first, first + count) meets.
  FA_INLINE TileWalk(const Mask& mask, int first, int count) : TileWalk(mask.met_by_any<kStreams>(first, count)) {}
  FA_INLINE explicit TileWalk(Interval rows) {
    const Interval tiles = rows.tiles(kBlock);
    first_tile_ = tiles.begin;
    steps_ = tiles.end - tiles.begin;
  }

  FA_INLINE static TileWalk over_tiles(Interval tiles) {
    TileWalk walk;
    walk.first_tile_ = tiles.begin;
    walk.steps_ = tiles.end - tiles.begin;
    return walk;
  }

  FA_INLINE int steps() const { return steps_; }
  FA_INLINE bool empty() const { return steps_ == 0; }
  FA_INLINE int tile(int step) const { return first_tile_ + (kOrder == Order::kAscending ? step : steps_ - 1 - step); }
  FA_INLINE int first_row(int step) const { return tile(step) * kBlock; }
  // first_row(step + 1), from first_row(step). Over an interval it needs no register but the one that it moves.
  FA_INLINE int row_after(int /* step */, int first_row) const {
    return first_row + (kOrder == Order::kAscending ? kBlock : -kBlock);
  }
  // How many steps come before the one that takes `tile`, whether or not there is one.
  FA_INLINE int steps_before(int tile) const {
    return clamp_to(kOrder == Order::kAscending ? tile - first_tile_ : first_tile_ + steps_ - 1 - tile, 0, steps_);
  }

  // For a pipeline that cannot skip an item: an empty walk becomes one tile, all of it masked.
  FA_INLINE TileWalk at_least_one() const {
    TileWalk walk = *this;
    walk.steps_ = max_of(steps_, 1);
    return walk;
  }

 private:
  int first_tile_, steps_;
};

// Which runs of kRows streamed rows hold a score that is hidden from some resident rows, usually one warp's.
template <Streams kStreams, int kRows>
struct TileMasking {
  // No masking is needed from any of `unmasked_starts` rows on, the first of which is `unmasked_begin`.
  int unmasked_begin;
  uint32_t unmasked_starts;

  TileMasking() = default;
  FA_INLINE TileMasking(const Mask& mask, int first, int count) {
    const Interval unmasked = mask.met_by_all<kStreams>(first, count);
    unmasked_begin = unmasked.begin;
    unmasked_starts = max_of(unmasked.size() - (kRows - 1), 0);
  }

  FA_INLINE bool needed(int first_row) const {
    return static_cast<uint32_t>(first_row - unmasked_begin) >= unmasked_starts;
  }
};

}  // namespace fa
