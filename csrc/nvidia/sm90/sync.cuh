// Barriers, fences and register shares between a block's warps.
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

// An mbarrier in shared memory.
class Barrier {
 public:
  FA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  FA_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  // One arrival for a converged warp.
  FA_DEVICE void arrive_as_warp() {
    if (elected()) arrive();
  }
  FA_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  FA_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra.uni again; }" ::
            "r"(address()),
        "r"(parity)
        : "memory");
  }
  // Whether wait() would pass at once.
  FA_DEVICE bool has_passed(uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return passed;
  }
  FA_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// One completion of a barrier.
struct Phase {
  Barrier& barrier;
  uint32_t parity;

  FA_DEVICE bool has_passed() const { return barrier.has_passed(parity); }
  FA_DEVICE void wait() const { barrier.wait(parity); }
};

// A position in a ring of buffers.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, parity = 0;

  FA_DEVICE static Cursor after(uint32_t advances) { return {advances % kStages, advances / kStages % 2}; }
  FA_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a ring: writers fill a stage, and readers release it.
template <int kStages>
struct Ring {
  Barrier filled[kStages], released[kStages];

  FA_DEVICE void init(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(writers);
      released[stage].init(readers);
    }
  }
  // Passes at once on the first lap. Returns the barrier on which to announce the data.
  FA_DEVICE Barrier& wait_until_free(const Cursor<kStages>& at) {
    released[at.stage].wait(at.parity ^ 1);
    return filled[at.stage];
  }
  FA_DEVICE Phase filling(const Cursor<kStages>& at) { return {filled[at.stage], at.parity}; }
  FA_DEVICE void wait_until_filled(const Cursor<kStages>& at) { filled[at.stage].wait(at.parity); }
  FA_DEVICE void release(const Cursor<kStages>& at) { released[at.stage].arrive_as_warp(); }
};

// Hardware barrier 0 is __syncthreads; each consumer warpgroup has one for itself and one for taking turns.
FA_DEVICE void sync_group(int group) { wait_at_barrier<kGroupThreads>(1 + group); }
FA_DEVICE void wait_for_turn(int group) { wait_at_barrier<2 * kGroupThreads>(8 + group); }
FA_DEVICE void give_turn(int group) { arrive_at_barrier<2 * kGroupThreads>(8 + group); }

// kGroups warpgroups take turns in rotation, from the first on. Unless kTaken, they run freely.
template <int kGroups, bool kTaken>
struct Turns {
  FA_DEVICE static void begin(int group) {
    if (kTaken && group == 0) give_turn(0);
  }
  FA_DEVICE static void take(int group) {
    if (kTaken) wait_for_turn(group);
  }
  FA_DEVICE static void pass(int group) {
    if (kTaken) give_turn(group + 1 == kGroups ? 0 : group + 1);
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
