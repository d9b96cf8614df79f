// The main loop of the backward pass for wide heads. Its GEMMs and its vector work take turns, between two barriers.
#pragma once

#include "amd/cdna/backward/own_rows.hpp"
#include "amd/cdna/backward/scores.hpp"
#include "amd/cdna/wide/backward/load.hpp"

namespace fa::cdna::wide {

// The steps of one query head. The rows are this wave's slices. The walk is not empty, and its rows end at `end`.
template <class Traits>
FA_DEVICE void add_head(const BackwardCall& call, const Sequence& sequence, int head, const Rows& q_or_k_rows,
                        const Rows& do_or_v_rows, const typename Traits::Walk& walk, int end, OwnRows<Traits>& own,
                        const Patches& patches) {
  using Walk = typename Traits::Walk;
  using Stream = DenseStream<kStepRows, Walk>;
  constexpr DType kDType = Traits::kDType;
  constexpr bool kOwnsKeys = Traits::kOwnsKeys;
  const Problem& problem = call.problem;

  BackwardModifier<Traits> modifier(problem, sequence, head, own.first);
  if (wave_index() > 0) modifier.skip_bias_gradients();
  std::conditional_t<kOwnsKeys, LaneStatistics<Walk>, OwnStatistics<>> statistics(
      nullptr,
      {problem.lse.at(sequence.batch_q, sequence.begin_q, head),
       call.gradients.delta.at(sequence.batch_q, sequence.begin_q, head), sequence.len_q, -1.f, -own.dp_lift()},
      own.first, walk);
  SliceLoader<kDType, Stream, true, true> q_or_k({q_or_k_rows, RowCursor(walk)}, patches);
  SliceLoader<kDType, Stream, true, kOwnsKeys> do_or_v({do_or_v_rows, RowCursor(walk)}, patches);
  q_or_k.lift = own.lifts.q_or_k;
  do_or_v.lift = own.lifts.do_or_v;
  typename Traits::Masks masks(problem, sequence, head, own.first, walk, 0);

  for (RowCursor step(walk); step.row() < end; step.advance()) {
    statistics.refill();

    // This wave's part of S = Q K'. dO is about to replace Q in LDS, so Q' waits for its GEMM in registers.
    Accumulator parts[2] = {};
    q_or_k.stage(VerbatimWidener());
    read_ahead<kSliceDepth>([&](int index) FA_LAMBDA { return q_or_k.k_major(index); },
                            [&](int index, Fragment a) FA_LAMBDA { mfma<kDType>(parts[0], a, own.k_or_q[index]); });
    Fragment q_transposed[2 * kSliceTiles];
    if constexpr (kOwnsKeys) {
      unrolled<2 * kSliceTiles>([&](int index) FA_LAMBDA { q_transposed[index] = q_or_k.mn_major(index); });
    }

    // Its part of dP = dO V', and the sums of all the parts.
    do_or_v.stage(VerbatimWidener());
    read_ahead<kSliceDepth>([&](int index) FA_LAMBDA { return do_or_v.k_major(index); },
                            [&](int index, Fragment a) FA_LAMBDA { mfma<kDType>(parts[1], a, own.v_or_do[index]); });
    parts[0] *= own.s_unit();
    parts[1] *= own.dp_unit();
    patches.share(parts);
    Accumulator s = patches.sum(0), dp = patches.sum(1) * own.dp_lift();

    // P = exp2(scale * S - LSE) and dS = P (dP - delta).
    modifier.apply(s, dp, step.row(), masks, statistics, statistics.some_score_term(), 1.f, own.dp_unit());
    Fragment p_operands[2], ds_operands[2];
    float ds[kAccumulatorSize], ds_peak;
    unrolled<kAccumulatorSize / 2>([&](int pair) FA_LAMBDA {
      const float p[2] = {fast_exp2(s[2 * pair]), fast_exp2(s[2 * pair + 1])};
      p_operands[pair / 4][pair % 4] =
          pack_operand<kDType>(modifier.p_for_dv(p[0], 2 * pair), modifier.p_for_dv(p[1], 2 * pair + 1));
      own.make_ds(pair, p[0] * dp[2 * pair], p[1] * dp[2 * pair + 1], ds, ds_peak, ds_operands);
    });
    if constexpr (Traits::kScalesDs) own.scale_ds(ds, ds_peak, ds_operands);

    // dV' += dO' P.
    if constexpr (kOwnsKeys) {
      read_ahead<2 * kSliceTiles>([&](int index) FA_LAMBDA { return do_or_v.mn_major(index); },
                                  [&](int index, Fragment a) FA_LAMBDA {
                                    mfma<kDType>(own.dv[index % kSliceTiles], a, p_operands[index / kSliceTiles]);
                                  });
    }
    // dK' += Q' dS, or dQ' += K' dS'.
    read_ahead<2 * kSliceTiles>(
        [&](int index) FA_LAMBDA { return kOwnsKeys ? q_transposed[index] : q_or_k.mn_major(index); },
        [&](int index, Fragment a)
            FA_LAMBDA { mfma<kDType>(own.dk_or_dq[index % kSliceTiles], a, ds_operands[index / kSliceTiles]); });
    lds_barrier();
  }
}

}  // namespace fa::cdna::wide
