// The counters by which the writers of dQ tell other blocks that their parts have landed.
//
// The fence between a part and its count takes half a step, and so does the copy of a part. One after the other, they
// would set the kernel's pace. So a writer holds its counts back, and publishes several behind one fence.
#pragma once

#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

// For a whole warp, whose elected lane has started the copies.
class DqCounts {
 public:
  // A count is held for `patience` steps, which must be fewer than a warp's lanes.
  FA_DEVICE DqCounts(uint32_t* const& counters, const int& patience) : counters_(counters), patience_(patience) {}

  // Lane i holds the count, if there is one, of the step that came i steps after the first held one.
  FA_DEVICE void end_step(bool counts, int counter) {
    if (counts && fresh_lane_index() == steps_held_) held_ = counter;
    if (counts || steps_held_ > 0) ++steps_held_;
    if (steps_held_ == kWarpSize) publish<0>();
  }

  FA_DEVICE bool is_due() const { return steps_held_ >= patience_; }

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

  // A writer that has to wait holds nothing back.
  FA_DEVICE void wait_for(int counter, uint32_t parts) {
#pragma unroll 1
    for (;;) {
      uint32_t count;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counters_ + counter) : "memory");
      if (__all_sync(kAllLanes, count >= parts)) break;
      publish<0>();
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

 private:
  uint32_t* const& counters_;
  const int& patience_;
  int held_ = -1;  // a counter's index
  int steps_held_ = 0;
};

}  // namespace fa::sm90
