// dQ in the FP8 pass that does everything.
//
// dQ sums over the resident keys, so it needs dS transposed, and wgmma transposes only 16-bit operands. This one
// GEMM is therefore made in bf16. Each warpgroup finds 64 channels from the dS of both, one step late.
#pragma once

#include "nvidia/sm90/fp8_backward/config.cuh"
#include "nvidia/sm90/fp8_backward/rounding.cuh"

namespace fa::sm90 {

// `part` is a step's place in its tile, and so also its buffer of dS and the parity of its barriers.
template <class Pass>
class Bf16Dq {
  using Storage = QuantizedBackwardStorage<Pass>;

 public:
  FA_DEVICE Bf16Dq(const Problem& problem, Storage& shared, int warp)
      : problem_(problem),
        tiles_(shared.dq),
        barriers_(shared.dq_barriers),
        warp_(warp),
        group_(warp / kGroupWarps),
        rows_(tiles_.staged[group_], warp % kGroupWarps * kWarpRows) {}

  FA_DEVICE void open_item(const DqPlace& place, uint32_t item) {
    place_ = {uniform(place.first_from), uniform(place.last_before)};
    owed_query_ = -1;
    barriers_.key_pipeline.consumer_wait(PipelineState<1>::after(item));
  }

  // Must have passed before share() and start().
  FA_DEVICE BarrierPhase exchange(int part) const { return {barriers_.exchanged, part ^ 1u}; }

  FA_DEVICE void share(const Bf16Fragments& ds, int part) { tiles_.ds[part].store_operands(ds, warp_ * kWarpRows); }

  // Starts dQ of the step before. An item's first step has none, but the assembler would take the GEMMs one at a
  // time around a branch.
  FA_DEVICE void start(StepTile& dq, int part) {
    // Unless K's place seems to change, its descriptors stay in uniform registers and crowd out the others.
    int unknown = part;
    asm volatile("" : "+r"(unknown));
    begin_gemms();
    start_gemm_ss<DType::kBf16, Pass::kResidentRows>(dq, tiles_.ds[part ^ 1].mn_major(),
                                                     tiles_.keys.mn_major(group_ + (unknown >> 1)));
    // Waiting here also keeps the assembler from putting the arithmetic that follows before the GEMM.
    barriers_.handover[group_].offered.wait(part ^ (owed_query_ >= 0));
  }

  // Once the GEMM has ended. `first_query` is that of this step's tile.
  FA_DEVICE void end_step(const StepTile& dq, int first_query) {
    fence_for_async_readers();
    __syncwarp();
    barriers_.exchanged.arrive_as_warp();
    stage(dq);
    owed_query_ = first_query;
  }

  FA_DEVICE void end_item() {
    StepTile dq = {};
    exchange(0).wait();
    start(dq, 0);
    wait_for_gemms<0>(dq);
    barriers_.key_pipeline.consumer_release({});
    stage(dq);
  }

 private:
  FA_DEVICE void stage(const StepTile& dq) {
    if (__builtin_expect(!place_.is_last(owed_query_), true)) {
      rows_.store(dq);
    } else if (owed_query_ >= 0) {
      rows_.finish_as(problem_.dtype, dq, place_.is_first(owed_query_), problem_.scale);
    } else {
      return;
    }
    __syncwarp();
    barriers_.handover[group_].staged.arrive_as_warp();
  }

  const Problem& problem_;
  typename Storage::DqTiles& tiles_;
  typename Storage::DqBarriers& barriers_;
  const int warp_, group_;
  const DqRows rows_;
  DqPlace place_ = {};
  int owed_query_ = -1;  // the tile of the step before, if the item has had one
};

}  // namespace fa::sm90
