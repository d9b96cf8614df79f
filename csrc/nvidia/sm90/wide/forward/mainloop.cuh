// The wide forward kernel's score group and sum groups.
//
// A tile's P V would compete with the next tile's Q K^T, and leave the tensor cores idle during the softmax after it.
// So the score group holds P back until it has issued that Q K^T. When a latent cache is bound by memory, the second
// sum group gets P at once, since its half of the ring has only two slots.
#pragma once

#include "nvidia/sm90/wide/forward/config.cuh"
#include "nvidia/sm90/wide/forward/fp16_queries.cuh"

namespace fa::sm90::wide {

template <class Config>
class ScoreGroup {
  using Storage = ForwardStorage<Config>;
  using Softmax = PackedSoftmax<Config::kFeatures, kScoreBlocks>;
  static constexpr DType kOperand = Storage::kOperand;
  static constexpr bool kConvertsQueries = kOperand != Config::kDType;
  static constexpr bool kIsLatent = Storage::kIsLatent;

 public:
  FA_DEVICE ScoreGroup(const ForwardArguments& arguments, Storage& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        signals_(shared.signals),
        warp_(warp),
        tiles_(shared.ring, shared.signals) {}

  FA_DEVICE void run() {
    shared_.for_each_item([&](const WideItem<Config>& item) {
      Softmax softmax(arguments_.problem, item.segment, warp_ * kWarpRows);
      if (const int steps = uniform(item.walk.steps()); steps > 0) attend(item, steps, softmax);
      finish(softmax);
    });
  }

 private:
  FA_DEVICE void attend(const WideItem<Config>& item, int steps, Softmax& softmax) {
    typename Storage::Queries q(shared_.q);
    float units[2];
    if constexpr (kConvertsQueries) convert_queries(units);
    take_queries(q);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // S = Q K^T. If the keys are late, the P of the step before goes ahead, and so frees a slot.
      const bool holds_p = step > 0, goes_ahead = holds_p && !tiles_.has_arrived();
      if (goes_ahead) hand_over_late();
      const int first_key = uniform(item.walk.first_row(step));
      const bool partial = item.walk.partial(step);
      Scores scores;
      q.start_gemm(scores, 0, tiles_.wait(0));
      if (uses_tail()) {
        begin_gemms();
        start_gemm_ss<kOperand, kPanelChannels, true>(scores, q_tail().k_major(), tail().k_major());
      }
      q.start_gemm(scores, 1, tiles_.wait(1));
      if (holds_p && !goes_ahead) hand_over_late();
      if (holds_p) summed_.advance();
      if (!kIsLatent) {
        wait_for_gemms<1>();
        tiles_.release(0);
      }
      wait_for_gemms<0>(scores);
      if (!kIsLatent) tiles_.release(1);

      // P, and the factors for the output so far.
      if constexpr (kConvertsQueries) {
        for_each_value<kScoreBlocks>([&](int block, int index) { scores[block].value[index] *= units[index / 2]; });
      }
      float rescale[2];
      softmax.step(scores, first_key, partial, rescale);
      if (uses_tail()) sync_score_group();
      if (!Storage::kHasTail) signals_.p_free[panel_.stage].wait(panel_.parity ^ 1);
      if (const int lane = fresh_lane_index(); lane % 4 < 2) {
        const int row = warp_ * kWarpRows + lane / 4 + lane % 2 * 8;
        shared_.rescales[summed_.stage][row] = lane % 2 ? rescale[1] : rescale[0];
      }
      store_scores<kOperand>(scores, Storage::kHasTail ? tail() : shared_.panels[panel_.stage], warp_);
      if (hurries()) hand_over_p(1);
      panel_.advance();
      tiles_.advance();
      if (!kIsLatent && step > 0) tiles_.skip();
    }
    hand_over_late();
    summed_.advance();
    if (!kIsLatent) tiles_.skip();
  }

  FA_DEVICE void convert_queries(float (&units)[2]) {
    constexpr int kPanels = HalfTile::kPanels;
    HalfTile &first = tiles_.wait(0), &second = tiles_.wait(1);
    const auto panel_at = [&](int panel) -> Panel& {
      return panel == kHalves * kPanels ? tail() : panel_of(panel < kPanels ? first : second, panel % kPanels);
    };
    convert_to_fp16(kHalves * kPanels + uses_tail(), panel_at, warp_, units);
  }

