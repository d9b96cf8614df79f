// The counters by which the writers of dQ tell other blocks that their parts have landed.
//
// The fence between a part and its count takes half a step, and so does the copy of a part. One after the other, they
// would set the kernel's pace. So a writer holds its counts back, and publishes several behind one fence.
#pragma once

#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

// How long a writer holds a count back.
struct Patience {
  int steps = 1;             // fewer than a warp's lanes
  bool behind_copy = false;  // The fence runs under the next part's copy: later still, but off the writer's own chain.

  // A key tile that waits for a count loses that time once in its item, so only long items are very patient.
  static Patience of(const Problem& problem, bool deterministic, int block_q, int item_heads) {
    const Geometry& geometry = problem.geometry;
    const int tiles = min_of(geometry.max_len_q, problem.window.width()) / block_q;
    const int64_t steps = int64_t{tiles} * item_heads / (problem.window.bounded_right() ? 2 : 1);
    if (block_q > kGroupRows) return {steps >= 16 && !deterministic ? 2 : 1};  // These steps take longer.
    if (steps < 48 || deterministic || geometry.cu_seqlens_q || problem.has_boolean_mask()) return {2};
    return {4, tiles >= 128};
  }
};

// For a whole warp, whose elected lane has started the copies.
class DqCounts {
 public:
  FA_DEVICE DqCounts(uint32_t* const& counters, const Patience& patience) : counters_(counters), patience_(patience) {}

  // Lane i holds the count, if there is one, of the step that came i steps after the first held one.
  FA_DEVICE void end_step(bool counts, int counter) {
    if (counts && fresh_lane_index() == steps_held_) held_ = counter;
    if (counts || steps_held_ > 0) ++steps_held_;
    if (steps_held_ == kWarpSize) publish<0>();
  }

  // Call this when a part's copies have been committed.
  FA_DEVICE void follow_copy() {
    if (patience_.behind_copy && steps_held_ >= patience_.steps) publish<1>();
  }

  // The latest kLater groups of copies belong to no held count.
  template <int kLater>
  FA_DEVICE void publish() {
    if (steps_held_ == 0) return;
    if (elected()) {
      wait_until_boxes_are_written<kLater>();
      asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    __syncwarp();
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    if (held_ >= 0) asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counters_ + held_) : "memory");
    __syncwarp();
    held_ = -1;
    steps_held_ = 0;
  }

  // Publishes what is due. Then, if it `waits`, waits until `counter` has reached `parts`.
  //
  // An item's later steps have the next counters, so one look at a line of them often serves many steps. The first look
  // overlaps the fence, which then both releases and acquires. A writer that has to wait holds nothing back.
  FA_DEVICE void meet(bool waits, int counter, uint32_t parts) {
    bool due = !patience_.behind_copy && steps_held_ >= patience_.steps;
    const uint32_t ahead = counter - seen_from_;
    if (!waits || (ahead < kWarpSize && (seen_ >> ahead & 1) && parts <= seen_parts_)) {
      if (due) publish<0>();
      return;
    }
    seen_from_ = counter, seen_parts_ = parts;
    const uint32_t* address = counters_ + counter + fresh_lane_index();
#pragma unroll 1
    do {
      uint32_t count;
      if (due) {
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(address) : "memory");
        publish<0>();
      } else {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(address) : "memory");
      }
      seen_ = __ballot_sync(kAllLanes, count >= parts);
      due = steps_held_ > 0;
    } while (!(seen_ & 1));
    __syncwarp();
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

 private:
  // Bit i says that counter seen_from_ + i had reached seen_parts_.
  int seen_from_ = 0;
  uint32_t seen_ = 0, seen_parts_ = 0;
  uint32_t* const& counters_;
  const Patience& patience_;
  int held_ = -1;  // a counter's index
  int steps_held_ = 0;
};

}  // namespace fa::sm90
