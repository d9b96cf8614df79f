// The tiles that stream past some resident rows: how many, which, and whether one needs masking.
//
// The forward pass holds queries and streams keys; the backward pass mostly does the reverse. A main loop counts steps
// and asks here where each lies, so it does not depend on the tiles being consecutive.
#pragma once

#include <type_traits>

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
  // As ListedWalk's, so that one main loop serves both.
  FA_INLINE TileWalk(Interval rows, const TileLists&, int /* sequence */, int /* head */, int /* own_tile */)
      : TileWalk(rows) {}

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
  FA_INLINE constexpr bool partial(int /* step */) const { return false; }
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

// The same, less the tiles that a boolean mask hides. Without such a mask it is the whole interval.
//
// Where a step lies is a load from global memory, so a main loop should ask a step ahead. Steps past either end are
// safe to ask for, and give the nearest tile.
template <Streams kStreams, int kBlock, Order kOrder = Order::kAscending>
class ListedWalk {
 public:
  struct Entry {
    int word;

    FA_INLINE int tile() const { return word >> 1; }
    FA_INLINE int first_row() const { return tile() * kBlock; }
    // Whether the tile needs the plan's bits. TileMasking says, as ever, whether it needs Mask.
    FA_INLINE bool partial() const { return word & 1; }
  };

  ListedWalk() = default;
  // `rows` are the streamed rows that Mask lets the own tile meet, and `head` is a query head.
  FA_INLINE ListedWalk(Interval rows, const TileLists& lists, int sequence, int head, int own_tile)
      : entries_(nullptr) {
    const Interval tiles = rows.tiles(kBlock);
    first_word_ = 2 * tiles.begin;
    steps_ = tiles.size();
    if (!lists.data || steps_ == 0) return;
    const int32_t* before = lists.of(sequence, head, own_tile);
    const int skipped = before[tiles.begin];
    steps_ = before[tiles.end] - skipped;
    first_word_ += 1;
    if (steps_ > 0) entries_ = before + lists.tiles + 1 + skipped;
  }

  FA_INLINE int steps() const { return steps_; }
  FA_INLINE bool empty() const { return steps_ == 0; }
  FA_INLINE Entry entry(int step) const {
    const int index = max_of(min_of(kOrder == Order::kAscending ? step : steps_ - 1 - step, steps_ - 1), 0);
    return {entries_ ? entries_[index] : first_word_ + 2 * index};
  }
  FA_INLINE int tile(int step) const { return entry(step).tile(); }
  FA_INLINE int first_row(int step) const { return entry(step).first_row(); }
  FA_INLINE bool partial(int step) const { return entry(step).partial(); }
  FA_INLINE int row_after(int step, int /* first_row */) const { return first_row(step + 1); }

  // The one tile of an empty walk is hidden by Mask, or else is partial and has no bit set.
  FA_INLINE ListedWalk at_least_one() const {
    ListedWalk walk = *this;
    walk.steps_ = max_of(steps_, 1);
    return walk;
  }

 private:
  const int32_t* entries_;  // null when the tiles are consecutive
  int first_word_, steps_;
};

template <Features kFeatures, Streams kStreams, int kBlock, Order kOrder = Order::kAscending>
using WalkFor = std::conditional_t<has_any(kFeatures, kTileMask), ListedWalk<kStreams, kBlock, kOrder>,
                                   TileWalk<kStreams, kBlock, kOrder>>;

// Which runs of kRows streamed rows hold a score that is hidden from some resident rows, usually one warp's.
template <Streams kStreams, int kRows>
struct TileMasking {
  // No masking is needed from any of `unmasked_starts` rows on, the first of which is `unmasked_begin`.
  int unmasked_begin;
  uint32_t unmasked_starts;

  TileMasking() = default;
  FA_INLINE TileMasking(const Mask& mask, int first, int count)
      : TileMasking(mask.met_by_all<kStreams>(first, count)) {}
  FA_INLINE explicit TileMasking(Interval unmasked)
      : unmasked_begin(unmasked.begin), unmasked_starts(max_of(unmasked.size() - (kRows - 1), 0)) {}

  FA_INLINE bool needed(int first_row) const {
    return static_cast<uint32_t>(first_row - unmasked_begin) >= unmasked_starts;
  }
};

}  // namespace fa
