// The main loop of the FP8 backward, as quantized_backward_plan.hpp lays it out. The order of instructions is pinned.
#pragma once

#include "amd/cdna/backward/load.hpp"
#include "amd/cdna/backward/scores.hpp"
#include "amd/cdna/fp8_backward/accumulator.hpp"
#include "amd/cdna/fp8_backward/load.hpp"
#include "amd/cdna/schedule.hpp"

namespace fa::cdna {

// A wave's 32 own rows of a pack by rows.
template <class Plan>
struct OwnOperand {
  ByteFragment fragments[Plan::kDepths];
  float scale;

  FA_DEVICE void load(const Pack& pack, int head, int row) {
    const Buffer rows(pack.at(head, row), kMfmaRows * Plan::kWidth);
    const uint32_t lane_offset = lane_column() * Plan::kWidth + 16 * lane_half();
    unrolled<Plan::kDepths>([&](int depth) FA_LAMBDA {
      const uint32_t offset = lane_offset + depth * kMfma8Depth;
      fragments[depth] = join(rows.load<Fragment>(offset), rows.load<Fragment>(offset + kMfma8Depth / 2));
    });
    if constexpr (Plan::kWavesPerSimd == 1) {
      unrolled<Plan::kDepths>([&](int depth) FA_LAMBDA { keep_in_agprs(fragments[depth]); });
    }
    scale = *pack.scale_at(head, row);
  }
};

// What a wave keeps for its own rows from first to last of a sweep. Only one that owns keys uses value_sum.
template <class Plan>
struct OwnPackedRows {
  int first, first_channel;
  OwnOperand<Plan> scoring, value;
  ScaledSum<Plan> scoring_sum, value_sum;
  uint64_t met_nan = 0;  // the lanes that saw one in a query's offset
};

// The steps of one query head.
template <class Plan>
class PackedHeadSteps {
  static constexpr bool kOwnsKeys = Plan::kOwnsKeys;
  static constexpr int kAhead = Plan::kAhead, kSums = 1 + kOwnsKeys;
  // Of each step, beside the packs': the scales, and the terms of streamed queries.
  static constexpr int kOtherLoads = 1 + kOwnsKeys;
  static constexpr int kRoundingJobs = kSums * ScaledSum<Plan>::kWords;
  // A score passes through two jobs, so that no instruction waits for the one before. Each pair's dS is one more.
  static constexpr int kWeighJobs = kSlots + 1, kHalfJobs = kWeighJobs + kSlots / 2;
  // Jobs between the reading of a term and its use.
  static constexpr int kTermLead = Plan::kWavesPerSimd == 1 ? 7 : 4;
  // gfx950's MFMA can apply the scales of dO and V, so dP starts from -delta and needs no vector work.
  static constexpr bool kScalesDp = kCdna4 && !Plan::kGeneral;

  using Terms = std::conditional_t<kOwnsKeys, TermFeed<Plan, kScaleRows, true>, OwnTerms<true>>;

 public:
  static constexpr int kLdsUsed = Terms::kBytes + PackFeed<Plan>::kBytes;

  FA_DEVICE PackedHeadSteps(const QuantizedBackwardCall& call, const Sequence& sequence, int head, int first_row_q,
                            const StreamedPacks& streamed, OwnPackedRows<Plan>& own, LdsBytes lds)
      : own_(own),
        first_(streamed.rows.begin),
        end_(streamed.rows.end),
        feed_(lds + Terms::kBytes, streamed, own.first_channel),
        scale_feed_(streamed),
        rules_(call.problem, sequence, head, own.first),
        terms_(lds, call.packs.offset.at(head, first_row_q), call.packs.delta.at(head, first_row_q),
               round_up(sequence.len_q, kPackRows), kOwnsKeys ? first_ : own.first, -1.f) {}

  FA_DEVICE void run() {
    if constexpr (kScalesDp) own_value_exponent_ = shared_exponent(own_.value.scale);
    feed_.prime();
    terms_.prime();
    lds_barrier();
    unrolled<kAhead>([&](int index) FA_LAMBDA { read(Plan::kFragments + index); });
    do {
      unrolled<kAhead>([&](int index) FA_LAMBDA { fragments_[index] = fragments_[Plan::kFragments + index]; });
      admit();
      terms_.advance();
      unrolled<Plan::kPlaces>([&](auto place) FA_LAMBDA { take<place()>(); });
      first_ += kScaleRows;
    } while (first_ < end_);
    add_last_step();
  }

