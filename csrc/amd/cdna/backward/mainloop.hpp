// The main loop of the backward pass, as backward_plan.hpp lays it out. The order of instructions is pinned.
#pragma once

#include "amd/cdna/backward/dq.hpp"
#include "amd/cdna/backward/load.hpp"
#include "amd/cdna/backward/scores.hpp"
#include "core/schedule/work_order.h"

namespace fa::cdna {

// For a sweep that adds nothing to the accumulator.
struct NoDqSum {
  static constexpr int kBytes = 0, kSetUpBytes = 0, kWriteJobs = 0, kAddJobs = 0;
  FA_DEVICE static uint32_t row_bytes(int) { return 0; }
};

// What a wave keeps for its 32 own rows from first to last.
template <class Plan>
struct OwnRows {
  using Dq = std::conditional_t<Plan::kAddsDq, DqSum<Plan>, NoDqSum>;

  int first;
  Fragment scoring[Plan::kHeadDim / kMfmaDepth], value[Plan::kHeadDimV / kMfmaDepth];
  Accumulator scoring_sums[Plan::kHeadDim / kMfmaRows] = {}, value_sums[Plan::kHeadDimV / kMfmaRows] = {};
  Dq dq;
};

FA_DEVICE Rows query_rows(const Strided& tensor, const Sequence& sequence, int head, int width) {
  return {tensor, sequence.batch_q, sequence.begin_q, head, sequence.len_q, width};
}

FA_DEVICE Rows key_rows(const Strided& tensor, const Sequence& sequence, int head_k, int width, int count) {
  return {tensor, sequence.batch_k, sequence.begin_k, head_k, count, width};
}

// The steps of one query head.
template <class Plan>
class HeadSteps {
  static constexpr DType kDType = Plan::kDType;
  static constexpr int kAhead = Plan::kAhead;
  using Dq = typename OwnRows<Plan>::Dq;

  using Terms = std::conditional_t<Plan::kOwnsKeys, TermFeed<Plan>, OwnTerms<>>;
  static constexpr int kDsAt = Terms::kBytes, kFeedAt = kDsAt + Dq::kBytes;

 public:
  static constexpr int kLdsUsed = max_of(kFeedAt + Feed<Plan>::kBytes, Dq::kSetUpBytes);

  // `streamed` is not empty, and begins at a multiple of 16.
  FA_DEVICE HeadSteps(const BackwardCall& call, const Sequence& sequence, int head, const Rows& scoring,
                      const Rows& value, Interval streamed, OwnRows<Plan>& own, LdsBytes lds)
      : own_(own),
        lds_(lds),
        first_(streamed.begin),
        end_(streamed.end),
        dq_row_bytes_(Dq::row_bytes(call.problem.head_dim)),
        dq_rows_(call.gradients.dq_accumulator.at(sequence.batch_q, sequence.begin_q, head)),
        feed_(lds + kFeedAt, scoring, value, streamed.begin),
        rules_(call.problem, sequence, head, own.first),
        terms_(lds, call.problem.lse.at(sequence.batch_q, sequence.begin_q, head),
               call.gradients.delta.at(sequence.batch_q, sequence.begin_q, head), sequence.len_q,
               Plan::kOwnsKeys ? streamed.begin : own.first, rules_.lse_factor()) {}

  FA_DEVICE void run() {
    feed_.prime();
    terms_.prime();
    advance<0>();
    unrolled<kAhead>([&](auto index) FA_LAMBDA { read<Plan::kFragments + index()>(); });
    do {
      unrolled<kAhead>([&](int index) FA_LAMBDA { fragments_[index] = fragments_[Plan::kFragments + index]; });
      scores_ = next_scores_;
      unrolled<Plan::kPlaces>([&](auto place) FA_LAMBDA { take<place()>(); });
      pending_rows_ = kStepRows;
      first_ += kStepRows;
    } while (first_ < end_);
    if constexpr (Plan::kAddsDq) add_last_dq();
    feed_.template drain<2 * Dq::kAddJobs>();
  }

