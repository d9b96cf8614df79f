// The main loop of both backward kernels, as config.hpp lays it out. A step takes 16 of a tile's streamed rows.
#pragma once

#include "amd/rdna/backward/load.hpp"
#include "amd/rdna/dropout.hpp"
#include "amd/rdna/own_row.hpp"
#include "core/variant/bias_gradient.h"

namespace fa::rdna {

// A wave's 16 own rows, and its slice of their channels.
template <class Traits>
struct OwnRows {
  const Sequence& sequence;
  int head;  // a KV head, or a query head
  int first;
  Fragment k_or_q[Traits::kSliceQ / kWmmaRows], v_or_do[Traits::kSliceV / kWmmaRows];
  Accumulator dk_or_dq[Traits::kSliceQ / kWmmaRows] = {}, dv[Traits::kSliceV / kWmmaRows] = {};

  FA_DEVICE OwnRows(const Sequence& sequence, int head, int block_first)
      : sequence(sequence), head(head), first(block_first + Traits::Waves::first_row()) {}

  FA_DEVICE int row() const { return first + fresh_thread_index() % kWmmaRows; }
  FA_DEVICE static int channel_q() { return Traits::Waves::slice() * Traits::kSliceQ; }
  FA_DEVICE static int channel_v() { return Traits::Waves::slice() * Traits::kSliceV; }

  // This lane's row of a tensor, if it is among the sequence's first `count`.
  FA_DEVICE OwnRow row_in(const Strided& tensor, int count, int width, int first_channel) const {
    const int batch = Traits::kOwnsKeys ? sequence.batch_k : sequence.batch_q;
    const int begin = Traits::kOwnsKeys ? sequence.begin_k : sequence.begin_q;
    return {tensor.at<uint16_t>(batch, begin + row(), head), row() < count ? width : 0, first_channel};
  }

  FA_DEVICE void load(const BackwardCall& call) {
    const Problem& problem = call.problem;
    const int count = Traits::kOwnsKeys ? sequence.len_k : sequence.len_q;
    row_in(Traits::kOwnsKeys ? problem.k : problem.q, count, problem.head_dim, channel_q()).load(k_or_q);
    row_in(Traits::kOwnsKeys ? problem.v : call.gradients.dout, count, problem.head_dim_v, channel_v()).load(v_or_do);
    await(k_or_q);
    await(v_or_do);
  }
};

// Adds what one query head gives to a wave's own gradients.
template <class Traits>
class BackwardMainloop {
  using Shared = typename Traits::Shared;
  static constexpr DType kDType = Traits::kDType;
  static constexpr Features kFeatures = Traits::kFeatures;
  static constexpr Streams kStreams = Traits::kStreams;
  static constexpr int kAhead = Traits::kAhead;

 public:
  FA_DEVICE BackwardMainloop(const Problem& problem, int head, const StreamedRows& rows,
                             const typename Traits::Walk& walk, OwnRows<Traits>& own, Shared& shared)
      : problem_(problem),
        head_(head),
        steps_(walk.steps()),
        // Every slice has the same terms, so only the first adds them.
        learns_(wants_bias_gradients<kFeatures>(problem) && uniform(Traits::Waves::slice()) == 0),
        own_(own),
        shared_(shared),
        modifier_(problem, own.sequence, head, own.row(), own.first, kWmmaRows),
        exponent_scale_(modifier_.exponent_scale()),
        dropout_(problem, own.sequence.index, head),
        loader_(rows, walk, own.row()),
        masks_(problem, own.sequence, head, own.first, walk) {}

  FA_DEVICE void run() {
    for (int tile = 0; tile < steps_; ++tile) {
      loader_.advance(shared_);
      const int first = masks_.advance();
      unrolled<Traits::kTileRows / kWmmaRows>([&](int part) FA_LAMBDA {
        if (part > 0) shared_.scores.skip();  // The last step's sums have been read.
        if (modifier_.skips(first + part * kWmmaRows)) return shared_.scores.skip();
        step(part, first + part * kWmmaRows);
      });
    }
  }

