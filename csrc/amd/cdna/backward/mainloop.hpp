// The main loop of the backward pass, as config.hpp lays it out. Its order is pinned, so it holds under any compiler.
#pragma once

#include "amd/cdna/backward/load.hpp"
#include "amd/cdna/backward/own_rows.hpp"
#include "amd/cdna/backward/scores.hpp"
#include "amd/cdna/backward/statistics.hpp"

namespace fa::cdna {

// The steps of one query head.
template <class Traits>
class BackwardMainloop {
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kAhead = Traits::kAhead;
  using Dq = typename OwnRows<Traits>::Dq;
  using Loader = BackwardLoader<Traits>;
  using Masks = typename Traits::Masks;
  using Statistics = std::conditional_t<Traits::kOwnsKeys, StatisticsLoader<Traits>, OwnStatistics<>>;
  static constexpr int kDsAt = Statistics::kBytes, kLoaderAt = kDsAt + Dq::kBytes;

 public:
  static constexpr int kLdsUsed = max_of(kLoaderAt + Loader::kBytes, Dq::kSetUpBytes);

  // The walk is not empty, and its rows end at `end`.
  FA_DEVICE BackwardMainloop(const BackwardCall& call, const Sequence& sequence, int head, const Rows& q_or_k,
                             const Rows& do_or_v, const typename Traits::Walk& walk, int end, OwnRows<Traits>& own,
                             LdsBytes lds)
      : own_(own),
        lds_(lds),
        walk_(walk),
        step_(walk_),
        end_(end),
        dq_row_bytes_(Dq::row_bytes(call.problem.head_dim)),
        dq_rows_(call.gradients.dq_accumulator.at(sequence.batch_q, sequence.begin_q + step_.row() - kStepRows, head)),
        loader_(lds + kLoaderAt, q_or_k, do_or_v, own.lifts, walk_),
        modifier_(call.problem, sequence, head, own.first, own.s_unit()),
        statistics_(lds,
                    {call.problem.lse.at(sequence.batch_q, sequence.begin_q, head),
                     call.gradients.delta.at(sequence.batch_q, sequence.begin_q, head), sequence.len_q,
                     modifier_.lse_factor(), -own.dp_lift()},
                    own.first, walk_),
        masks_(call.problem, sequence, head, own.first, walk_, 0) {}

  FA_DEVICE void run() {
    loader_.prime();
    statistics_.prime();
    advance<0>();
    unrolled<kAhead>([&](auto index) FA_LAMBDA { read<Traits::kFragments + index()>(); });
    do {
      unrolled<kAhead>([&](int index) FA_LAMBDA { fragments_[index] = fragments_[Traits::kFragments + index]; });
      s_ = next_s_;
      unrolled<Traits::kSlots>([&](auto slot) FA_LAMBDA {
        issue_fillers(slot);
        read_ahead(slot);
        pin_order();
        issue_mfma(slot);
        pin_order();
      });
      pending_rows_ = kStepRows;
      dq_rows_ += int64_t{behind_} * Traits::kHeadDim;
      behind_ = step_.advance();
    } while (step_.row() < end_);
    if constexpr (Traits::kAddsDq) add_last_dq();
    loader_.template drain<2 * Dq::kAddFillers>();
  }

 private:
  FA_DEVICE void issue_mfma(auto slot) {
    // S = Q K'. In a plain instance it starts from -LSE.
    gemm<Traits::kGemmS>(slot, [&](auto index, int part) FA_LAMBDA {
      mfma_part<kDType>(s_, fragment<Traits::kGemmS>(index), own_.k_or_q[index], part);
    });
    // dP = dO V'. In a plain instance it starts from -delta.
    gemm<Traits::kGemmDp>(slot, [&](auto index, int part) FA_LAMBDA {
      mfma_part<kDType>(dp_, fragment<Traits::kGemmDp>(index), own_.v_or_do[index], part);
    });
    // This block's share of dQ = dS K, for the step before.
    gemm<Traits::kGemmDq>(
        slot, [&](auto index, int tile) FA_LAMBDA { own_.dq.multiply(fragment<Traits::kGemmDq>(index), index, tile); });
    // dV' += dO' P.
    gemm<Traits::kGemmDv>(slot, [&](auto index, int part) FA_LAMBDA {
      constexpr int kTiles = Traits::kHeadDimV / kMfmaRows;
      mfma_part<kDType>(own_.dv[index % kTiles], fragment<Traits::kGemmDv>(index), p_operands_[index / kTiles], part);
    });
    // dK' += Q' dS, or dQ' += K' dS'.
    gemm<Traits::kGemmDkOrDq>(slot, [&](auto index, int part) FA_LAMBDA {
      constexpr int kTiles = Traits::kHeadDim / kMfmaRows;
      mfma_part<kDType>(own_.dk_or_dq[index % kTiles], fragment<Traits::kGemmDkOrDq>(index),
                        ds_operands_[index / kTiles], part);
    });
  }

