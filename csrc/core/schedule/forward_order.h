// A forward kernel's work: tiles of queries, with packed heads and split keys where its instance declares them.
//
// The launcher gets a ForwardOrder from forward_order(), launches, and calls merge_split_items(). A block does this:
//
//   const ForwardItem item = order.locate(problem, index);  // index < order.count()
//   if (!item.live) return;
//   // Row r of the tile is query item.first_query + packed.query of head item.head + packed.head.
//   const PackedRow packed = order.packing.row(r);
//   ... online softmax over the key tiles that item.keys touches, which may be none ...
//   ... if item.slot < 0, end the rows as usual; otherwise leave them in order.parts ...
#pragma once

#include "core/schedule/head_packing.h"
#include "core/schedule/key_split.h"
#include "core/schedule/split.h"
#include "core/schedule/work_order.h"

namespace fa {

// What an instance declares.
struct ForwardTile {
  int block_q, block_k;
  int packs;  // a packed head's queries must be a multiple of this; 0: it does not pack
  bool splits_keys;

  template <class Config>
  static constexpr ForwardTile of() {
    return {Config::kBlockQ, Config::kBlockK, Config::kPacks, Config::kSplitsKeys};
  }
};

inline SplitLimits split_limits(const ForwardTile& tile, int workers, int num_splits) {
  return {workers, tile.block_k, !tile.splits_keys ? 1 : num_splits == 0 ? workers : num_splits, num_splits > 1};
}

struct ForwardItem : WorkItem {  // `head` is the first of the packed ones
  int first_query;
  // Those that some query of the tile sees. A part's end at whole tiles, except where the item's do, so the mask and
  // the loader need not know of the split. A part's are never empty.
  Interval keys;
  int slot;  // of a part's results; -1 for a whole item
};

// The results of parts, for each row of the tile. Dead rows need not be written.
struct Parts {
  PartStatistics* statistics;  // null if no item can be split
  float* partials;
  int rows, channels;  // block_q and head_dim_v

  FA_INLINE int64_t place(int slot, int row) const { return int64_t{slot} * rows + row; }
  // P V before normalisation, the sink, V's descale and dropout's scale. It is ignored if the row's sum is 0.
  FA_INLINE float* sums(int slot, int row) const { return partials + place(slot, row) * channels; }
  // As RowFinisher takes them.
  FA_INLINE void store_statistics(int slot, int row, float offset, float sum) const {
    statistics[place(slot, row)] = {offset, sum};
  }
};

// The numbers that a work list may hold in the host's place. A persistent block reads them once.
struct ForwardExtent {
  uint32_t items;
  KeySplit split;

  FA_INLINE uint32_t count() const { return items + split.all_parts() - split.items; }
};

struct ForwardOrder {
  WorkOrder tiles;  // which counts the heads of a tile as one
  HeadPacking packing;
  int block_k;
  KeySplit split;  // with a list, only a bound on items x parts
  Parts parts;

  // With a list, some of the last indices may have no work.
  FA_INLINE int64_t count() const { return tiles.count() + split.all_parts() - (tiles.list ? 0 : split.items); }

  FA_INLINE ForwardExtent extent() const {
    if (tiles.list) return {tiles.list->items, tiles.list->split};
    return {static_cast<uint32_t>(tiles.count()), split};
  }

  FA_INLINE ForwardItem locate(const Problem& problem, uint32_t index) const {
    const ForwardExtent all = extent();
    return index < all.count() ? locate(problem, all.split, index) : ForwardItem{};
  }

  // For an index below extent().count(). The parts come first, with those that read the same keys side by side.
  FA_INLINE ForwardItem locate(const Problem& problem, const KeySplit& split, uint32_t index) const {
    const bool is_part = index < static_cast<uint32_t>(split.all_parts());
    const uint32_t part = is_part ? index / split.items : split.parts - 1;
    ForwardItem item = whole_item(problem, index - part * split.items);
    if (!is_part) return item;
    const Shares shares = shares_of(item, split);
    const int begin = (item.keys.tiles(block_k).begin + part * shares.tiles_each) * block_k;
    item.live &= static_cast<int>(part) < shares.parts;
    if (shares.parts > 1) {
      item.keys = item.keys.overlap({begin, begin + shares.tiles_each * block_k});
      item.slot = index;
    }
    return item;
  }

  FA_INLINE ForwardItem whole_item(const Problem& problem, uint32_t number) const {
    ForwardItem item{tiles.locate_within(problem, number), 0, {}, -1};
    item.head *= packing.heads;
    item.first_query = item.tile * packing.queries.value;
    item.keys = Mask(problem.window, item.sequence).keys_of_any(item.first_query, packing.queries.value);
    return item;
  }

  // A short item has fewer parts than the split allows, and with one it stays whole. Part p of item i has the slot
  // p * split.items + i.
  struct Shares {
    int tiles_each, parts;
  };

  FA_INLINE Shares shares_of(const ForwardItem& whole, const KeySplit& split) const {
    const int steps = max_of(whole.keys.tiles(block_k).size(), 1), each = ceil_div(steps, split.parts);
    return {each, ceil_div(steps, each)};
  }
};

// One sequence's items, for a single tile of heads.
FA_INLINE Workload workload_of(const Window& window, const Sequence& sequence, int queries, int block_k) {
  const int tiles = ceil_div(sequence.len_q, queries);
  const Mask mask(window, sequence);
  const int longest = min_of(mask.keys_of_any(0, sequence.len_q).size(), window.width() + queries);
  const int middle = mask.keys_of_any(max_of(tiles - 1, 0) * queries / 2, queries).size();
  return {tiles, round_up(max_of(longest, 1), block_k), 1.f * tiles * max_of(middle, block_k)};
}

// By the caller's hints. Only its lengths are set.
inline Sequence longest_sequence(const Geometry& geometry) {
  Sequence longest{};
  longest.len_q = min_of(geometry.max_len_q, geometry.rows_q);
  longest.len_k = min_of(geometry.max_len_k, geometry.rows_k);
  return longest;
}

// The whole batch's, as far as the host can tell: every sequence is taken to be the longest, unless the tensors' sizes
// say otherwise.
inline Workload expected_workload(const Problem& problem, const HeadPacking& packing, int block_k) {
  const Geometry& geometry = problem.geometry;
  const Workload one = workload_of(problem.window, longest_sequence(geometry), packing.queries.value, block_k);
  const double items = query_tiles(geometry, packing.queries.value) * (problem.heads / packing.heads);
  const double mean = one.total / max_of(one.items, 1);
  return {static_cast<int>(min_of<double>(items + 0.5, kMaxLength)), one.longest, static_cast<float>(items * mean)};
}

}  // namespace fa
