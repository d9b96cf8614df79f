// How the forward kernel's blocks come by their items.
#pragma once

#include "core/schedule/forward_order.h"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

// The counter from which blocks draw all their items, or null if they should stride through them. Equal items are drawn
// too, since a block cannot start while another stream holds its multiprocessor. Only a short call spares itself the
// clearing of a counter.
inline uint32_t* counter_for(const ForwardOrder& order, const Problem& problem, const Launch& launch) {
  constexpr int64_t kShortCallKeys = 4096;  // for each block
  if (order.tiles.list) return &order.tiles.list->counter;
  const int64_t rounds = ceil_div<int64_t>(order.count(), launch.multiprocessors);
  const bool is_short = rounds * (problem.geometry.rows_k + kItemCost) < kShortCallKeys;
  return rounds > 1 && (uneven_work(problem) || order.split.items > 0 || !is_short) ? new_counters(1, launch) : nullptr;
}

// The scheduling thread's view, for WorkQueue::run_scheduler().
struct ForwardSchedule {
  const ForwardOrder& forward;
  uint32_t* const counter;
  const WorkOrder& order = forward.tiles;
  const ForwardExtent extent = forward.extent();
  const uint32_t count = extent.count();

  FA_DEVICE uint32_t first() const { return counter ? atomicAdd(counter, 1) : blockIdx.x; }
  FA_DEVICE uint32_t after(uint32_t index) const { return counter ? atomicAdd(counter, 1) : index + gridDim.x; }
  FA_DEVICE ForwardItem locate(const Problem& problem, uint32_t index) const {
    return forward.locate(problem, extent.split, index);
  }
};

}  // namespace fa::sm90
