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
  using Statistics = std::conditional_t<Traits::kOwnsKeys, StatisticsLoader<Traits>, OwnStatistics<>>;
  static constexpr int kDsAt = Statistics::kBytes, kLoaderAt = kDsAt + Dq::kBytes;

 public:
  static constexpr int kLdsUsed = max_of(kLoaderAt + Loader::kBytes, Dq::kSetUpBytes);

  // `streamed` is not empty.
  FA_DEVICE BackwardMainloop(const BackwardCall& call, const Sequence& sequence, int head, const Rows& q_or_k,
                             const Rows& do_or_v, Interval streamed, OwnRows<Traits>& own, LdsBytes lds)
      : own_(own),
        lds_(lds),
        walk_(streamed),
        step_(walk_),
        end_(streamed.end),
        dq_row_bytes_(Dq::row_bytes(call.problem.head_dim)),
        dq_rows_(call.gradients.dq_accumulator.at(sequence.batch_q, sequence.begin_q + step_.row() - kStepRows, head)),
        loader_(lds + kLoaderAt, q_or_k, do_or_v, own.lifts, walk_),
        modifier_(call.problem, sequence, head, own.first, own.s_unit()),
        statistics_(lds,
                    {call.problem.lse.at(sequence.batch_q, sequence.begin_q, head),
                     call.gradients.delta.at(sequence.batch_q, sequence.begin_q, head), sequence.len_q,
                     modifier_.lse_factor(), -own.dp_lift()},
                    own.first, walk_) {}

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
    if constexpr (kSlot == Traits::kLastBarrier) advance<2 * Dq::kAddFillers + Traits::kOwnsKeys>();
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
    if constexpr (Traits::kModifiesScores) {
      modifier_.transform(
          s_, dp_, step_.row(), [&]() FA_LAMBDA { return statistics_.score_terms(); },
          [&]() FA_LAMBDA { return statistics_.dp_terms(); });
    }
    if (__builtin_expect(modifier_.needed(step_.row(), some_score_term_), false))
      modifier_.bound_and_mask(s_, step_.row());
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
    ds_[element] = p_[element] * dp_[element];
    ds_[element + 1] = p_[element + 1] * dp_[element + 1];
    if constexpr (Traits::kScalesDs) {
      ds_peak_ = __builtin_fmaxf(__builtin_fmaxf(element ? ds_peak_ : 0.f, magnitude(ds_[element])),
                                 magnitude(ds_[element + 1]));
      pin_value(ds_peak_);
    } else {
      ds_operands_[half][word] = pack_operand<kDType>(ds_[element], ds_[element + 1]);
    }
  }

  FA_DEVICE void scale_ds() {
    own_.ds_scale.fit(ds_, ds_peak_, [&](float rescale) FA_LAMBDA {
      if constexpr (Traits::kSumsDkOrDq) {
        unrolled<Traits::kHeadDim / kMfmaRows>([&](int tile) FA_LAMBDA { own_.dk_or_dq[tile] *= rescale; });
      }
    });
    const float factor = power_of_two(own_.ds_scale.exponent);
    unrolled<kAccumulatorSize / 2>([&](int pair) FA_LAMBDA {
      uint32_t word = pack_operand<kDType>(ds_[2 * pair] * factor, ds_[2 * pair + 1] * factor);
      refresh(word);  // or the compiler would round each value again for LDS
      ds_operands_[pair / 4][pair % 4] = word;
    });
    if constexpr (Traits::kAddsDq) Dq::write_unit(lds_ + kDsAt, own_.dq_unit());
  }

  // dQ runs a step late. In the first step it multiplies whatever LDS holds, and adds to no row.
  FA_DEVICE void add_dq(int filler) {
    const Buffer target(dq_rows_, pending_rows_ * dq_row_bytes_);
    own_.dq.add(target, filler / Dq::kAddFillers, filler % Dq::kAddFillers);
  }

  FA_DEVICE void add_last_dq() {
    pin_order();
    pending_rows_ = end_ - (step_.row() - behind_);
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
  Fragment fragments_[Traits::kFragments + kAhead];
  Accumulator s_, next_s_, dp_;
  float some_score_term_, p_[kAccumulatorSize], ds_[kAccumulatorSize], ds_peak_;
  Fragment p_operands_[2], ds_operands_[2];
};

}  // namespace fa::cdna
