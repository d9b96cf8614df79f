// What the backward pass's blocks do alike. A block keeps one tile of keys with its dK and dV, and streams the queries
// past it. Scores are computed transposed, with keys as the rows, and dQ takes dS from shared memory.
#pragma once

#include "core/schedule/work_order.h"
#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm80/backward/dq_accumulator.cuh"
#include "nvidia/sm80/backward/load.cuh"
#include "nvidia/sm80/backward/scores.cuh"

namespace fa::sm80 {

template <class Config>
struct KeyBlock {
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockQ = Config::kBlockQ, kBlockK = Config::kBlockK, kHeadDim = Config::kHeadDim;
  static constexpr int kWarps = Config::kWarps;
  using Sums = DqSums<Config>;
  using ScoreTile = HalfTile<kBlockK, kBlockQ>;

  const Problem& problem;
  const Gradients& gradients;
  const Sums& sums;
  const WorkItem& item;
  const QueryOrigins& origins;
  const uint32_t warp;

  FA_DEVICE KeyBlock(const Problem& problem, const Gradients& gradients, const Sums& sums, const WorkItem& item)
      : problem(problem),
        gradients(gradients),
        sums(sums),
        item(set_aside(item)),
        origins(set_aside(QueryOrigins(problem, gradients, item.sequence, sums.origin(problem, item.sequence)))),
        warp(warp_index()) {}

  FA_DEVICE Mask mask() const { return {problem.window, item.sequence}; }
  FA_DEVICE int first_key() const { return item.tile * kBlockK; }

  // Calls accumulate(steps), unless no query sees these keys.
  template <class Accumulate>
  FA_DEVICE void sweep(Accumulate accumulate) const {
    const Interval heads{item.head * problem.group_size(), (item.head + 1) * problem.group_size()};
    const Interval queries = mask().queries_of_any(first_key(), kBlockK);
    const QuerySteps<Config> steps{heads,
                                   {queries, problem.mask_plan.lists, item.sequence.index, heads.begin, item.tile}};
    if (!steps.walk.empty()) accumulate(steps);
  }

  // Starts loading this block's rows of K or V.
  template <class Rows>
  FA_DEVICE void start(Rows& rows, const Strided& tensor, int channels) const {
    rows.start(tensor, item.sequence.batch_k, item.sequence.begin_k + first_key(), item.head,
               item.sequence.len_k - first_key(), channels);
  }

  // Rounds a warp's scores into `tile`, from its first row and from the block `first_block` of its columns on.
  template <int kStrips, int kBlocks>
  FA_DEVICE static void publish(const Accumulator (&values)[kStrips][kBlocks], ScoreTile tile, uint32_t first_block) {
    unrolled<kBlocks>([&](int block) {
      unrolled<2 * kStrips>([&](int half) {
        const float* pair = values[half / 2][block].value + half % 2 * 2;
        store_shared(rows_from(tile, 8 * half).at(lane_row(0), first_block + block) + lane_column() * kHalfBytes,
                     pack<kDType>(pair[0], pair[1]));
      });
    });
  }

  // The warps divide a step's dS K by channels, and by halves of the queries if that makes their parts squarer.
  // `meanwhile` runs before each of the GEMM's steps of 16 keys, and gets its number.
  template <class Meanwhile>
  FA_DEVICE void add_dq(QueryStep step, ScoreTile ds, HalfTile<kBlockK, kHeadDim> keys, Meanwhile meanwhile) const {
    constexpr int kWarpsAcross = kHeadDim % (32 * kWarps) == 0 ? kWarps : kWarps / 2;
    constexpr int kChannels = kHeadDim / kWarpsAcross, kQueries = kBlockQ / (kWarps / kWarpsAcross);
    const uint32_t channel = warp % kWarpsAcross * kChannels, row = warp / kWarpsAcross * kQueries;
    Accumulator dq[kQueries / kStripRows][kChannels / 8] = {};
    const auto a = [&](int strip, int k_step) {
      if (strip == 0) meanwhile(k_step);
      return ds.load_a_transposed(16 * k_step, row / kChunkChannels + 2 * strip);
    };
    gemm_mn_major<kDType>(dq, a, keys, channel);

    float* own = Sums::of_lane(origins.dq + step.offset(sums.head_stride, kHeadDim) + row * kHeadDim, channel);
    const int rows = origins.len_q - step.query - static_cast<int>(row);
    unrolled<kQueries / kStripRows>([&](int strip) {
      if (strip * kStripRows >= rows) return;
      for_each_value<kChannels / 8>([&](int block, int index) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(own + Sums::place(strip, block, index)),
                     "f"(dq[strip][block].value[index]));
      });
    });
  }

  // Writes a warp's part of dK or dV, which begins at `row` and `channel`. Keys that no query sees get exact zeros.
  template <int kStrips, int kBlocks>
  FA_DEVICE void store(const Accumulator (&part)[kStrips][kBlocks], int row, int channel, const Strided& tensor,
                       float factor, int channels) const {
    unrolled<kStrips>([&](int strip) {
      const int key = first_key() + row + strip * kStripRows;
      float scale[2];
      unrolled<2>([&](int half) { scale[half] = mask().queries_of(key + lane_row(half)).empty() ? 0.f : factor; });
      store_rows<kDType>(part[strip], scale,
                         tensor.at<uint16_t>(item.sequence.batch_k, item.sequence.begin_k + key, item.head) + channel,
                         tensor.row_stride, item.sequence.owned_k - key, min(channels - channel, kBlocks * 8));
    });
  }
};

}  // namespace fa::sm80