 private:
  template <int kPlace>
  FA_DEVICE void take() {
    spread<PackFeed<Plan>::kEarlyJobs, Plan::kEarly, kPlace>([&](int job) FA_LAMBDA { feed_.early_job(job, first_); });
    spread<PackFeed<Plan>::kLateJobs, Plan::kLate, kPlace>([&](int job) FA_LAMBDA { feed_.late_job(job, first_); });
    if constexpr (kPlace == Plan::kLate.first) terms_.refill();
    spread<kRoundingJobs, Plan::kRounding, kPlace>([&](int job) FA_LAMBDA { round(job); });
    if constexpr (kPlace == Plan::kScales) take_scales();
    if constexpr (kPlace == Plan::kRounding.last + 1) end_rounding();
    work_on_half<0, kPlace>();
    work_on_half<1, kPlace>();
    if constexpr (kPlace == Plan::kFirstBarrier) feed_.template publish_columns<kOtherLoads>();
    if constexpr (kPlace == Plan::kLastBarrier) feed_.template publish_rows<kOtherLoads>();
    constexpr int kRead = Plan::read_before(kPlace);
    unrolled<Plan::read_before(kPlace + 1) - kRead>([&](int index) FA_LAMBDA { read(kRead + index); });
    pin_order();
    multiply<kPlace>();
    pin_order();
  }

  template <int kHalf, int kPlace>
  FA_DEVICE void work_on_half() {
    constexpr Span kSpan = Plan::kHalves[kHalf];
    if constexpr (kScalesDp && kPlace == 2 * kHalf * Plan::kProductPlaces) start_dp(kHalf);
    if constexpr (kPlace == kSpan.first - Plan::kParts) read_terms(kHalf, -kTermLead, 0);
    if constexpr (kPlace == kSpan.first) apply_rules(kHalf);
    spread<kHalfJobs, kSpan, kPlace>([&](int job) FA_LAMBDA {
      read_terms(kHalf, job, job + 1);
      job < kWeighJobs ? weigh(kHalf, job) : differentiate(kHalf, 2 * (job - kWeighJobs));
    });
    if constexpr (kOwnsKeys && Plan::kGeneral && kPlace == kSpan.last) drop(kHalf);
  }

  template <int kJobs, Span kSpan, int kPlace>
  FA_DEVICE static void spread(auto&& job) {
    share_of_jobs<kJobs, kSpan.first, kSpan.last + 1, kPlace>(job);
  }

  FA_DEVICE void read(int index) { fragments_[index] = feed_.fragment(index % Plan::kFragments); }

  template <int kPlace>
  FA_DEVICE void multiply() {
    constexpr int kMfma = kPlace / Plan::kParts, kPart = kPlace % Plan::kParts;
    const ByteFragment streamed =
        join(fragments_[Plan::first_fragment(kPlace)], fragments_[Plan::last_fragment(kPlace)]);
    if constexpr (kMfma < Plan::kRowMfmas) {
      constexpr int kProduct = kMfma / Plan::kDepths;
      Accumulator& product = (kProduct % 2 ? dp_ : scores_)[kProduct / 2];
      const ByteFragment own = (kProduct % 2 ? own_.value : own_.scoring).fragments[kMfma % Plan::kDepths];
      if constexpr (kScalesDp && kProduct % 2) {
        mfma8_scaled(product, streamed, value_exponent_, own, own_value_exponent_);
      } else {
        if constexpr (kPlace % Plan::kProductPlaces == 0) product = Accumulator{};
        mfma8_part<Factor::kE4m3>(product, streamed, own, kPart);
      }
    } else {
      constexpr int kTile = kMfma - Plan::kRowMfmas;
      (kTile < Plan::kValueMfmas ? own_.value_sum : own_.scoring_sum)
          .multiply(kTile % Plan::kSumTiles, streamed, kPart);
    }
  }

  FA_DEVICE void admit() {
    if constexpr (kOwnsKeys) own_.value_sum.admit(p_);
    own_.scoring_sum.admit(ds_);
  }

  FA_DEVICE void round(int job) {
    job % kSums ? own_.value_sum.round(p_, job / kSums) : own_.scoring_sum.round(ds_, job / kSums);
  }

  FA_DEVICE void end_rounding() const {
    if constexpr (kOwnsKeys) own_.value_sum.end_rounding();
    own_.scoring_sum.end_rounding();
  }

  FA_DEVICE void take_scales() {
    const StepScales scales = scale_feed_.take(first_ + kScaleRows >= end_);
    score_unit_ = own_.scoring.scale * scales.scoring * rules_.exponent_scale();
    dp_unit_ = own_.value.scale * scales.value;
    if constexpr (kScalesDp) value_exponent_ = shared_exponent(scales.value);
    p_.begin_step(scales.value);
    ds_.begin_step(scales.scoring_columns);
    if constexpr (kOwnsKeys) some_score_term_ = terms_.some_score_term();
  }

