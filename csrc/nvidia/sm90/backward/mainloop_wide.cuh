// Two consumer warpgroups on the same 64 keys, for heads so wide that one gradient fills a warpgroup's registers.
// The first finds S, P and dV, and hands P to the second, which finds dP, dS and dK.
#pragma once

#include "nvidia/sm90/backward/consumer.cuh"

namespace fa::sm90 {

template <class Pass>
class DvConsumer {
  using Config = typename Pass::Config;
  using Group = BackwardGroup<Pass>;

 public:
  FA_DEVICE explicit DvConsumer(Group& own) : own_(own) {}

  FA_DEVICE void open_item(const TileWork&) { own_.wait_for_resident_left(); }

  FA_DEVICE void take_step(const BackwardStep& step) {
    typename Group::ScoreTile p, weights;
    typename Group::Operands operands;
    own_.wait_for_left();
    if constexpr (Pass::kSeedsProducts) own_.template seed<false>(p);
    own_.clear_dead_columns(step);
    own_.start_scores(p, own_.resident_left(), own_.left());
    const auto survivors = own_.draw_survivors(step);
    wait_for_products<0>(p);
    if (step.last) own_.release_resident_left();
    for_each_value<Group::kBlocks>([&](int block, int index) { weights[block].value[index] = 1.f; });
    own_.weigh(step, p, weights);
    own_.release_left();
    own_.multiply(weights, p);
    hand_over(weights);
    own_.drop(p, survivors);
    pack_tile<Config::kDType>(operands, p);
    own_.wait_for_right();
    start_product<Config::kDType>(dv_, operands, own_.right().summing_rows(), !step.first);
    wait_for_products<0>(dv_, operands);
    own_.release_right();
  }

  FA_DEVICE void end_item(const TileWork& work) { own_.store_dv(work, dv_); }

 private:
  // P before dropout, times the soft cap's derivative.
  FA_DEVICE void hand_over(const typename Group::ScoreTile& weights) {
    auto& slots = own_.shared.exchange.weights[own_.weights_at().stage];
    const int thread = fresh_thread_index() % kGroupThreads;
    Barrier& filled = own_.shared.weight_ring.wait_until_free(own_.weights_at());
#pragma unroll
    for (int block = 0; block < Group::kBlocks; ++block) {
      const float* four = weights[block].value;
      slots[block][thread] = {four[0], four[1], four[2], four[3]};
    }
    __syncwarp();
    filled.arrive_as_warp();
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

  FA_DEVICE void open_item(const TileWork&) { own_.wait_for_resident_right(); }

  FA_DEVICE void take_step(const BackwardStep& step) {
    typename Group::ScoreTile ds;
    typename Group::Operands operands;
    own_.wait_for_left();
    if constexpr (Pass::kSeedsProducts) own_.template seed<true>(ds);
    own_.wait_for_right();
    own_.clear_dead_columns(step);
    own_.start_scores(ds, own_.resident_right(), own_.right());
    const auto survivors = own_.draw_survivors(step);
    wait_for_products<0>(ds);
    own_.release_right();
    if (step.last) own_.release_resident_right();
    own_.drop(ds, survivors);
    own_.subtract_delta(ds);
    multiply_by_weights(ds);
    pack_tile<Config::kDType>(operands, ds);
    start_product<Config::kDType>(dk_, operands, own_.left().summing_rows(), !step.first);
    own_.shared.weight_ring.release(own_.weights_at());
    wait_for_products<0>(dk_, operands);
    own_.release_left();
  }

  FA_DEVICE void end_item(const TileWork& work) { own_.store_dk(work, dk_); }

 private:
  FA_DEVICE void multiply_by_weights(typename Group::ScoreTile& ds) {
    const auto& slots = own_.shared.exchange.weights[own_.weights_at().stage];
    const int thread = fresh_thread_index() % kGroupThreads;
    own_.shared.weight_ring.wait_until_filled(own_.weights_at());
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
