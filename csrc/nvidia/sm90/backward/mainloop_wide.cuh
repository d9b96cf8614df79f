// Two consumer warpgroups on the same 64 keys, for heads so wide that one gradient fills a warpgroup's registers.
// The first finds S, P and dV, and hands P to the second, which finds dP, dS and dK.
#pragma once

#include "nvidia/sm90/backward/warpgroup.cuh"

namespace fa::sm90 {

template <class Pass>
class DvConsumer {
  using Config = typename Pass::Config;
  using Group = BackwardGroup<Pass>;

 public:
  FA_DEVICE explicit DvConsumer(Group& own) : own_(own) {}

  FA_DEVICE void open_item(const WorkTile&) { own_.wait_for_resident_qk(); }

  FA_DEVICE void take_step(PassStep<Pass>& step) {
    typename Group::ScoreTile p, ds_factors;
    typename Group::Operands operands;
    // S = K Q^T.
    own_.wait_for_qk();
    if constexpr (Pass::kSeedsGemms) own_.template seed<false>(p);
    own_.clear_dead_columns(step);
    own_.start_scores(p, own_.resident_qk(), own_.streamed_qk());
    own_.load_bits(step);
    const auto survivors = own_.draw_survivors(step);
    wait_for_gemms<0>(p);
    if (step.last) own_.release_resident_qk();

    // Exponentiate, and hand P over.
    for_each_value<Group::kBlocks>([&](int block, int index) { ds_factors[block].value[index] = 1.f; });
    own_.exponentiate(step, p, ds_factors);
    own_.release_qk();
    own_.multiply(ds_factors, p);
    hand_over(ds_factors);

    // dV += P^T dO.
    own_.drop(p, survivors);
    pack_tile<Config::kDType>(operands, p);
    own_.wait_for_dov();
    start_gemm_rs<Config::kDType>(dv_, operands, own_.streamed_dov().mn_major(), !step.first);
    wait_for_gemms<0>(dv_, operands);
    own_.release_dov();
  }

  FA_DEVICE void end_item(const typename Pass::Work& work) { own_.store_dv(work, dv_); }

 private:
  // P before dropout, times the variant's derivative.
  FA_DEVICE void hand_over(const typename Group::ScoreTile& ds_factors) {
    auto& slots = own_.shared.exchange.p[own_.p_state().stage];
    const int thread = fresh_thread_index() % kGroupThreads;
    Barrier& full = own_.shared.p_pipeline.producer_acquire(own_.p_state());
#pragma unroll
    for (int block = 0; block < Group::kBlocks; ++block) {
      const float* four = ds_factors[block].value;
      slots[block][thread] = {four[0], four[1], four[2], four[3]};
    }
    __syncwarp();
    full.arrive_as_warp();
  }

  Group& own_;
  Accumulator dv_[Config::kHeadDimV / 8] = {};
};

template <class Pass>
class DkConsumer {
  using Config = typename Pass::Config;
  using Group = BackwardGroup<Pass>;

 public:
  FA_DEVICE explicit DkConsumer(Group& own) : own_(own) {}

  FA_DEVICE void open_item(const WorkTile&) { own_.wait_for_resident_dov(); }

  FA_DEVICE void take_step(const PassStep<Pass>& step) {
    typename Group::ScoreTile ds;
    typename Group::Operands operands;
    // dP = V dO^T.
    own_.wait_for_qk();
    if constexpr (Pass::kSeedsGemms) own_.template seed<true>(ds);
    own_.wait_for_dov();
    own_.clear_dead_columns(step);
    own_.start_scores(ds, own_.resident_dov(), own_.streamed_dov());
    const auto survivors = own_.draw_survivors(step);
    wait_for_gemms<0>(ds);
    own_.release_dov();
    if (step.last) own_.release_resident_dov();

    // dS = P (dP - delta), with the other warpgroup's P.
    own_.drop(ds, survivors);
    own_.subtract_delta(ds);
    multiply_by_p(ds);

    // dK += dS^T Q.
    pack_tile<Config::kDType>(operands, ds);
    start_gemm_rs<Config::kDType>(dk_, operands, own_.streamed_qk().mn_major(), !step.first);
    own_.shared.p_pipeline.consumer_release(own_.p_state());
    wait_for_gemms<0>(dk_, operands);
    own_.release_qk();
  }

  FA_DEVICE void end_item(const typename Pass::Work& work) { own_.store_dk(work, dk_); }

 private:
  FA_DEVICE void multiply_by_p(typename Group::ScoreTile& ds) {
    const auto& slots = own_.shared.exchange.p[own_.p_state().stage];
    const int thread = fresh_thread_index() % kGroupThreads;
    own_.shared.p_pipeline.consumer_wait(own_.p_state());
#pragma unroll
    for (int block = 0; block < Group::kBlocks; ++block) {
      const float4 four = slots[block][thread];
      float* values = ds[block].value;
      values[0] *= four.x, values[1] *= four.y, values[2] *= four.z, values[3] *= four.w;
    }
    __syncwarp();
  }

  Group& own_;
  Accumulator dk_[Config::kHeadDim / 8] = {};
};

}  // namespace fa::sm90
