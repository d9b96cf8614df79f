// A block of the dQ kernel. It keeps a tile of Q and dO, and streams K and V past it as the forward pass does.
#pragma once

#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm80/backward/scores.cuh"
#include "nvidia/sm80/key_loader.cuh"

namespace fa::sm80 {

template <class Config>
struct QueryGradient {
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockQ = Config::kBlockQ, kBlockK = Config::kBlockK, kThreads = Config::kWarps * kWarpSize;
  static constexpr int kWarpRows = kBlockQ / Config::kWarps, kStrips = kWarpRows / kStripRows;
  using Loader = KeyLoader<Config, kThreads>;
  template <int kChannels>
  using Rows = ResidentRows<kThreads, kBlockQ, kChannels, kStrips, Config::kQueriesInRegisters>;
  using Queries = Rows<Config::kHeadDim>;
  using OutputGradients = Rows<Config::kHeadDimV>;
  using Scores = ScoreGradient<Config, kStrips, kBlockK / 8, false>;
  static constexpr int kSharedBytes = Loader::kBytes + Queries::kBytes + OutputGradients::kBytes;

  const Problem& problem;
  const Gradients& gradients;
  const Sequence& sequence;
  const int head, first_query;
  const int warp_row = warp_index() * kWarpRows;
  const Mask mask{problem.window, sequence};
  Accumulator dq[kStrips][Config::kHeadDim / 8] = {};

  FA_DEVICE void run(uint32_t shared) {
    const Interval seen = mask.keys_of_any(first_query, kBlockQ);
    if (!seen.empty()) accumulate(shared, seen);
    unrolled<kStrips>([&](int strip) {
      const int query = first_query + warp_row + strip * kStripRows;
      float scale[2];
      unrolled<2>([&](int half) { scale[half] = mask.keys_of(query + lane_row(half)).empty() ? 0.f : problem.scale; });
      store_rows<kDType>(dq[strip], scale, gradients.dq.at<uint16_t>(sequence.batch_q, sequence.begin_q + query, head),
                         gradients.dq.row_stride, sequence.len_q - query, problem.head_dim);
    });
  }

  FA_DEVICE void accumulate(uint32_t shared, Interval seen) {
    const typename Loader::Walk walk(seen, problem.mask_plan.lists, sequence.index, head, first_query / kBlockQ);
    if (has_any(Config::kFeatures, kTileMask) && walk.empty()) return;
    const TileMasking<Streams::kKeys, kBlockK> masking(mask, first_query + warp_row, kWarpRows);
    const int last_key = walk.first_row(walk.steps() - 1);
    const int batch = sequence.batch_q, row = sequence.begin_q + first_query, rows = sequence.len_q - first_query;
    Loader loader(shared, problem, sequence, head, seen);
    Queries queries(shared + Loader::kBytes, warp_row);
    OutputGradients dout(shared + Loader::kBytes + Queries::kBytes, warp_row);
    int first_key = walk.first_row(0);
    dout.start(gradients.dout, batch, row, head, rows, problem.head_dim_v);
    loader.start_values(first_key, true);
    queries.start(problem.q, batch, row, head, rows, problem.head_dim);
    loader.start_keys(first_key, true);

    const Variant<Config::kFeatures> variant(problem, sequence.index, head);
    float offsets[2 * kStrips], deltas[2 * kStrips];
    unrolled<2 * kStrips>([&](int half) {
      const int own_row = row + min(warp_row + lane_row(half), rows - 1);
      offsets[half] = backward_offset(*problem.lse.at(batch, own_row, head));
      deltas[half] = *gradients.delta.at(batch, own_row, head);
    });
    const auto offset = [&](int strip, int, int index) { return offsets[2 * strip + index / 2]; };
    const auto delta = [&](int strip, int, int index) { return deltas[2 * strip + index / 2]; };
    wait_for_tile<1>();

#pragma unroll 1
    for (int step = 0;; ++step) {
      const bool more = first_key != last_key, masked = masking.needed(first_key);
      const int next_key = walk.row_after(step, first_key);
      const bool partial = walk.partial(step);

      // dP = dO V^T. Then wait for K, and load the next V.
      typename Scores::Tile p = {}, ds = {};
      gemm_k_major<kDType>(ds, dout, loader.values);
      wait_for_tile();
      if (more) loader.start_values(next_key);

      // S = Q K^T, P = exp(S - LSE) and dS = P (dP - delta).
      gemm_k_major<kDType>(p, queries, loader.keys);
      const Scores scores{problem, sequence, variant, head, first_query + warp_row, first_key, masked, partial};
      if constexpr (Scores::kHasFeatures) {
        scores.with_features(p, ds, offset, delta);
      } else {
        scores.hide(p);
        scores.plain(p, ds, offset, delta);
      }
      // dQ += dS K. Then wait for the next V, and load its K.
      gemm_mn_major<kDType>(dq, rounded<kDType>(ds), loader.keys);
      if (!more) break;
      wait_for_tile();
      first_key = next_key;
      loader.start_keys(first_key);
    }
  }
};

}  // namespace fa::sm80