 private:
  template <int kPlace>
  FA_DEVICE void take() {
    if constexpr (kPlace == 0) feed_.look_ahead();
    spread<&HeadSteps::fill_early, Feed<Plan>::kEarlyJobs, Plan::kEarly, kPlace>();
    spread<&HeadSteps::fill_late, Feed<Plan>::kLateJobs, Plan::kLate, kPlace>();
    if constexpr (kPlace == Plan::kLate.first) terms_.refill();
    if constexpr (kPlace == 1) start_dp();
    if constexpr (kPlace == Plan::kRules) apply_rules();
    work_on_half<0, kPlace>();
    work_on_half<1, kPlace>();
    if constexpr (Plan::kAddsDq) spread<&HeadSteps::add_dq, 2 * Dq::kAddJobs, kAdds, kPlace>();
    if constexpr (kPlace == Plan::kFirstBarrier) feed_.publish_columns();
    if constexpr (kPlace == Plan::kLastBarrier) advance<2 * Dq::kAddJobs + Plan::kOwnsKeys>();
    if constexpr (Plan::read_at(kPlace) >= 0) read<Plan::read_at(kPlace)>();
    // On gfx950 the loop is short of issue slots. Asking for the next fragment early lets one wait serve two.
    constexpr int kInUse = Plan::read_at(kPlace) - kAhead;
    if constexpr (kCdna4 && kAhead >= 4 && kInUse >= 0 && kInUse % 2 == 0) pin_value(fragments_[kInUse + 1]);
    pin_order();
    multiply<kPlace>();
    pin_order();
  }

  template <int kHalf, int kPlace>
  FA_DEVICE void work_on_half() {
    spread<&HeadSteps::weigh<kHalf>, 10, Plan::kWeights[kHalf], kPlace>();
    if constexpr (Plan::kMakesDs) spread<&HeadSteps::differentiate<kHalf>, 4, Plan::kDs[kHalf], kPlace>();
    if constexpr (Plan::kAddsDq) spread<&HeadSteps::write_ds<kHalf>, Dq::kWriteJobs, Plan::kDsWrites[kHalf], kPlace>();
  }

  template <void (HeadSteps::*kJob)(int), int kJobs, Span kSpan, int kPlace>
  FA_DEVICE void spread() {
    constexpr int kFirst = kSpan.done_before(kPlace, kJobs), kCount = kSpan.done_before(kPlace + 1, kJobs) - kFirst;
    if constexpr (kCount > 0) run_jobs<kJob>(kFirst, std::make_integer_sequence<int, kCount>{});
  }
  template <void (HeadSteps::*kJob)(int), int... kIndices>
  FA_DEVICE void run_jobs(int first, std::integer_sequence<int, kIndices...>) {
    ((this->*kJob)(first + kIndices), ...);
  }

  template <int kAccesses>
  FA_DEVICE void advance() {
    feed_.template advance<kAccesses>();
    terms_.advance();
    if constexpr (Plan::kAddsDq) own_.dq.advance();
  }

  template <int kFragment>
  FA_DEVICE void read() {
    constexpr int kInStep = kFragment % Plan::kFragments, kIndex = kInStep - Plan::phase_of(kInStep).first_fragment;
    if constexpr (kInStep == 0) next_scores_ = Plan::kGeneral ? Accumulator{} : terms_.score_terms();
    Fragment& fragment = fragments_[kFragment];
    if constexpr (Plan::kScores.holds_fragment(kInStep)) {
      fragment = feed_.scoring_by_rows(kIndex);
    } else if constexpr (Plan::kDp.holds_fragment(kInStep)) {
      fragment = feed_.value_by_rows(kIndex);
    } else if constexpr (Plan::kDqSum.holds_fragment(kInStep)) {
      fragment = own_.dq.fragment(lds_ + kDsAt, kIndex);
    } else if constexpr (Plan::kValueSum.holds_fragment(kInStep)) {
      fragment = feed_.value_by_columns(kIndex);
    } else {
      fragment = feed_.scoring_by_columns(kIndex);
    }
  }

  template <int kPlace>
  FA_DEVICE void multiply() {
    constexpr Phase kPhase = Plan::phase_at(kPlace);
    constexpr int kIndex = (kPlace - kPhase.begin) / kPhase.places_each;
    constexpr int kPart = (kPlace - kPhase.begin) % kPhase.places_each;
    constexpr int kHalf = kIndex / (kPhase.fragments / 2), kTile = kIndex % (kPhase.fragments / 2);
    const Fragment fragment = fragments_[kPhase.first_fragment + kIndex];
    if constexpr (Plan::kScores.holds_place(kPlace)) {
      mfma_part<kDType>(scores_, fragment, own_.scoring[kIndex], kPart);
    } else if constexpr (Plan::kDp.holds_place(kPlace)) {
      mfma_part<kDType>(dp_, fragment, own_.value[kIndex], kPart);
    } else if constexpr (Plan::kDqSum.holds_place(kPlace)) {
      own_.dq.multiply(fragment, kIndex, kPart);
    } else if constexpr (Plan::kValueSum.holds_place(kPlace)) {
      mfma_part<kDType>(own_.value_sums[kTile], fragment, p_operands_[kHalf], kPart);
    } else {
      mfma_part<kDType>(own_.scoring_sums[kTile], fragment, ds_operands_[kHalf], kPart);
    }
  }

  FA_DEVICE void fill_early(int job) { feed_.early_job(job); }
  FA_DEVICE void fill_late(int job) { feed_.late_job(job); }