  template <int kSlot>
  FA_DEVICE void issue_fillers(Constant<kSlot> slot) {
    // The streamed rows of later steps move towards LDS.
    if constexpr (kSlot == 0) loader_.look_ahead();
    fill<Loader::kEarlyFillers, Traits::kEarlyLoads>(slot, [&](auto filler) FA_LAMBDA { loader_.load_early(filler); });
    fill<Loader::kLateFillers, Traits::kLateLoads>(slot, [&](auto filler) FA_LAMBDA { loader_.load_late(filler); });
    if constexpr (kSlot == Traits::kLateLoads.begin) statistics_.refill();

    if constexpr (kSlot == 1) start_dp();
    if constexpr (kSlot == Traits::kModify) modify_scores();
    make_p_and_ds<0>(slot);
    make_p_and_ds<1>(slot);
    if constexpr (Traits::kScalesDs && kSlot == Traits::kLastDs) scale_ds();
    // dS goes to LDS, and the step before's dQ to the accumulator.
    if constexpr (Traits::kAddsDq) {
      write_ds<0>(slot);
      write_ds<1>(slot);
      fill<2 * Dq::kAddFillers, Traits::kAddDq>(slot, [&](auto filler) FA_LAMBDA { add_dq(filler); });
    }

    if constexpr (kSlot == Traits::kFirstBarrier) loader_.publish_mn_major();
    if constexpr (kSlot == Traits::kLastBarrier) advance<2 * Dq::kAddFillers + Traits::kOwnsKeys + Masks::kLoads>();
  }

  template <int kHalf>
  FA_DEVICE void make_p_and_ds(auto slot) {
    // P = exp2(scale * S - LSE).
    fill<10, Traits::kMakeP[kHalf]>(slot, [&](auto filler) FA_LAMBDA { exponentiate(kHalf, filler); });
    // dS = P (dP - delta).
    if constexpr (Traits::kMakesDs) {
      fill<4, Traits::kMakeDs[kHalf]>(slot, [&](auto word) FA_LAMBDA { make_ds(kHalf, word); });
    }
  }

  template <int kHalf>
  FA_DEVICE void write_ds(auto slot) {
    fill<Dq::kWriteFillers, Traits::kWriteDs[kHalf]>(
        slot, [&](auto filler) FA_LAMBDA { own_.dq.write(lds_ + kDsAt, ds_operands_[kHalf], kHalf, filler); });
  }

  FA_DEVICE void start_dp() {
    dp_ = Traits::kModifiesScores ? Accumulator{} : statistics_.dp_terms();
    some_score_term_ = statistics_.some_score_term();
  }

  FA_DEVICE void modify_scores() {
    modifier_.apply(s_, dp_, step_.row(), masks_, statistics_, some_score_term_, own_.s_unit(), own_.dp_unit());
  }

  // A score passes through three fillers, so that no instruction waits for the one before.
  FA_DEVICE void exponentiate(int half, int filler) {
    const int element = 8 * half + filler;
    if (filler < 8) p_[element] = s_[element] * modifier_.exponent_scale();
    if (filler >= 1 && filler <= 8) p_[element - 1] = fast_exp2(p_[element - 1]);
    if (!Traits::kSumsDv || filler < 3 || filler % 2 == 0) return;
    p_operands_[half][filler / 2 - 1] = pack_operand<kDType>(modifier_.p_for_dv(p_[element - 3], element - 3),
                                                             modifier_.p_for_dv(p_[element - 2], element - 2));
  }

  FA_DEVICE void make_ds(int half, int word) {
    const int element = 8 * half + 2 * word;
    own_.make_ds(element / 2, p_[element] * dp_[element], p_[element + 1] * dp_[element + 1], ds_, ds_peak_,
                 ds_operands_);
  }