  FA_DEVICE void take_queries(typename Storage::Queries& q) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      q.take(half, tiles_.wait(half), warp_);
      if (half == 0 && uses_tail()) copy_panel(tail(), q_tail(), warp_);
      __syncwarp();
      tiles_.release(half);
    }
    tiles_.advance();
    fence_for_async_readers();
    sync_score_group();
  }

  // Writes the LSE or a part's statistics, and tells the sum groups where their rows go.
  FA_DEVICE void finish(const Softmax& softmax) {
    Barrier& published = shared_.target_pipeline.producer_acquire(finished_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTarget target = softmax.finish(arguments_.split, half, lane_column() == 0);
      if (lane_column() == 0) shared_.targets[warp_ * kWarpRows + lane_row(half)] = target;
    }
    __syncwarp();
    published.arrive_as_warp();
    finished_.advance();
  }

  // An FP8 tile is announced only after the one before it has left that half, so there holding P back would deadlock.
  FA_DEVICE bool hurries() const { return kIsLatent && (is_fp8(Config::kKvDType) || !arguments_.shares_keys); }
  FA_DEVICE void hand_over_p(int group) { signals_.p_ready[summed_.stage][group].arrive_as_warp(); }
  FA_DEVICE void hand_over_late() {
    hand_over_p(0);
    if (!hurries()) hand_over_p(1);
  }
  FA_DEVICE bool uses_tail() const { return Storage::uses_tail(arguments_.problem); }
  FA_DEVICE Panel& tail() { return shared_.panels[tiles_.stage()]; }
  FA_DEVICE Panel& q_tail() { return shared_.q[Storage::Queries::kKeptPanels]; }

  const ForwardArguments& arguments_;
  Storage& shared_;
  Signals& signals_;
  const int warp_;
  ScoreReader<typename Storage::Ring> tiles_;
  Count summed_;
  PipelineState<2> panel_;
  PipelineState<1> finished_;
};

template <class Config>
FA_DEVICE void run_sum_group(const Problem& problem, ForwardStorage<Config>& shared, int group, int warp) {
  using Storage = ForwardStorage<Config>;
  constexpr bool kIsLatent = Storage::kIsLatent;
  Signals& signals = shared.signals;
  TileCount tile;
  PipelineState<Storage::kHasTail ? kMostSlots : 2> panel;
  Count summed;
  PipelineState<1> finished;
  shared.for_each_item([&](const WideItem<Config>& item) {
    const int steps = uniform(item.walk.steps());
    if (steps > 0) {
      tile.advance(kIsLatent ? 1 : 2);
      if (Storage::kHasTail) panel.advance();
    }
    HalfSums<Storage::kOperand, Config::kDType> out(group);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      // O = O * rescale + P V.
      if (!kIsLatent && left > 1) tile.advance();
      const int slot = Storage::Ring::slot(group, tile.number);
      if (!kIsLatent) signals.for_sums[summed.stage][group].wait(summed.parity);
      signals.p_ready[summed.stage][group].wait(summed.parity);
      const float* rescales = shared.rescales[summed.stage] + warp * kWarpRows + fresh_lane_index() / 4;
      const float upper = rescales[0], lower = rescales[8];
      if (__any_sync(kAllLanes, upper != 1.f || lower != 1.f)) out.scale(upper, lower);
      out.add(shared.panels[panel.stage], shared.ring.at(group, slot));
      signals.empty[slot][group].arrive_as_warp();
      if (!Storage::kHasTail) signals.p_free[panel.stage].arrive_as_warp();
      summed.advance();
      tile.advance();
      panel.advance();
    }

    shared.target_pipeline.consumer_wait(finished);
    const bool partial = uniform(item.segment.slot) >= 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTarget& target = shared.targets[warp * kWarpRows + fresh_lane_index() / 4 + 8 * half];
      const int channels = target.data ? problem.head_dim_v : 0;
      if (partial) {
        out.store(half, static_cast<float*>(target.data), channels);
      } else {
        out.store(half, static_cast<uint16_t*>(target.data), channels, target.scale);
      }
    }
    __syncwarp();
    shared.target_pipeline.consumer_release(finished);
    finished.advance();
  });
}

}  // namespace fa::sm90::wide
