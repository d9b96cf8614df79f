// Numbers a call's (sequence, head, tile) work items so that neighbours share cached data and long items come first.
//
// Sequence s of a ragged batch owns the tile slots from first_slot(s) on: boundary(s) / block, plus one spare slot for
// each earlier sequence. That needs no prefix sum and no trust in max_seqlen; a binary search inverts it. Kernels with
// many items for each slot take a work list instead.
#pragma once

#include "core/schedule/work_list.h"

namespace fa {

struct WorkItem {
  Sequence sequence;
  int head;   // a query head when tiling queries, a KV head when tiling keys
  int tile;   // covers the sequence's rows from tile * block on
  bool live;  // false for a spare slot, and for a sequence that is left to the decode kernel
};

struct TileSlots {
  const int32_t* cu_seqlens;
  int batch, rows, block;

  FA_INLINE int per_dense_sequence() const { return ceil_div(rows, block); }
  FA_INLINE int64_t first_slot(int number) const {
    if (!cu_seqlens) return int64_t{number} * per_dense_sequence();
    return boundary(cu_seqlens, number, batch, rows) / block + number + 1;
  }
  FA_INLINE int64_t count() const {
    return cu_seqlens ? int64_t{rows} / block + batch + 2 : int64_t{batch} * per_dense_sequence();
  }
};

FA_INLINE TileSlots query_slots(const Geometry& geometry, int block) {
  return {geometry.cu_seqlens_q, geometry.batch, geometry.rows_q, block};
}

FA_INLINE TileSlots key_slots(const Geometry& geometry, int block) {
  return {geometry.cu_seqlens_k, geometry.batch, geometry.rows_k, block};
}

struct WorkOrder {
  TileSlots slots;
  int heads;
  int heads_together;  // so many (sequence, head) pairs run tile by tile, before the next ones start
  bool tiles_keys;     // key tiles run first to last and query tiles last to first: longest first, when causal
  // The last pairs of a dense batch instead run `band` tiles of one pair at a time, and band by band.
  int last_pairs = 0, band = 1;
  WorkList* list = nullptr;  // optional; the host's listed() adds it
  // In a dense batch without a list, neighbouring pairs are one head of several sequences, which may share a bias.
  bool across_batch = false;

  // With a list, the last indices have no work. The host refuses a call for which this passes 2^31 - 1.
  FA_INLINE int64_t count() const { return slots.count() * heads; }

  // The longest item of the last group would outlast the others on `blocks` blocks. So it grows until it has work to
  // fill that time, and bands keep a pair's tiles together in the cache.
  void end_evenly(int blocks) {
    const int tiles = slots.per_dense_sequence();
    if (slots.cu_seqlens || list || tiles < 12) return;
    last_pairs = static_cast<int>(min_of<int64_t>(ceil_div(2 * blocks, tiles), int64_t{slots.batch} * heads));
    band = clamp_to(tiles / 4, 4, 8);
  }

  // The same for a kernel whose keys are small enough for the cache to hold a larger last group, without bands.
  void end_with_shortest_items(int blocks) { end_evenly(blocks * 3 / 2), band = 1; }

  FA_INLINE WorkItem locate(const Problem& problem, uint32_t index) const {
    return list && index >= list->items ? WorkItem{} : locate_within(problem, index);
  }

