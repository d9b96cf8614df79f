// The main loop of both backward kernels, as config.hpp lays it out. A step takes 16 of a tile's streamed rows.
#pragma once

#include "amd/rdna/backward/load.hpp"
#include "amd/rdna/own_row.hpp"

namespace fa::rdna {

// One wave's 16 own rows, and its slice of their channels.
template <class Traits>
class BackwardWave {
  using Waves = typename Traits::Waves;
  using Shared = typename Traits::Shared;
  static constexpr DType kDType = Traits::kDType;
  static constexpr Streams kStreams = Traits::kStreams;
  static constexpr bool kOwnsKeys = Traits::kOwnsKeys;
  static constexpr int kAhead = Traits::kReadAhead;

 public:
  // `head` is the own rows': a KV head, or a query head.
  FA_DEVICE BackwardWave(const Sequence& sequence, int head, int block_first)
      : sequence_(sequence), head_(head), first_(block_first + Waves::first_row()) {}

  FA_DEVICE void load(const BackwardCall& call) {
    const Problem& problem = call.problem;
    const int count = kOwnsKeys ? sequence_.len_k : sequence_.len_q;
    own_row(kOwnsKeys ? problem.k : problem.q, count, problem.head_dim, channel_q()).load(k_or_q_);
    own_row(kOwnsKeys ? problem.v : call.gradients.dout, count, problem.head_dim_v, channel_v()).load(v_or_do_);
    await(k_or_q_);
    await(v_or_do_);
  }

  // Adds what the rows `range` of one query head, or of its KV head, give to the own gradients.
  FA_DEVICE void mainloop(const Problem& problem, int query_head, const StreamedRows& rows, Interval range,
                          Shared& shared) {
    refresh_uniform(first_);  // or what follows from it would be kept for the next head
    const typename Traits::Walk walk(range);
    const Mask mask(problem.window, sequence_);
    const ScoreModifier<Traits::kFeatures, kStreams, 1> modifier(problem, sequence_, query_head, row(), first_,
                                                                 kWmmaRows);
    const float exponent_scale = modifier.exponent_scale(), keep_scale = problem.dropout.keep_scale;
    const WaveDropout<Traits::kFeatures, kStreams> dropout(problem, sequence_.index, query_head);
    // The wave helps to load all of the block's tiles, and computes on the rows that its own rows meet.
    const Interval met = uniform(mask.met_by_any<kStreams>(first_, kWmmaRows));
    BackwardLoader<Traits> loader(rows, walk, row());

    for (int step = 0; step < walk.steps(); ++step) {
      loader.advance(shared);
#pragma nounroll
      for (int in_tile = 0; in_tile < Traits::kTileRows; in_tile += kWmmaRows) {
        const int first = walk.first_row(step) + in_tile;
        if (in_tile > 0) shared.scores.skip();  // The last step's parts have been read.
        if (met.overlap({first, first + kWmmaRows}).empty()) {
          shared.scores.skip();
          continue;
        }
        Kept kept;
        if (__builtin_expect(dropout.used(), false)) kept = dropout.draw(first_, first);

        // S and dP.
        Accumulator s[1] = {}, dp[1] = {};
        gemm<kDType, kAhead>(s, typename Traits::QOrK(shared.q_or_k).from(in_tile, channel_q()), k_or_q_);
        gemm<kDType, kAhead>(dp, typename Traits::DoOrV(shared.do_or_v).from(in_tile, channel_v()), v_or_do_);
        shared.scores.add_up(s, dp);

        // P = exp2(scale * S - LSE) and dS = P (dP - delta). Most steps need no dropout, variant or mask.
        if (__builtin_expect(dropout.used(), false)) dp[0] = kept(dp[0], keep_scale);
        const auto scale_and_subtract = [&](Accumulator& values, float scale, Statistic which) FA_LAMBDA {
          unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
            const int row = in_tile + WmmaScores::first_row() + element;
            values[element] = values[element] * scale - loader.statistics.of(which, shared, row);
          });
          pin_value(values);  // so that only one kind of statistic is in registers at a time
          pin_order();
        };
        scale_and_subtract(dp[0], 1.f, kDelta);
        modifier.apply_variant(s, dp, first);
        scale_and_subtract(s[0], exponent_scale, kOffset);
        modifier.apply_mask(s, first);
        Accumulator p;
        unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { p[element] = probability(s[0][element]); });
        const Fragment ds_operand[] = {to_operand<kDType>(p * dp[0])};
        pin_value(ds_operand[0]);  // or P would be kept for it through dropout

        // dV' += dO' P.
        if constexpr (kOwnsKeys) {
          if (__builtin_expect(dropout.used(), false)) p = kept(p);
          const Fragment p_operand[] = {to_operand<kDType>(p)};
          const typename Traits::DoTransposed dout(shared.do_transposed);
          gemm<kDType, kAhead>(dv_, dout.from(channel_v(), in_tile), p_operand);
        }
        // dK' += Q' dS, or dQ' += K' dS'.
        const typename Traits::QOrKTransposed q_or_k(shared.q_or_k_transposed);
        gemm<kDType, kAhead>(dk_or_dq_, q_or_k.from(channel_q(), in_tile), ds_operand);
      }
    }
  }

  FA_DEVICE void epilogue(const BackwardCall& call);

 private:
  FA_DEVICE int row() const { return first_ + lane_column(); }
  FA_DEVICE static int channel_q() { return Waves::slice() * Traits::kSliceQ; }
  FA_DEVICE static int channel_v() { return Waves::slice() * Traits::kSliceV; }

  // This lane's row, if it is among the sequence's first `count`.
  FA_DEVICE OwnRow own_row(const Strided& tensor, int count, int width, int first_channel) const {
    const int batch = kOwnsKeys ? sequence_.batch_k : sequence_.batch_q;
    const int begin = kOwnsKeys ? sequence_.begin_k : sequence_.begin_q;
    return {tensor.at<uint16_t>(batch, begin + row(), head_), row() < count ? width : 0, first_channel};
  }

  const Sequence& sequence_;
  int head_, first_;
  Fragment k_or_q_[Traits::kSliceQ / kWmmaRows], v_or_do_[Traits::kSliceV / kWmmaRows];
  Accumulator dk_or_dq_[Traits::kSliceQ / kWmmaRows] = {}, dv_[Traits::kSliceV / kWmmaRows] = {};
};

}  // namespace fa::rdna
