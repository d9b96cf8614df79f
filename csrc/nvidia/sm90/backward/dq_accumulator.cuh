// Sums dQ over key tiles, which run in different blocks, with no pass before or after.
//
// Of the key tiles in a query tile's own walk, the first stores its part, the later ones add theirs, and the last loads
// the sum, adds its own part and writes dq. A counter says how many have been.
//
// A wait for that counter has no time-out, because it always ends. The walks in the two directions name the same pairs
// of tiles, and a sequence's boundaries are in order, so every key tile that is counted on is in the schedule. Blocks
// draw key tiles in order, and only while they run. So the earliest unfinished one is running, and waits for nothing.
#pragma once

#include "nvidia/sm90/backward/dq_counts.cuh"
#include "nvidia/sm90/backward/dq_tile.cuh"
#include "nvidia/sm90/store_staged.cuh"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

struct DqSums {
  CUtensorMap dq_map, sums_map;
  Strided sums;  // fp32, not yet scaled; each 8 channels lie in the order 0 2 4 6 1 3 5 7
  // In the order of an item's steps: (item's heads, warpgroup, query tile slot from the last, head among the item's).
  uint32_t* counters;
  int slots, item_heads;
  Patience patience = {};

  // `item_head` is the item's KV head, or its part of one.
  FA_DEVICE int counter(int item_head, int head, int group, int slot) const {
    return ((2 * item_head + group + 1) * slots - 1 - slot - item_head) * item_heads + head;
  }
};

// Passes a tile from the warp that writes it out to its consumer warpgroup, and back.
struct DqHandover {
  Barrier offered, staged;

  FA_DEVICE void init() {
    offered.init(1);
    staged.init(kGroupWarps);
  }
};

// For which query tiles a key tile is the first, and for which the last. The consumers ask at every step, so this sums
// up the query tiles' walks in two registers.
struct DqPlace {
  int first_from, last_before;

  FA_DEVICE bool is_first(int first_query) const { return first_query >= first_from; }
  FA_DEVICE bool is_last(int first_query) const { return first_query < last_before; }
};

// A key tile's place among those that add to one query tile, where a list gives them.
struct DqTurn {
  int word;

  FA_DEVICE static DqTurn of(int earlier, bool last) { return {2 * earlier + last}; }
  FA_DEVICE bool is_first() const { return word < 2; }
  FA_DEVICE bool is_last() const { return word & 1; }
  FA_DEVICE uint32_t earlier() const { return word >> 1; }
};

// A key tile, and its share in the sums.
template <class Work>
struct WithDqShare : Work {
  DqPlace place;
  Interval seen_keys;   // of the whole sequence
  int summed_queries;   // the sequence's length, or 0 if no query sees these keys
  uint32_t first_slot;  // of the sequence's query tiles

  template <int kQueries, int kKeys>
  FA_DEVICE void join_sums(const Problem& problem) {
    const Sequence& sequence = this->sequence;
    const int first_row = this->first_row;
    const Mask mask(problem.window, sequence);
    const Interval earlier = first_row > 0 ? mask.queries_of_any(first_row - kKeys, kKeys) : Interval{};
    const Interval later = mask.queries_of_any(first_row + kKeys, kKeys);
    place = {earlier.empty() ? 0 : earlier.end, later.empty() ? INT32_MAX : later.begin / kQueries * kQueries};
    summed_queries = mask.queries_of_any(first_row, kKeys).empty() ? 0 : sequence.len_q;
    seen_keys = mask.keys_of_any(0, sequence.len_q);
    first_slot = static_cast<uint32_t>(query_slots(problem.geometry, kQueries).first_slot(sequence.index));
  }
};

// A producer warp, which serves one consumer warpgroup.
template <int kQueries, int kKeys, int kParts = 1, bool kMayWriteFloats = false>
class DqWriter {
 public:
  FA_DEVICE DqWriter(const Problem& problem, const Gradients& gradients, const DqSums& sums, DqTile& tile,
                     DqHandover& handover)
      : problem_(problem), gradients_(gradients), sums_(sums), tile_(tile), handover_(handover) {}

  // Sees a warpgroup's part of a query tile through: kParts DqTiles, one below the other, from `row` and `channel` on.
  template <class Work>
  FA_DEVICE void take(const Work& work, int head, int first_query, int group, int row, int channel) {
    take_turn(work, head, first_query, group, row, channel, work.place.is_first(first_query),
              work.place.is_last(first_query), [&] { return earlier_tiles(work, first_query); });
  }

  // The same for a key tile that comes after earlier() others.
  template <class Work, class Earlier>
  FA_DEVICE void take_turn(const Work& work, int head, int first_query, int group, int row, int channel, bool first,
                           bool last, Earlier earlier) {
    // Shared memory answers slowly while GEMMs run, so everything is read from the item at once.
    const int rows = work.summed_queries - first_query - row;
    const uint32_t slot = work.first_slot + static_cast<uint32_t>(first_query) / kQueries;
    Origin origin = query_origin(work.sequence, first_query + row, head);
    const int panels = min(ceil_div(problem_.head_dim, kPanelFloats) - channel / kPanelFloats, 2);
    const bool live = rows > 0 && panels > 0, loads = live && last && !first;
    if (!loads) handover_.offered.arrive_as_warp();
    const int counter = sums_.counter(work.head, head, group, slot);
    const bool waits = live && !first;
    counts_.meet(waits, counter, waits && (last || gradients_.deterministic) ? earlier() : 1);
#pragma unroll 1
    for (int skipped = 0; skipped < kParts * kGroupRows; skipped += kGroupRows, origin.row += kGroupRows) {
      const bool has_rows = live && rows > skipped;
      if (skipped > 0 && !(loads && has_rows)) handover_.offered.arrive_as_warp();
      if (has_rows) {
        move_tile(origin, min(rows - skipped, kGroupRows), channel, panels, first, last);
      } else {
        wait_for_consumers();
      }
    }
    counts_.end_step(live && !last, counter);
  }

