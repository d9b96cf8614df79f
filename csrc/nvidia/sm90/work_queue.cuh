// Hands work to the warps of a persistent block. One thread draws items and describes them; every warp reads them all.
#pragma once

#include <type_traits>

#include "core/mask/tile_walk.h"
#include "core/schedule/work_order.h"
#include "host/launch.h"
#include "nvidia/sm90/pipeline.cuh"

namespace fa::sm90 {

// Streamed data may fill this share of L2, whose two halves each keep their own copy of much of it.
inline int64_t cache_share(const Launch& launch) { return launch.l2_bytes / 3; }

struct Schedule {
  WorkOrder order;
  uint32_t count;
  // Null: blocks stride through the items. Otherwise they draw from this, which starts at 0 and wraps back to it.
  uint32_t* counter;
  // Blocks draw their first items too, so that every earlier item belongs to a block that is running.
  bool draws_first = false;

  Schedule(const WorkOrder& order, uint32_t* counter)
      : order(order), count(checked_grid(order.count(), 1)), counter(counter) {}

  int blocks(const Launch& launch) const { return static_cast<int>(min_of<int64_t>(count, launch.multiprocessors)); }

  FA_DEVICE WorkItem locate(const Problem& problem, uint32_t index) const { return order.locate(problem, index); }
  FA_DEVICE uint32_t first() const { return draws_first ? after(0) : blockIdx.x; }
  FA_DEVICE uint32_t after(uint32_t index) const {
    if (!counter) return index + gridDim.x;
    return draws_first ? atomicInc(counter, count + gridDim.x - 1) : atomicInc(counter, count - 1) + gridDim.x;
  }
};

inline uint32_t* new_counters(int64_t count, const Launch& launch) {
  void* counters = launch.workspace->allocate(count * sizeof(uint32_t));
  cudaMemsetAsync(counters, 0, count * sizeof(uint32_t), static_cast<cudaStream_t>(launch.stream));
  return static_cast<uint32_t*>(counters);
}

// Whether a call's items differ in length, so that blocks should draw them as they become free.
inline bool uneven_work(const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  return problem.window.bounded_left() || problem.window.bounded_right() || geometry.cu_seqlens_q ||
         geometry.seqused_q || geometry.seqused_k || geometry.leftpad_k || problem.has_boolean_mask();
}

inline Schedule schedule_of(const WorkOrder& order, const Problem& problem, const Launch& launch) {
  return {order, uneven_work(problem) && order.count() > launch.multiprocessors ? new_counters(1, launch) : nullptr};
}

// A tile of resident rows.
struct WorkTile {
  Sequence sequence;
  int head;
  int first_row;
};

// The same with the tiles that stream past it, from the last to the first.
template <Streams kStreams, int kBlock>
struct TileWork : WorkTile {
  using Walk = TileWalk<kStreams, kBlock, Order::kDescending>;

  Walk walk;  // An item takes at least one step, even if all of it is masked. An empty walk ends the queue.

  FA_DEVICE void stream(const Interval& rows) { walk = Walk(rows).at_least_one(); }
  FA_DEVICE int streamed_row(int step) const { return walk.first_row(step); }
};

struct EverySequence {};

// Slots are never released: the scheduler also waits for a resident buffer for each item, so it is at most six ahead
// of the oldest item in use.
template <class Work, int kSlots = 8>
class WorkQueue {
 public:
  // The next item is drawn only this many tiles before the stream needs it, which keeps the draw order meaningful.
  static constexpr int kLeadTiles = 3;

  FA_DEVICE void init() {
    for (Barrier& barrier : published_) barrier.init(1);
    wanted_.init(1);
  }

  // For each item that serves(sequence) accepts, describe(work) or describe(work, item) completes a slot; load(work)
  // then fetches its resident rows.
  template <class AnySchedule, class Describe, class Load, class Serves = EverySequence>
  FA_DEVICE void run_scheduler(const AnySchedule& schedule, const Problem& problem, Describe describe, Load load,
                               Serves serves = {}) {
    uint32_t number = 0;
    for (uint32_t index = schedule.first(); index < schedule.count; index = schedule.after(index)) {
      const auto item = schedule.locate(problem, index);
      if (!item.live) continue;
      if constexpr (!std::is_same_v<Serves, EverySequence>) {
        if (!serves(item.sequence)) continue;
      }
      Work& work = slots_[number % kSlots];
      work.sequence = item.sequence;
      work.head = item.head;
      work.first_row = item.tile * schedule.order.slots.block;
      if constexpr (std::is_invocable_v<Describe, Work&>) {
        describe(work);
      } else {
        describe(work, item);
      }
      published_[number % kSlots].arrive();
      load(work);
      wanted_.wait(number++ % 2);
    }
    slots_[number % kSlots].walk = typename Work::Walk(Interval{});
    published_[number % kSlots].arrive();
  }

  FA_DEVICE const Work& wait_for(uint32_t number) {
    published_[number % kSlots].wait(number / kSlots % 2);
    return (*this)[number];
  }
  FA_DEVICE const Work& operator[](uint32_t number) const { return slots_[number % kSlots]; }

  // One streaming thread calls this once for each item.
  FA_DEVICE void ask_for_more() { wanted_.arrive(); }

 private:
  Barrier published_[kSlots], wanted_;
  Work slots_[kSlots];
};

}  // namespace fa::sm90