  // With a list, the index must be below its items.
  FA_INLINE WorkItem locate_within(const Problem& problem, uint32_t index) const {
    if (list) {
      const ListedSlot slot = list->slots()[index / static_cast<uint32_t>(heads)];
      const Place place = in_strips(index - slot.first_slot * heads, heads, heads_together, slot.tiles);
      return {slot.sequence, static_cast<int>(place.across), tile_at(place.along, slot.tiles), true};
    }
    int number = 0;
    uint32_t tiles = slots.per_dense_sequence();
    uint32_t pairs = slots.batch * heads;
    if (slots.cu_seqlens) {
      number = sequence_at(index / static_cast<uint32_t>(heads));
      const int first = static_cast<int>(slots.first_slot(number));
      index -= first * heads;
      tiles = static_cast<int>(slots.first_slot(number + 1)) - first;
      pairs = heads;
    }
    pairs -= last_pairs;
    uint32_t pair, step;
    if (index < pairs * tiles) {
      const Place place = in_strips(index, pairs, heads_together, tiles);
      pair = place.across, step = place.along;
    } else {
      const Place place = in_strips(index - pairs * tiles, tiles, band, last_pairs);
      pair = pairs + place.along, step = place.across;
    }
    const uint32_t period = across_batch ? slots.batch : heads, slow = pair / period, fast = pair % period;
    number += across_batch ? fast : slow;

    WorkItem item{locate_sequence(problem.geometry, number), static_cast<int>(across_batch ? slow : fast),
                  tile_at(step, tiles), false};
    item.live = item.tile * slots.block < tiled_rows(problem, number, item.sequence);
    return item;
  }

  FA_INLINE int tiled_rows(const Problem& problem, int number, const Sequence& sequence) const {
    return tiles_keys ? sequence.owned_k : left_to_decode(problem, number, sequence) ? 0 : sequence.len_q;
  }

 private:
  FA_INLINE int tile_at(uint32_t step, uint32_t tiles) const { return tiles_keys ? step : tiles - 1 - step; }

  struct Place {
    uint32_t across, along;
  };

  // Walks a rectangle in strips of up to `strip`, each from end to end.
  FA_INLINE static Place in_strips(uint32_t index, uint32_t breadth, uint32_t strip, uint32_t length) {
    const uint32_t full = min_of(strip, breadth);
    const uint32_t first = index / (full * length) * full;
    const uint32_t width = min_of(full, breadth - first), within = index - first * length;
    return {first + within % width, within / width};
  }

  // Keeps first_slot(low) <= slot < first_slot(high).
  FA_INLINE int sequence_at(int slot) const {
    int low = -1, high = slots.batch + 1;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (slots.first_slot(middle) <= slot) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

namespace detail {

// How many of `pairs` heads to run together so that their streamed data fits the cache, in groups of equal size.
inline int heads_that_fit(int64_t cache_bytes, int64_t bytes_per_head, int64_t pairs) {
  const int64_t most = max_of<int64_t>(cache_bytes / max_of<int64_t>(bytes_per_head, 1), 1);
  return static_cast<int>(ceil_div(pairs, ceil_div(pairs, most)));
}

inline int64_t kv_pairs(const Problem& problem) {
  return int64_t{problem.heads_k} * (problem.geometry.cu_seqlens_q ? 1 : problem.geometry.batch);
}

}  // namespace detail

// Tiles of queries, each streaming its head's K and V. `cache_bytes` is the share of L2 that these may fill.
inline WorkOrder query_tile_order(const Problem& problem, int block, int64_t cache_bytes) {
  const int64_t bytes =
      int64_t{problem.geometry.max_len_k} * (problem.head_dim + problem.head_dim_v) * element_bytes(problem.kv_dtype);
  const int together = detail::heads_that_fit(cache_bytes, bytes, detail::kv_pairs(problem)) * problem.group_size();
  return {query_slots(problem.geometry, block), problem.heads, together, false};
}

// Tiles of keys, each streaming Q, dO and the dQ accumulator of every query head in its group.
inline WorkOrder key_tile_order(const Problem& problem, int block, int64_t cache_bytes) {
  const int64_t row_bytes =
      (problem.head_dim + problem.head_dim_v) * element_bytes(problem.dtype) + problem.head_dim * 4;
  // Most sequences of a ragged batch are shorter than the longest, and need their KV heads together to fill a GPU.
  const int64_t bytes =
      problem.geometry.max_len_q * row_bytes * (problem.geometry.cu_seqlens_q ? 1 : problem.group_size());
  const int together = detail::heads_that_fit(cache_bytes, bytes, detail::kv_pairs(problem));
  return {key_slots(problem.geometry, block), problem.heads_k, together, true};
}

}  // namespace fa
