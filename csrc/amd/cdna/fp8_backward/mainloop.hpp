// The main loop of the FP8 backward, as config.hpp lays it out. The order of instructions is pinned.
#pragma once

#include "amd/cdna/backward/scores.hpp"
#include "amd/cdna/backward/statistics.hpp"
#include "amd/cdna/fp8_backward/accumulator.hpp"
#include "amd/cdna/fp8_backward/load.hpp"
#include "amd/cdna/schedule.hpp"

namespace fa::cdna {

// A wave's 32 own rows of a row-major operand.
template <class Traits>
struct OwnOperand {
  ByteFragment fragments[Traits::kDepths];
  float scale;

  FA_DEVICE void load(const QuantizedOperand& operand, int head, int row) {
    const Buffer rows(operand.at(head, row), kMfmaRows * Traits::kWidth);
    const uint32_t lane_offset = lane_column() * Traits::kWidth + 16 * lane_half();
    unrolled<Traits::kDepths>([&](int depth) FA_LAMBDA {
      const uint32_t offset = lane_offset + depth * kMfma8Depth;
      fragments[depth] = join(rows.load<Fragment>(offset), rows.load<Fragment>(offset + kMfma8Depth / 2));
    });
    if constexpr (Traits::kWavesPerSimd == 1) {
      unrolled<Traits::kDepths>([&](int depth) FA_LAMBDA { keep_in_agprs(fragments[depth]); });
    }
    scale = *operand.scale_at(head, row);
  }
};

// What a wave keeps for its own rows from first to last of a sweep. Only one that owns keys uses dv.
template <class Traits>
struct OwnQuantizedRows {
  int first, first_channel;
  OwnOperand<Traits> k_or_q, v_or_do;
  GradientAccumulator<Traits> dk_or_dq, dv;
  uint64_t met_nan = 0;  // the lanes that saw one in a query's offset
};

// The steps of one query head.
template <class Traits>
class QuantizedHeadSteps {
  static constexpr bool kOwnsKeys = Traits::kOwnsKeys, kModifiesScores = modifies_scores(Traits::kFeatures);
  static constexpr int kAhead = Traits::kAhead, kSums = 1 + kOwnsKeys;
  // Of each step, beside the operands': the scales, and the terms of streamed queries.
  static constexpr int kOtherLoads = 1 + kOwnsKeys;
  static constexpr int kRoundingFillers = kSums * GradientAccumulator<Traits>::kWords;
  // A score passes through two fillers, so that no instruction waits for the one before. Each pair's dS is one more.
  static constexpr int kExponentialFillers = kAccumulatorSize + 1,
                       kHalfFillers = kExponentialFillers + kAccumulatorSize / 2;
  // Fillers between the reading of a term and its use.
  static constexpr int kTermLead = Traits::kWavesPerSimd == 1 ? 7 : 4;
  // gfx950's MFMA can apply the scales of dO and V, so dP starts from -delta and needs no vector work.
  static constexpr bool kScalesDp = kCdna4 && !kModifiesScores;

  using Statistics = std::conditional_t<kOwnsKeys, StatisticsLoader<Traits, kScaleRows, true>, OwnStatistics<true>>;

 public:
  static constexpr int kLdsUsed = Statistics::kBytes + OperandLoader<Traits>::kBytes;

  FA_DEVICE QuantizedHeadSteps(const QuantizedBackwardCall& call, const Sequence& sequence, int head, int first_row_q,
                               const StreamedOperands& streamed, OwnQuantizedRows<Traits>& own, LdsBytes lds)
      : own_(own),
        walk_(streamed.rows),
        first_(walk_.first_row(0)),
        end_(streamed.rows.end),
        loader_(lds + Statistics::kBytes, streamed, walk_, own.first_channel),
        scale_loader_(streamed, first_),
        modifier_(call.problem, sequence, head, own.first),
        statistics_(lds,
                    {call.operands.offset.at(head, first_row_q), call.operands.delta.at(head, first_row_q),
                     round_up(sequence.len_q, kOperandRows), -1.f, -1.f},
                    own.first, walk_) {}

  FA_DEVICE void run() {
    if constexpr (kScalesDp) own_exponent_ = shared_exponent(own_.v_or_do.scale);
    loader_.prime();
    statistics_.prime();
    lds_barrier();
    unrolled<kAhead>([&](int index) FA_LAMBDA { read(Traits::kFragments + index); });
    do {
      unrolled<kAhead>([&](int index) FA_LAMBDA { fragments_[index] = fragments_[Traits::kFragments + index]; });
      choose_scale();
      statistics_.advance();
      unrolled<Traits::kSlots>([&](auto slot) FA_LAMBDA { issue(slot); });
      first_ = next_first();
      ++step_;
    } while (first_ < end_);
    add_last_step();
  }

 private:
  FA_DEVICE int next_first() const { return walk_.row_after(step_, first_); }