  // A lane that owns a query keeps its 16 copies of -delta, which the MFMA reads and leaves as they are.
  FA_DEVICE void start_dp(int half) {
    dp_[half] = kOwnsKeys ? terms_.dp_terms(half * kMfmaRows) : Accumulator(terms_.dp_quad(0, 0).x);
  }

  // The terms that are due for reading at jobs [begin, end). They come four at a time, which spares registers.
  FA_DEVICE void read_terms(int half, int begin, int end) {
    const Interval due{begin + kTermLead, end + kTermLead};
    if constexpr (!Plan::kGeneral) {
      unrolled<kSlots / 4>([&](int quad) FA_LAMBDA {
        if (due.contains(4 * quad)) score_terms_[half][quad] = terms_.score_quad(half * kMfmaRows, quad);
        if (!kScalesDp && due.contains(kWeighJobs + 2 * quad)) dp_terms_[quad] = terms_.dp_quad(half * kMfmaRows, quad);
      });
    }
  }

  FA_DEVICE void apply_rules(int half) {
    const int offset = half * kMfmaRows, first = first_ + offset;
    if (kOwnsKeys && half == 1) own_.met_nan |= __builtin_amdgcn_ballot_w64(some_score_term_ != some_score_term_);
    if constexpr (Plan::kGeneral) {
      rules_.transform(
          scores_[half], dp_[half], first, [&]() FA_LAMBDA { return terms_.score_terms(offset); },
          [&]() FA_LAMBDA { return terms_.dp_terms(offset); }, score_unit_, dp_unit_);
    }
    if (__builtin_expect(!rules_.unmasked(first), false)) rules_.apply_mask(scores_[half], first);
  }

  // An offset is the difference of an LSE and a shift that may both be huge, so any probability may come out far past
  // 1. The exponential clamps its result for free. That makes 0 of a NaN: dS gets it back from delta, dV from met_nan.
  FA_DEVICE void weigh(int half, int job) {
    if (job < kSlots) {
      const float score = scores_[half][job];
      weights_[job] = Plan::kGeneral ? score : __builtin_fmaf(score, score_unit_, score_terms_[half][job / 4][job % 4]);
    }
    if (job > 0) weights_[job - 1] = __builtin_amdgcn_fmed3f(fast_exp2(weights_[job - 1]), 0.f, 1.f);
  }

  FA_DEVICE void differentiate(int half, int slot) {
    const auto ds = [&](int index) FA_LAMBDA {
      const float dp = dp_[half][index];
      return weights_[index] *
             (Plan::kGeneral || kScalesDp ? dp : __builtin_fmaf(dp, dp_unit_, dp_terms_[index / 4][index % 4]));
    };
    ds_.set_pair(half * kSlots + slot, ds(slot), ds(slot + 1));
    if constexpr (kOwnsKeys) p_.set_pair(half * kSlots + slot, weights_[slot], weights_[slot + 1]);
  }

  FA_DEVICE void drop(int half) {
    float* p = p_.values + half * kSlots;
    if (rules_.drops()) unrolled<kSlots>([&](int slot) FA_LAMBDA { p[slot] = rules_.value_weight(p[slot], slot); });
  }

  // Leaves LDS free, and no load in flight.
  FA_DEVICE void add_last_step() {
    admit();
    unrolled<kRoundingJobs>([&](int job) FA_LAMBDA { round(job); });
    feed_.publish_last_columns();
    constexpr int kFirstPlace = Plan::kRowMfmas * Plan::kParts;
    unrolled<Plan::kFragments - 2 * Plan::kRowMfmas>([&](int index) FA_LAMBDA { read(2 * Plan::kRowMfmas + index); });
    unrolled<Plan::kPlaces - kFirstPlace>([&](auto place) FA_LAMBDA { multiply<kFirstPlace + place()>(); });
    lds_barrier();
  }

  OwnPackedRows<Plan>& own_;
  int first_, end_;  // of this step's streamed rows, and of all
  PackFeed<Plan> feed_;
  ScaleFeed scale_feed_;
  BackwardRules<Plan> rules_;
  Terms terms_;
  Fragment fragments_[Plan::kFragments + kAhead];
  Accumulator scores_[2], dp_[2];
  TermQuad score_terms_[2][kSlots / 4], dp_terms_[kSlots / 4];
  float score_unit_, dp_unit_, some_score_term_, weights_[kSlots];
  uint32_t own_value_exponent_, value_exponent_;
  PendingWeights p_, ds_;
};

}  // namespace fa::cdna
