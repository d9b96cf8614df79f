// An order for key tiles that sum dQ in memory.
//
// A head's key tiles follow one another through the same query tiles. They wait for each other if they start too close
// together, and miss the cache if they start too far apart. So a few lanes alternate, each going through its heads one
// by one. Each lane starts a fraction of a head after the one before, which under a causal mask keeps the mean length
// of the running items, and with it the time between starts, the same throughout.
#pragma once

#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

struct BackwardItem : WorkItem {
  int last_part = -1;  // of the heads that end the schedule in parts
};

struct StaggeredSchedule : Schedule {
  uint32_t lanes = 0;  // 0: the plain order
  uint32_t last_heads = 0, last_parts = 0;

  using Schedule::Schedule;

  // So many heads at the end of a dense batch will come last, with each key tile in `parts`. Call this first.
  void end_in_parts(int heads, int parts) {
    order.last_pairs = last_heads = heads;
    last_parts = parts;
    count = checked_grid(order.count() - int64_t{heads} * order.slots.per_dense_sequence() + last_items(), 1);
  }

  // A key tile should have streamed `rows_apart` queries when the next of its head starts.
  // Leaves the plain order to ragged batches, windows, chunks and groups of query heads, and to calls with few heads.
  void stagger(const Problem& problem, int rows_apart, const Launch& launch) {
    const Geometry& geometry = problem.geometry;
    const int64_t tiles = order.slots.per_dense_sequence(), pairs = int64_t{geometry.batch} * order.heads - last_heads;
    if (geometry.cu_seqlens_q || geometry.cu_seqlens_k || problem.window.bounded_left()) return;
    if (order.heads != problem.heads || order.across_batch || tiles < 4) return;
    // The host cannot see what a boolean mask hides, and takes it to be as much as a causal one does.
    const bool causal = problem.window.bounded_right() || problem.has_boolean_mask();
    const int64_t mean_rows = max_of(geometry.rows_q - causal * min_of(geometry.rows_q, geometry.rows_k) / 2, 1);
    const int64_t wanted = ceil_div(int64_t{rows_apart} * launch.multiprocessors, mean_rows);
    if (pairs < 2 * wanted) return;
    lanes = static_cast<uint32_t>(wanted);
    order = {order.slots, order.heads, 1, order.tiles_keys};
    count = checked_grid(((pairs - 1) * tiles / lanes + tiles) * lanes + last_items(), 1);
  }

  // An index before a lane's start or after its end gives no live item.
  FA_DEVICE BackwardItem locate(const Problem& problem, uint32_t index) const {
    if (index >= count - last_items()) {
      const uint32_t tiles = order.slots.per_dense_sequence(), within = index - (count - last_items());
      const int head = within / last_parts / tiles, tile = within / last_parts % tiles;
      return {{locate_sequence(problem.geometry, order.slots.batch - 1),
               static_cast<int>(order.heads - last_heads + head), tile, true},
              static_cast<int>(head * last_parts + within % last_parts)};
    }
    if (lanes > 0) {
      const uint32_t tiles = order.slots.per_dense_sequence(), lane = index % lanes;
      const uint32_t place = index / lanes - lane * tiles / lanes, pair = place / tiles * lanes + lane;
      if (static_cast<int>(place) < 0 || pair >= static_cast<uint32_t>(order.slots.batch * order.heads) - last_heads)
        return {};
      index = pair * tiles + place % tiles;
    }
    return {order.locate(problem, index)};
  }

 private:
  FA_INLINE uint32_t last_items() const { return last_heads * last_parts * order.slots.per_dense_sequence(); }
};

}  // namespace fa::sm90