  template <int kSlot>
  FA_DEVICE void issue(Constant<kSlot> slot) {
    // Later tiles move towards LDS.
    fill<OperandLoader<Traits>::kTransposedFillers, Traits::kLoadTransposed>(
        slot, [&](int filler) FA_LAMBDA { loader_.load_transposed(filler, first_); });
    fill<OperandLoader<Traits>::kRowMajorFillers, Traits::kLoadRowMajor>(
        slot, [&](int filler) FA_LAMBDA { loader_.load_row_major(filler, walk_.row_after(step_ + 1, next_first())); });
    if constexpr (kSlot == Traits::kLoadRowMajor.begin) statistics_.refill();
    // Round P and dS of the step before to E4M3.
    fill<kRoundingFillers, Traits::kRounding>(slot, [&](int filler) FA_LAMBDA { round(filler); });
    if constexpr (kSlot == Traits::kScales) take_scales();
    if constexpr (kSlot == Traits::kRounding.end) end_rounding();
    // P = exp2(S - LSE) and dS = P (dP - delta).
    work_on_half<0>(slot);
    work_on_half<1>(slot);
    // Pass the barriers, and read the fragments of later MFMAs.
    if constexpr (kSlot == Traits::kFirstBarrier) loader_.template publish_transposed<kOtherLoads>();
    if constexpr (kSlot == Traits::kLastBarrier) loader_.template publish_row_major<kOtherLoads>();
    constexpr int kRead = Traits::read_before(kSlot);
    unrolled<Traits::read_before(kSlot + 1) - kRead>([&](int index) FA_LAMBDA { read(kRead + index); });
    pin_order();
    // S and dP of this step, then the gradients of the step before.
    multiply<kSlot>();
    pin_order();
  }

  template <int kHalf, int kSlot>
  FA_DEVICE void work_on_half(Constant<kSlot> slot) {
    constexpr Slots kRange = Traits::kHalves[kHalf];
    if constexpr (kScalesDp && kSlot == 2 * kHalf * Traits::kGemmSlots) start_dp(kHalf);
    if constexpr (kSlot == kRange.begin - Traits::kParts) read_terms(kHalf, -kTermLead, 0);
    if constexpr (kSlot == kRange.begin) modify_scores(kHalf);
    fill<kHalfFillers, kRange>(slot, [&](int filler) FA_LAMBDA {
      read_terms(kHalf, filler, filler + 1);
      filler < kExponentialFillers ? exponentiate(kHalf, filler)
                                   : differentiate(kHalf, 2 * (filler - kExponentialFillers));
    });
    if constexpr (kOwnsKeys && kModifiesScores && kSlot == kRange.end - 1) drop(kHalf);
  }

  FA_DEVICE void read(int index) { fragments_[index] = loader_.fragment(index % Traits::kFragments); }

  template <int kSlot>
  FA_DEVICE void multiply() {
    constexpr int kMfma = kSlot / Traits::kParts, kPart = kSlot % Traits::kParts;
    const ByteFragment streamed =
        join(fragments_[Traits::first_fragment(kSlot)], fragments_[Traits::last_fragment(kSlot)]);
    if constexpr (kMfma < Traits::kScoreMfmas) {
      // S = Q K' and dP = dO V' alternate.
      constexpr int kGemm = kMfma / Traits::kDepths;
      Accumulator& result = (kGemm % 2 ? dp_ : scores_)[kGemm / 2];
      const ByteFragment own = (kGemm % 2 ? own_.v_or_do : own_.k_or_q).fragments[kMfma % Traits::kDepths];
      if constexpr (kScalesDp && kGemm % 2) {
        mfma8_scaled(result, streamed, streamed_exponent_, own, own_exponent_);
      } else {
        if constexpr (kSlot % Traits::kGemmSlots == 0) result = Accumulator{};
        mfma8_part<Factor::kE4m3>(result, streamed, own, kPart);
      }
    } else {
      // dV += P' dO and dK += dS' Q, or dQ += dS K.
      constexpr int kTile = kMfma - Traits::kScoreMfmas;
      (kTile < Traits::kDvMfmas ? own_.dv : own_.dk_or_dq).multiply(kTile % Traits::kSumTiles, streamed, kPart);
    }
  }

  FA_DEVICE void choose_scale() {
    if constexpr (kOwnsKeys) own_.dv.choose_scale(p_);
    own_.dk_or_dq.choose_scale(ds_);
  }

  FA_DEVICE void round(int filler) {
    filler % kSums ? own_.dv.round(p_, filler / kSums) : own_.dk_or_dq.round(ds_, filler / kSums);
  }

  FA_DEVICE void end_rounding() const {
    if constexpr (kOwnsKeys) own_.dv.end_rounding();
    own_.dk_or_dq.end_rounding();
  }

  FA_DEVICE void take_scales() {
    // The last step must not look past the operand's end.
    const StepScales scales = scale_loader_.take(next_first() < end_ ? next_first() - first_ : 0);
    score_unit_ = own_.k_or_q.scale * scales.q_or_k * modifier_.exponent_scale();
    dp_unit_ = own_.v_or_do.scale * scales.do_or_v;
    if constexpr (kScalesDp) streamed_exponent_ = shared_exponent(scales.do_or_v);
    p_.begin_step(scales.do_or_v);
    ds_.begin_step(scales.q_or_k_transposed);
    if constexpr (kOwnsKeys) some_score_term_ = statistics_.some_score_term();
  }

