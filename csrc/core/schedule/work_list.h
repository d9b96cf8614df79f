// A list of a batch's tiles, which a small kernel writes when only the device knows the lengths.
//
// It has one slot for each tile that holds work, so finding an item takes one load, and empty sequences cost nothing.
// The sequences with the longest items come first, so that the short ones even out the end.
#pragma once

#include "core/sequence.h"

namespace fa {

// The first `items` work items each have their keys split into `parts`, which run as items of their own.
struct KeySplit {
  int items = 0, parts = 1;

  FA_INLINE int all_parts() const { return items * parts; }
};

struct alignas(16) ListedSlot {
  Sequence sequence;
  int first_slot, tiles;  // of that sequence
};

// The slots follow it in memory.
struct alignas(16) WorkList {
  uint32_t items;  // slots x heads
  KeySplit split;
  uint32_t counter;  // starts at 0, for persistent blocks to draw from

  FA_INLINE ListedSlot* slots() { return reinterpret_cast<ListedSlot*>(this + 1); }
};

}  // namespace fa