  FA_DEVICE void start_dp() {
    dp_ = Plan::kGeneral ? Accumulator{} : terms_.dp_terms();
    some_score_term_ = terms_.some_score_term();
  }

  FA_DEVICE void apply_rules() {
    if constexpr (Plan::kGeneral) {
      rules_.transform(
          scores_, dp_, first_, [&]() FA_LAMBDA { return terms_.score_terms(); },
          [&]() FA_LAMBDA { return terms_.dp_terms(); });
    }
    if (__builtin_expect(rules_.concern(first_, some_score_term_), false)) {
      rules_.bound_and_mask(scores_, first_);
    }
  }

  // A score passes through three jobs, so that no instruction waits for the one before.
  template <int kHalf>
  FA_DEVICE void weigh(int job) {
    const int slot = 8 * kHalf + job;
    if (job < 8) p_[slot] = scores_[slot] * rules_.exponent_scale();
    if (job >= 1 && job <= 8) p_[slot - 1] = fast_exp2(p_[slot - 1]);
    if (!Plan::kSumsValue || job < 3 || job % 2 == 0) return;
    p_operands_[kHalf][job / 2 - 1] =
        pack_operand<kDType>(rules_.value_weight(p_[slot - 3], slot - 3), rules_.value_weight(p_[slot - 2], slot - 2));
  }

  template <int kHalf>
  FA_DEVICE void differentiate(int word) {
    const int slot = 8 * kHalf + 2 * word;
    ds_operands_[kHalf][word] = pack_operand<kDType>(p_[slot] * dp_[slot], p_[slot + 1] * dp_[slot + 1]);
  }

  template <int kHalf>
  FA_DEVICE void write_ds(int job) {
    own_.dq.write(lds_ + kDsAt, ds_operands_[kHalf], kHalf, job);
  }

  // dQ runs a step late. In the first step it multiplies whatever LDS holds, and adds to no row.
  static constexpr Span kAdds{Plan::kDqSum.end() + 1, max_of(Plan::kLastBarrier, Plan::kDqSum.end() + 1)};
  FA_DEVICE void add_dq(int job) {
    const Buffer target(dq_rows_ + int64_t{first_ - kStepRows} * Plan::kHeadDim, pending_rows_ * dq_row_bytes_);
    own_.dq.add(target, job / Dq::kAddJobs, job % Dq::kAddJobs);
  }

  FA_DEVICE void add_last_dq() {
    pin_order();
    pending_rows_ = end_ - (first_ - kStepRows);
    unrolled<Plan::kDqSum.fragments>([&](int index) FA_LAMBDA {
      const Fragment fragment = own_.dq.fragment(lds_ + kDsAt, index);
      unrolled<Plan::kDqSum.places_each>([&](int tile) FA_LAMBDA { own_.dq.multiply(fragment, index, tile); });
    });
    unrolled<2 * Dq::kAddJobs>([&](int job) FA_LAMBDA { add_dq(job); });
  }

  OwnRows<Plan>& own_;
  LdsBytes lds_;
  int first_, end_;  // of this step's streamed rows, and of all
  uint32_t dq_row_bytes_;
  float* dq_rows_;
  int pending_rows_ = 0;
  Feed<Plan> feed_;
  BackwardRules<Plan> rules_;
  Terms terms_;
  Fragment fragments_[Plan::kFragments + kAhead];
  Accumulator scores_, next_scores_, dp_;
  float some_score_term_, p_[kSlots];
  Fragment p_operands_[2], ds_operands_[2];
};

template <int kCount>
FA_DEVICE void load_fragments(Fragment (&fragments)[kCount], const RowWindow& rows) {
  unrolled<kCount>([&](int index) FA_LAMBDA {
    fragments[index] = rows.load<8>(lane_column(), index * kMfmaDepth + 8 * lane_half());
  });
}

// A row that meets no streamed row is zero, even if its neighbours saw a NaN.
template <DType kDType, int kTiles>
FA_DEVICE void store_sums(const Accumulator (&sums)[kTiles], float factor, bool idle, const Rows& rows, int first) {
  // The range check would not stop these lanes in a tensor of one row, whose stride may be 0.
  if (first + static_cast<int>(lane_column()) >= rows.count) return;
  const RowWindow window = rows.window(first, kMfmaRows);
  unrolled<2 * kTiles>([&](int index) FA_LAMBDA {
    const Words<4> packed = pack_channels<kDType>(sums[index / 2], index % 2, factor);
    window.store(lane_column(), index / 2 * 32 + 16 * lane_half() + index % 2 * 8, idle ? Words<4>{} : packed);
  });
}

// Steps start at a multiple of 16, as dropout's patches do.
FA_DEVICE Interval in_steps(Interval rows) { return {rows.begin & ~15, rows.end}; }

}  // namespace fa::cdna