  // A lane that owns a query keeps its 16 copies of -delta, which the MFMA reads and leaves as they are.
  FA_DEVICE void start_dp(int half) {
    dp_[half] = kOwnsKeys ? statistics_.dp_terms(half * kMfmaRows) : Accumulator(statistics_.dp_quad(0, 0).x);
  }

  // The terms that are due for reading at fillers [begin, end). They come four at a time, which spares registers.
  FA_DEVICE void read_terms(int half, int begin, int end) {
    const Interval due{begin + kTermLead, end + kTermLead};
    if constexpr (!kModifiesScores) {
      unrolled<kAccumulatorSize / 4>([&](int quad) FA_LAMBDA {
        if (due.contains(4 * quad)) score_terms_[half][quad] = statistics_.score_quad(half * kMfmaRows, quad);
        if (!kScalesDp && due.contains(kExponentialFillers + 2 * quad))
          dp_terms_[quad] = statistics_.dp_quad(half * kMfmaRows, quad);
      });
    }
  }

  FA_DEVICE void modify_scores(int half) {
    const int offset = half * kMfmaRows, first = first_ + offset;
    if (kOwnsKeys && half == 1) own_.met_nan |= __builtin_amdgcn_ballot_w64(some_score_term_ != some_score_term_);
    if constexpr (kModifiesScores) {
      modifier_.transform(
          scores_[half], dp_[half], first, NoMasks(), [&]() FA_LAMBDA { return statistics_.score_terms(offset); },
          [&]() FA_LAMBDA { return statistics_.dp_terms(offset); }, score_unit_, dp_unit_);
    }
    if (__builtin_expect(!modifier_.unmasked(first), false)) modifier_.apply_mask(scores_[half], first);
  }

  // An offset is the difference of an LSE and a shift that may both be huge, so any probability may come out far past
  // 1. The exponential clamps its result for free. That makes 0 of a NaN: dS gets it back from delta, dV from met_nan.
  FA_DEVICE void exponentiate(int half, int filler) {
    if (filler < kAccumulatorSize) {
      const float score = scores_[half][filler];
      p_of_half_[filler] =
          kModifiesScores ? score : __builtin_fmaf(score, score_unit_, score_terms_[half][filler / 4][filler % 4]);
    }
    if (filler > 0) p_of_half_[filler - 1] = __builtin_amdgcn_fmed3f(fast_exp2(p_of_half_[filler - 1]), 0.f, 1.f);
  }

  FA_DEVICE void differentiate(int half, int element) {
    const auto ds = [&](int index) FA_LAMBDA {
      const float dp = dp_[half][index];
      return p_of_half_[index] *
             (kModifiesScores || kScalesDp ? dp : __builtin_fmaf(dp, dp_unit_, dp_terms_[index / 4][index % 4]));
    };
    ds_.set_pair(half * kAccumulatorSize + element, ds(element), ds(element + 1));
    if constexpr (kOwnsKeys)
      p_.set_pair(half * kAccumulatorSize + element, p_of_half_[element], p_of_half_[element + 1]);
  }

  FA_DEVICE void drop(int half) {
    float* p = p_.values + half * kAccumulatorSize;
    if (modifier_.drops())
      unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { p[element] = modifier_.p_for_dv(p[element], element); });
  }

  // Leaves LDS free, and no load in flight.
  FA_DEVICE void add_last_step() {
    choose_scale();
    unrolled<kRoundingFillers>([&](int filler) FA_LAMBDA { round(filler); });
    loader_.publish_last_transposed();
    constexpr int kFirstSlot = Traits::kScoreMfmas * Traits::kParts;
    unrolled<Traits::kFragments - 2 * Traits::kScoreMfmas>([&](int index)
                                                               FA_LAMBDA { read(2 * Traits::kScoreMfmas + index); });
    unrolled<Traits::kSlots - kFirstSlot>([&](auto slot) FA_LAMBDA { multiply<kFirstSlot + slot()>(); });
    lds_barrier();
  }

  OwnQuantizedRows<Traits>& own_;
  typename Traits::Walk walk_;
  int step_ = 0, first_, end_;  // of this step's streamed rows, and of all
  OperandLoader<Traits> loader_;
  ScaleLoader scale_loader_;
  BackwardModifier<Traits> modifier_;
  Statistics statistics_;
  Fragment fragments_[Traits::kFragments + kAhead];
  Accumulator scores_[2], dp_[2];
  TermQuad score_terms_[2][kAccumulatorSize / 4], dp_terms_[kAccumulatorSize / 4];
  float score_unit_, dp_unit_, some_score_term_, p_of_half_[kAccumulatorSize];
  uint32_t own_exponent_, streamed_exponent_;
  Unrounded p_, ds_;
};

}  // namespace fa::cdna
