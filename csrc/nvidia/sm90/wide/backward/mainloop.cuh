// The wide backward kernel's score group and sum groups.
#pragma once

#include "nvidia/sm80/backward/scores.cuh"
#include "nvidia/sm90/wide/backward/config.cuh"

namespace fa::sm90::wide {

// Registers cannot hold P beside dP in fp32, so P waits in fp16. This factor keeps a small P clear of the subnormals.
constexpr float kWaitingPFactor = 0x1p15f;

template <class Pass, class Config>
FA_DEVICE void run_score_group(const BackwardArguments& arguments, BackwardStorage<Config>& shared, int warp) {
  constexpr bool kKeysResident = Pass::kKeysResident, kNeedsDs = Pass::kNeedsDs;
  using Elementwise = sm80::ScoreGradient<Pass, 1, kScoreBlocks, kKeysResident>;
  const Problem& problem = Pass::problem(arguments);
  const BackwardItem<Config>& item = shared.item;
  if (uniform(item.walk.steps()) == 0) return;
  auto& tiles = shared.template tiles<Pass>();
  Signals& signals = shared.signals;
  ScoreReader<typename Pass::Ring> ring(tiles.ring, signals);

  typename Pass::ForS for_s(tiles.kept);
  typename Pass::ForDp for_dp(tiles.kept + for_s.kKeptPanels);
  const auto take = [&](auto& resident) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      resident.take(half, ring.wait(half), warp);
      __syncwarp();
      ring.release(half);
    }
    ring.advance();
  };
  take(for_s);
  if constexpr (kNeedsDs) take(for_dp);
  fence_for_async_readers();
  sync_score_group();

  // The tile is released unless the sum groups need it next.
  const auto multiply = [&](auto& resident, Scores& scores, bool releases) FA_INLINE_LAMBDA {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) resident.start_gemm(scores, half, ring.wait(half));
    wait_for_gemms<1>();
    if (releases) ring.release(0);
    wait_for_gemms<0>(scores);
    if (releases) ring.release(1);
    ring.advance();
  };

  const int first_row = item.first_row + warp * kWarpRows;
  const auto masking =
      uniform_copy(TileMasking<Pass::kStreams, kRows>(Mask(problem.window, item.sequence), first_row, kWarpRows));
  PipelineState<1> handed;
  for_each_step(item, [&](int step, int head) FA_INLINE_LAMBDA {
    const float2* statistics = shared.statistics[kKeysResident ? ring.stage() : 0];
    const auto of_query = [&](int block, int index) -> const float2& {
      return statistics[kKeysResident ? 8 * block + lane_column() + index % 2 : warp * kWarpRows + lane_row(index / 2)];
    };
    const auto offset = [&](int, int block, int index) { return of_query(block, index).x; };
    const auto delta = [&](int, int block, int index) { return of_query(block, index).y; };

    // S, and from it and dP the operand of the sum groups: dS, or for dV just P.
    Scores p[1], ds[1] = {};
    multiply(for_s, p[0], !kNeedsDs);
    const int first_column = item.walk.first_row(step);
    const Variant<Pass::kFeatures> variant(problem, item.sequence.index, head);
    const Elementwise elementwise{problem,
                                  item.sequence,
                                  variant,
                                  head,
                                  item.first_row + warp * kWarpRows,
                                  first_column,
                                  masking.needed(first_column),
                                  item.walk.partial(step)};
    if constexpr (Elementwise::kHasFeatures) {
      if constexpr (kNeedsDs) multiply(for_dp, ds[0], true);
      elementwise.with_features(p, ds, offset, delta);
    } else {
      elementwise.hide(p);
      elementwise.exponentiate(p, offset);
      if constexpr (kNeedsDs) {
        Fragment waiting[kPanelSteps];
        for_each_value<kScoreBlocks>([&](int block, int index) { p[0][block].value[index] *= kWaitingPFactor; });
        pack_tile<DType::kFp16>(waiting, p[0]);
        pin(waiting);
        keep_instruction_order();
        multiply(for_dp, ds[0], true);
        for_each_value<kScoreBlocks>([&](int block, int index) {
          const uint32_t pair = waiting[block / 2].word[block % 2 * 2 + index / 2];
          float& gradient = ds[0][block].value[index];
          gradient =
              (gradient - delta(0, block, index)) * (1 / kWaitingPFactor) * widen<DType::kFp16>(pair >> index % 2 * 16);
        });
      }
    }
    if (!kNeedsDs) ring.skip();

    signals.p_free[0].wait(handed.parity ^ 1);
    store_scores<Pass::kDType>(kNeedsDs ? ds[0] : p[0], tiles.p, warp);
    signals.p_ready[0][0].arrive_as_warp();
    handed.advance();
  });
}

template <class Pass, class Config>
FA_DEVICE void run_sum_group(const BackwardArguments& arguments, BackwardStorage<Config>& shared, int group, int warp) {
  constexpr bool kKeysResident = Pass::kKeysResident, kNeedsDs = Pass::kNeedsDs;
  const Problem& problem = Pass::problem(arguments);
  const BackwardItem<Config>& item = shared.item;
  auto& tiles = shared.template tiles<Pass>();
  Signals& signals = shared.signals;

  // Each pass sums the third tile of the ring, and every second one from there on.
  TileCount tile{2};
  Count summed;
  PipelineState<1> handed;
  HalfSums<Pass::kDType> sums(group);
  for_each_step(item, [&](int, int) {
    const int slot = Pass::Ring::slot(group, tile.number);
    if (!kNeedsDs) signals.for_sums[summed.stage][group].wait(summed.parity);
    signals.p_ready[0][0].wait(handed.parity);
    sums.add(tiles.p, tiles.ring.at(group, slot));
    signals.empty[slot][group].arrive_as_warp();
    signals.p_free[0].arrive_as_warp();
    tile.advance(2);
    summed.advance();
    handed.advance();
  });

  const Gradients& gradients = arguments.gradients;
  const Strided& gradient = !kNeedsDs ? gradients.dv : kKeysResident ? gradients.dk : gradients.dq;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    item.template store<Pass::kStreams>(problem, sums, half, item.first_row + warp * kWarpRows + lane_row(half),
                                        gradient, kNeedsDs ? problem.head_dim : problem.head_dim_v,
                                        kNeedsDs ? problem.scale : problem.dropout.keep_scale);
  }
}

}  // namespace fa::sm90::wide
