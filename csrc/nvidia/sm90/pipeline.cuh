// The producer-consumer pipeline: a circle of stages in shared memory, each with a full and an empty mbarrier.
#pragma once

#include <type_traits>

#include "nvidia/sm90/sync.cuh"

namespace fa::sm90 {

// For the parts of shared memory that only some instances have.
struct Absent {};

template <bool kPresent, class Type>
using PresentIf = std::conditional_t<kPresent, Type, Absent>;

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
struct BarrierPhase {
  Barrier& barrier;
  uint32_t parity;

  FA_DEVICE bool has_passed() const { return barrier.has_passed(parity); }
  FA_DEVICE void wait() const { barrier.wait(parity); }
};

// A producer's or a consumer's position in a pipeline.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0, parity = 0;

  FA_DEVICE static PipelineState after(uint32_t advances) { return {advances % kStages, advances / kStages % 2}; }
  FA_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Producers fill a stage, and consumer warps release it.
template <int kStages>
struct Pipeline {
  Barrier full[kStages], empty[kStages];

  FA_DEVICE void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
  }
  // Passes at once on the first lap. Returns the barrier on which to announce the data.
  FA_DEVICE Barrier& producer_acquire(const PipelineState<kStages>& state) {
    empty[state.stage].wait(state.parity ^ 1);
    return full[state.stage];
  }
  FA_DEVICE BarrierPhase full_phase(const PipelineState<kStages>& state) { return {full[state.stage], state.parity}; }
  FA_DEVICE void consumer_wait(const PipelineState<kStages>& state) { full[state.stage].wait(state.parity); }
  FA_DEVICE void consumer_release(const PipelineState<kStages>& state) { empty[state.stage].arrive_as_warp(); }
};

}  // namespace fa::sm90
