// Named barriers, fences and roles among a block's warps.
#pragma once

#include "nvidia/common/score_tile.cuh"

namespace fa::sm90 {

using namespace nvidia;

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kWarpRows = 16;
constexpr int kGroupRows = kGroupWarps * kWarpRows;
constexpr int kMaxSharedBytes = 227 * 1024;

// Read anew each time, so that what is derived from it holds no register across a loop.
FA_DEVICE int fresh_thread_index() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}
FA_DEVICE int fresh_lane_index() { return fresh_thread_index() & (kWarpSize - 1); }

// True in one lane of a converged warp, always the same. Unlike a test of the lane's index, the compiler knows that.
FA_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// Hardware barrier 0 is __syncthreads; each consumer warpgroup has one for itself and one for ping-pong.
FA_DEVICE void sync_group(int group) { wait_at_barrier<kGroupThreads>(1 + group); }
FA_DEVICE void ping_pong_wait(int group) { wait_at_barrier<2 * kGroupThreads>(8 + group); }
FA_DEVICE void ping_pong_signal(int group) { arrive_at_barrier<2 * kGroupThreads>(8 + group); }

// Ping-pong: kGroups warpgroups issue their GEMMs in rotation, from the first on, so that one's softmax runs under
// another's GEMMs. Unless kEnabled, they run freely.
template <int kGroups, bool kEnabled>
struct PingPong {
  FA_DEVICE static void begin(int group) {
    if (kEnabled && group == 0) ping_pong_signal(0);
  }
  FA_DEVICE static void wait(int group) {
    if (kEnabled) ping_pong_wait(group);
  }
  FA_DEVICE static void signal(int group) {
    if (kEnabled) ping_pong_signal(group + 1 == kGroups ? 0 : group + 1);
  }
};

// Also a sync_group(). The second vote tells the compiler that the lanes agree.
FA_DEVICE bool any_in_group(int group, bool vote) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(uint32_t{vote}), "r"(1 + group), "n"(kGroupThreads)
               : "memory");
  return __any_sync(kAllLanes, any);
}

// The assembler moves nothing across this instruction, which otherwise only counts an event for profilers.
FA_DEVICE void keep_instruction_order() { asm volatile("pmevent 1;"); }

// Orders the stores to shared memory that this thread has made or acquired before later reads by wgmma or TMA.
FA_DEVICE void fence_for_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// In a kernel that has started early; see let_next_kernel_start().
FA_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Sets up the block's shared memory, and gives the first warpgroup's spare registers to the others, the consumers.
// Each role numbers its warps from 0.
template <class Storage, class Producer, class Consumer>
FA_DEVICE void run_roles(Producer produce, Consumer consume) {
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
  constexpr int kProducerRegisters = Storage::kGroups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = Storage::kGroups == 2 ? 232 : 160;
  extern __shared__ __align__(1024) uint8_t dynamic_shared_memory[];
  // Left to itself, the compiler would read the base address from a slow special register before each use.
  Storage& shared = *static_cast<Storage*>(__cvta_shared_to_generic(uniform(shared_address(dynamic_shared_memory))));
  if (threadIdx.x == 0) {
    shared.init();
    fence_for_async_readers();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    produce(shared, warp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    consume(shared, warp - kGroupWarps);
  }
}

}  // namespace fa::sm90