  FA_DEVICE void end_item() { counts_.publish<0>(); }

 private:
  // How many key tiles add to a query tile before this one.
  FA_DEVICE uint32_t earlier_tiles(const WorkTile& work, int first_query) const {
    const uint32_t tile = static_cast<uint32_t>(work.first_row) / kKeys;
    if (!problem_.window.bounded_left()) return tile;
    const TileWalk<Streams::kKeys, kKeys> walk(Mask(problem_.window, work.sequence), first_query, kQueries);
    return walk.steps_before(tile);
  }

  FA_DEVICE void move_tile(const Origin& origin, int rows, int channel, int panels, bool first, bool last) {
    const auto for_each_panel = [&](auto visit) {
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) visit(panel, channel + panel * kPanelFloats);
    };
    if (last && !first && elected()) {
      handover_.offered.arrive_expecting(panels * DqTile::kPanelBytes);
      for_each_panel([&](int panel, int from) {
        load_box(tile_.address(panel), sums_.sums_map, from, origin, handover_.offered);
      });
    }
    wait_for_consumers();
    const bool rounded = last && !(kMayWriteFloats && problem_.dtype == DType::kFp32);
    // The rows after a ragged sequence belong to the next one. They may receive zeros, and must not be overwritten.
    if (rows < kGroupRows && problem_.geometry.cu_seqlens_q) {
      if (rounded) return copy_panel<uint16_t>(0, gradients_.dq, origin, channel, rows);
      if (first || last) {
        const Strided& tensor = kMayWriteFloats && last ? gradients_.dq : sums_.sums;
        return for_each_panel([&](int panel, int from) { copy_panel<float>(panel, tensor, origin, from, rows); });
      }
      tile_.zero_rows(rows, kGroupRows, fresh_lane_index(), kWarpSize);
      __syncwarp();
    }
    if (elected()) {
      // On the consumers' side of the barrier, this fence would stall them until their stores had landed.
      fence_for_async_readers();
      if (rounded) {
        store_box(sums_.dq_map, tile_.address(), channel, origin);
      } else if (first || last) {
        const CUtensorMap& map = kMayWriteFloats && last ? sums_.dq_map : sums_.sums_map;
        for_each_panel([&](int panel, int from) { store_box(map, tile_.address(panel), from, origin); });
      } else {
        for_each_panel([&](int panel, int from) { add_box(sums_.sums_map, tile_.address(panel), from, origin); });
      }
      commit_boxes();
    }
    counts_.follow_copy();
    if (elected()) wait_until_boxes_are_read();
    __syncwarp();
  }

  FA_DEVICE void wait_for_consumers() {
    handover_.staged.wait(parity_);
    parity_ ^= 1;
    __syncwarp();
  }

  template <class Element>
  FA_DEVICE void copy_panel(int panel, const Strided& tensor, const Origin& origin, int channel, int rows) const {
    copy_rows<Element>(tile_, panel, 0, rows, tensor, origin, channel, problem_.head_dim);
    fence_for_async_readers();
    __syncwarp();
  }

  const Problem& problem_;
  const Gradients& gradients_;
  const DqSums& sums_;
  DqTile& tile_;
  DqHandover& handover_;
  DqCounts counts_{sums_.counters, sums_.patience};
  uint32_t parity_ = 0;
};

// One allocation: the sums, a work counter for the pass, and the sums' counters. open_backward() clears the counters.
struct DqWorkspace {
  DqSums sums;
  uint32_t* counters;
  int counter_count;
};

inline DqWorkspace new_dq_workspace(const Problem& problem, const Strided& dq, int block_q, const Launch& launch) {
  const Extents extents = query_extents(problem, problem.head_dim);
  const int64_t width = round_up(problem.head_dim, kPanelFloats), head_stride = width * extents.rows;
  const int64_t entry_stride = head_stride * extents.heads, floats = entry_stride * extents.entries;
  const int64_t slots = query_slots(problem.geometry, block_q).count();
  const int counter_count = checked_grid(1 + 2 * slots * problem.heads + kWarpSize, 1);  // DqCounts looks ahead
  void* memory = launch.workspace->allocate((floats + counter_count) * sizeof(float));
  uint32_t* counters = static_cast<uint32_t*>(memory) + floats;
  const Strided sums{memory, entry_stride, width, head_stride};
  return {{make_tensor_map(dq, element_bytes(problem.dtype), extents, kGroupRows),
           make_tensor_map(sums, sizeof(float), extents, kGroupRows), sums, counters + 1, static_cast<int>(slots),
           problem.group_size()},
          counters,
          counter_count};
}

}  // namespace fa::sm90
