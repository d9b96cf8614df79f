// An order for key tiles that sum dQ in memory.
//
// A head's key tiles follow one another through the same query tiles. They wait for each other if they start too close
// together, and miss the cache if they start too far apart. So a few lanes alternate, each going through its heads one
// by one. Each lane starts a fraction of a head after the one before, which under a causal mask keeps the mean length
// of the running items, and with it the time between starts, the same throughout.
#pragma once

#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

struct StaggeredSchedule : Schedule {
  uint32_t lanes = 0;  // 0: the plain order

  using Schedule::Schedule;

  // A key tile should have streamed `rows_apart` queries when the next of its head starts.
  // Leaves the plain order to ragged batches, windows, chunks and groups of query heads, and to calls with few heads.
  void stagger(const Problem& problem, int rows_apart, const Launch& launch) {
    const Geometry& geometry = problem.geometry;
    const int64_t tiles = order.slots.per_dense_sequence(), pairs = int64_t{geometry.batch} * order.heads;
    if (geometry.cu_seqlens_q || geometry.cu_seqlens_k || problem.window.bounded_left()) return;
    if (order.heads != problem.heads || order.across_batch || tiles < 4) return;
    const bool causal = problem.window.bounded_right();
    const int64_t mean_rows = max_of(geometry.rows_q - causal * min_of(geometry.rows_q, geometry.rows_k) / 2, 1);
    const int64_t wanted = ceil_div(int64_t{rows_apart} * launch.multiprocessors, mean_rows);
    if (pairs < 2 * wanted) return;
    lanes = static_cast<uint32_t>(wanted);
    order = {order.slots, order.heads, 1, order.tiles_keys};
    count = checked_grid(((pairs - 1) * tiles / lanes + tiles) * lanes, 1);
  }

  // An index before a lane's start or after its end gives no live item.
  FA_DEVICE WorkItem locate(const Problem& problem, uint32_t index) const {
    if (lanes > 0) {
      const uint32_t tiles = order.slots.per_dense_sequence(), lane = index % lanes;
      const uint32_t place = index / lanes - lane * tiles / lanes, pair = place / tiles * lanes + lane;
      if (static_cast<int>(place) < 0 || pair >= static_cast<uint32_t>(order.slots.batch * order.heads)) return {};
      index = pair * tiles + place % tiles;
    }
    return order.locate(problem, index);
  }
};

}  // namespace fa::sm90