  FA_DEVICE void scale_ds() {
    own_.scale_ds(ds_, ds_peak_, ds_operands_);
    if constexpr (Traits::kAddsDq) Dq::write_unit(lds_ + kDsAt, own_.dq_unit());
  }

  // dQ runs a step late. In the first step it multiplies whatever LDS holds, and adds to no row.
  FA_DEVICE void add_dq(int filler) {
    const Buffer target(dq_rows_, pending_rows_ * dq_row_bytes_);
    own_.dq.add(target, filler / Dq::kAddFillers, filler % Dq::kAddFillers);
  }

  FA_DEVICE void add_last_dq() {
    pin_order();
    pending_rows_ = min_of(end_ - (step_.row() - behind_), kStepRows);
    own_.dq.read_units(lds_ + kDsAt);
    unrolled<Traits::kGemmDq.fragments>([&](int index) FA_LAMBDA {
      const Fragment ds = own_.dq.fragment(lds_ + kDsAt, index);
      unrolled<Traits::kGemmDq.slots_each>([&](int tile) FA_LAMBDA { own_.dq.multiply(ds, index, tile); });
    });
    unrolled<2 * Dq::kAddFillers>([&](int filler) FA_LAMBDA { add_dq(filler); });
  }

  // The barrier at which a step's tiles give way to the next's. The step has made kAccesses beside the loader's.
  template <int kAccesses>
  FA_DEVICE void advance() {
    loader_.template advance<kAccesses>();
    statistics_.advance();
    if constexpr (Traits::kAddsDq) own_.dq.advance();
  }

  template <Gemm kGemm>
  FA_DEVICE Fragment fragment(int index) const {
    return fragments_[kGemm.first_fragment + index];
  }

  template <int kSlot>
  FA_DEVICE void read_ahead(Constant<kSlot>) {
    if constexpr (constexpr int kFragment = Traits::read_in(kSlot); kFragment >= 0) {
      read<kFragment>();
      // On gfx950 the loop is short of issue slots. Asking for the next fragment early lets one wait serve two.
      constexpr int kInUse = kFragment - kAhead;
      if constexpr (kCdna4 && kAhead >= 4 && kInUse % 2 == 0) pin_value(fragments_[kInUse + 1]);
    }
  }

  template <int kFragment>
  FA_DEVICE void read() {
    constexpr int kInStep = kFragment % Traits::kFragments, kIndex = kInStep - Traits::gemm_of(kInStep).first_fragment;
    if constexpr (kInStep == 0) next_s_ = Traits::kModifiesScores ? Accumulator{} : statistics_.score_terms();
    Fragment& fragment = fragments_[kFragment];
    if constexpr (Traits::kGemmS.holds_fragment(kInStep)) {
      fragment = loader_.q_or_k(kIndex);
    } else if constexpr (Traits::kGemmDp.holds_fragment(kInStep)) {
      fragment = loader_.do_or_v(kIndex);
    } else if constexpr (Traits::kGemmDq.holds_fragment(kInStep)) {
      if constexpr (kIndex == 0) own_.dq.read_units(lds_ + kDsAt);
      fragment = own_.dq.fragment(lds_ + kDsAt, kIndex);
    } else if constexpr (Traits::kGemmDv.holds_fragment(kInStep)) {
      fragment = loader_.do_transposed(kIndex);
    } else {
      fragment = loader_.q_or_k_transposed(kIndex);
    }
  }

  OwnRows<Traits>& own_;
  LdsBytes lds_;
  typename Traits::Walk walk_;
  RowCursor<typename Traits::Walk> step_;
  int end_;  // of the streamed rows
  uint32_t dq_row_bytes_;
  // dQ is still to be added for the step before, which began `behind_` rows before this one.
  float* dq_rows_;
  int behind_ = kStepRows, pending_rows_ = 0;
  Loader loader_;
  BackwardModifier<Traits> modifier_;
  Statistics statistics_;
  Masks masks_;
  Fragment fragments_[Traits::kFragments + kAhead];
  Accumulator s_, next_s_, dp_;
  float some_score_term_, p_[kAccumulatorSize], ds_[kAccumulatorSize], ds_peak_;
  Fragment p_operands_[2], ds_operands_[2];
};

}  // namespace fa::cdna