 private:
  FA_DEVICE void step(int part, int first) {
    const int in_tile = part * kWmmaRows, channel_q = own_.channel_q(), channel_v = own_.channel_v();
    Kept kept;
    if (__builtin_expect(dropout_.used(), false)) kept = dropout_.draw(own_.first, first);

    // S and dP.
    Accumulator s[1] = {}, dp[1] = {};
    gemm<kDType, kAhead>(s, typename Traits::QOrK(shared_.as_loaded().q_or_k).from(in_tile, channel_q), own_.k_or_q);
    gemm<kDType, kAhead>(dp, typename Traits::DoOrV(shared_.as_loaded().do_or_v).from(in_tile, channel_v),
                         own_.v_or_do);
    shared_.scores.add_up(s, dp);
    loader_.turn(shared_);

    // P = exp2(scale * S - LSE) and dS = P (dP - delta). Most steps need no dropout, variant or mask.
    if (__builtin_expect(dropout_.used(), false)) dp[0] = kept(dp[0], problem_.dropout.keep_scale);
    scale_and_subtract(dp[0], 1.f, kDelta, in_tile);
    const Accumulator products = s[0], dp_less_delta = dp[0];
    modifier_.apply_variant(s, dp, first);
    modifier_.add_bias(s, first, masks_, part);
    scale_and_subtract(s[0], exponent_scale_, kOffset, in_tile);
    // For huge scores, the LSE's rounding could push P far past 1. Unlike a minimum, this keeps NaN.
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { s[0][element] -= __builtin_fmaxf(s[0][element], 0.f); });
    modifier_.apply_masks(s, first, masks_, part);
    Accumulator p;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { p[element] = fast_exp2(s[0][element]); });
    const Fragment ds_operand[] = {to_operand<kDType>(p * dp[0])};
    pin_value(ds_operand[0]);  // or P would be kept for it through dropout

    if constexpr (Traits::kOwnsKeys) {
      if (__builtin_expect(learns_, false)) {
        add_to_bias_gradients(p * dp_less_delta, products, first);
      }
      // dV' += dO' P.
      if (__builtin_expect(dropout_.used(), false)) p = kept(p);
      const Fragment p_operand[] = {to_operand<kDType>(p)};
      const typename Traits::DoTransposed dout(shared_.transposed().dout);
      gemm<kDType, kAhead>(own_.dv, dout.from(channel_v, in_tile), p_operand);
    }
    // dK' += Q' dS, or dQ' += K' dS'.
    const typename Traits::QOrKTransposed q_or_k(shared_.transposed().q_or_k);
    gemm<kDType, kAhead>(own_.dk_or_dq, q_or_k.from(channel_q, in_tile), ds_operand);
  }

  FA_DEVICE void scale_and_subtract(Accumulator& values, float scale, Statistic which, int in_tile) const {
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      const int row = in_tile + WmmaScores::first_row() + element;
      values[element] = values[element] * scale - loader_.statistics.of(which, shared_, row);
    });
    pin_value(values);  // so that only one kind of statistic is in registers at a time
    pin_order();
  }

  FA_DEVICE void add_to_bias_gradients(const Accumulator& terms, const Accumulator& products, int first) const {
    add_bias_gradients(problem_, own_.sequence.index, head_, [&](auto visit) FA_LAMBDA {
      modifier_.for_each_score(
          first, [&](int, int element, const At<>& at) FA_LAMBDA { visit(terms[element], at, products[element]); });
    });
    // This may leave a load unused. Waiting for a later one here spares every other step a wait for it.
    pin_value(Buffer(nullptr, 0).load<int>(0));
  }

  const Problem& problem_;
  int head_, steps_;
  bool learns_;
  OwnRows<Traits>& own_;
  Shared& shared_;
  ScoreModifier<kFeatures, kStreams, 1> modifier_;
  float exponent_scale_;
  WaveDropout<kFeatures, kStreams> dropout_;
  BackwardLoader<Traits> loader_;
  TileMasksOf<kFeatures, kStreams, Traits::kTileRows> masks_;
};

}  // namespace fa::rdna
