// Brings the streamed rows, and their offsets and deltas, into LDS. Every load is issued a step before it is awaited.
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "amd/cdna/tile_copy.hpp"
#include "core/softmax.h"

namespace fa::cdna {

// A query's terms are what it adds to its products: lse_factor * backward_offset(lse) to S, and -delta to dP.
// With kFromPacks, `lse` holds backward_offset(lse) already.
template <bool kFromPacks>
FA_DEVICE float offset_from(float lse) {
  return kFromPacks ? lse : backward_offset(lse);
}

// The terms of four adjacent slots.
using TermQuad = Vector<float, 4>;

// When a block owns queries, a lane's terms never change.
template <bool kFromPacks = false>
class OwnTerms {
 public:
  static constexpr int kBytes = 0;

  FA_DEVICE OwnTerms(LdsBytes, const float* lse, const float* delta, int count, int first, float lse_factor)
      : score_(offset_from<kFromPacks>(Buffer(lse, count * 4u).load<float>((first + lane_column()) * 4)) * lse_factor),
        dp_(-Buffer(delta, count * 4u).load<float>((first + lane_column()) * 4)) {}

  FA_DEVICE void prime() const {}
  FA_DEVICE void refill() {}
  FA_DEVICE void advance() {}
  FA_DEVICE Accumulator score_terms(int = 0) const { return score_; }
  // Copied in each step, which saves 16 registers.
  FA_DEVICE Accumulator dp_terms(int = 0) {
    refresh(dp_);
    return dp_;
  }
  FA_DEVICE TermQuad score_quad(int, int) const { return score_; }
  FA_DEVICE TermQuad dp_quad(int, int) const { return dp_; }
  FA_DEVICE float some_score_term() const { return score_; }

 private:
  float score_, dp_;
};

// The terms of a step's kRows queries, in two buffers that alternate. Each wave loads an equal share of them.
template <class Plan, int kRows = kStepRows, bool kFromPacks = false>
class TermFeed {
  static constexpr int kShare = 2 * kRows / Plan::kWaves, kBufferBytes = 2 * kRows * 4;

 public:
  static constexpr int kBytes = 2 * kBufferBytes;

  FA_DEVICE TermFeed(LdsBytes lds, const float* lse, const float* delta, int count, int first, float lse_factor)
      : lds_(lds),
        loads_lse_(wave_index() < Plan::kWaves / 2),
        source_(loads_lse_ ? lse : delta, count * 4u),
        offset_((first + index() % kRows) * 4u),
        factor_(loads_lse_ ? lse_factor : -1.f),
        first_(request()),
        loaded_(request()) {}

  FA_DEVICE void prime() const { commit(first_); }
  // Fills the next step's buffer, and requests the terms of the step after.
  FA_DEVICE void refill() {
    commit(loaded_);
    loaded_ = request();
  }
  FA_DEVICE void advance() { reading_ ^= kBufferBytes; }

  // Of the step's 32 rows from `first` on, in the slots of an accumulator.
  FA_DEVICE Accumulator score_terms(int first = 0) const { return read(first); }
  FA_DEVICE Accumulator dp_terms(int first = 0) const { return read(kRows + first); }
  FA_DEVICE TermQuad score_quad(int first, int quad) const { return read_quad(lane_place(), first, quad); }
  FA_DEVICE TermQuad dp_quad(int first, int quad) const { return read_quad(lane_place(), kRows + first, quad); }
  // Every row's is in some lane.
  FA_DEVICE float some_score_term() const {
    return lds_read<float>(lds_ + reading_ + (kRows == kWaveSize ? lane_index() : lane_column()) * 4);
  }

 private:
  FA_DEVICE static uint32_t index() { return thread_index() / kWaveSize * kShare + lane_index() % kShare; }

  FA_DEVICE float request() {
    const float value = source_.load<float>(offset_);
    offset_ += kRows * 4;
    return value;
  }
  FA_DEVICE void commit(float value) const {
    lds_write(lds_ + (reading_ ^ kBufferBytes) + index() * 4,
              (loads_lse_ ? offset_from<kFromPacks>(value) : value) * factor_);
  }

  FA_DEVICE LdsBytes lane_place() const { return lds_ + reading_ + lane_half() * 16; }
  FA_DEVICE static TermQuad read_quad(LdsBytes place, int first, int quad) {
    return lds_read<TermQuad>(place + (first + accumulator_row(4 * quad)) * 4);
  }
  FA_DEVICE Accumulator read(int first) const {
    const LdsBytes place = lane_place();
    Accumulator terms;
    unrolled<4>([&](int group) FA_LAMBDA {
      const TermQuad four = read_quad(place, first, group);
      unrolled<4>([&](int row) FA_LAMBDA { terms[4 * group + row] = four[row]; });
    });
    return terms;
  }

  LdsBytes lds_;
  bool loads_lse_;
  Buffer source_;
  uint32_t offset_;
  float factor_, first_, loaded_;
  int reading_ = kBufferBytes;
};

// One streamed tensor, in the forms that a sweep needs: by rows for S or dP, and by columns for a gradient.
//
// Before gfx950 each form has one buffer and loads of its own. The column form is filled while the row form is read,
// and the other way round. On gfx950 one copy serves both, and goes straight into a ring of three stages.
template <int kThreads, int kWidth, bool kByRows, bool kByColumns>
class TensorFeed {
  using ByRows = RowTile<kStepRows, kWidth>;
  using ByColumns = ColumnTile<kStepRows, kWidth>;
  using RowCopy = TileCopy<ByRows, kThreads>;
  using ColumnCopy = TileCopy<ByColumns, kThreads>;
  static_assert(RowCopy::kDirect == kCdna4);
  static constexpr int kColumnsAt = kByRows && !kCdna4 ? ByRows::kBytes : 0;
  static constexpr int kRowJobs = kByRows || kCdna4 ? RowCopy::kUnits : 0;

 public:
  static constexpr int kStageBytes = (kCdna4 ? 1 : kByRows + kByColumns) * ByRows::kBytes;
  static constexpr int kEarlyJobs = kCdna4 ? kRowJobs : kByColumns ? ColumnCopy::kUnits : 0;
  static constexpr int kLateJobs = kCdna4 ? 0 : kRowJobs;

  // Requests the first step, and the row form of the second.
  FA_DEVICE TensorFeed(const Rows& rows, int first, LdsBytes stage, LdsBytes next_stage)
      : rows_(rows), next_(first + kStepRows), later_(rows.window(first, kStepRows)), sooner_(later_) {
    look_ahead();
    if constexpr (kRowJobs) request(first_rows_, sooner_, stage);
    if constexpr (kByColumns && !kCdna4) request(column_copy_, sooner_, stage);
    if constexpr (kRowJobs) request(row_copy_, later_, next_stage);
  }

  FA_DEVICE void prime(LdsBytes stage) const {
    if constexpr (kRowJobs) commit(first_rows_, sooner_, stage);
  }

  // Before a step's jobs.
  FA_DEVICE void look_ahead() {
    sooner_ = later_;
    later_ = rows_.window(next_, kStepRows);
    next_ += kStepRows;
  }

  FA_DEVICE void early_job(int job, LdsBytes stage) {
    if constexpr (kCdna4) {
      row_copy_.request(job, later_, stage);
    } else {
      refill(column_copy_, job, sooner_, stage + kColumnsAt);
    }
  }

  FA_DEVICE void late_job(int job, LdsBytes stage) { refill(row_copy_, job, later_, stage); }

  FA_DEVICE static Fragment by_rows(const Lds<char>* stage, int index) { return ByRows::fragment(stage, 0, index); }
  // The first half of the rows for each tile of channels, and then the second.
  FA_DEVICE static Fragment by_columns(const Lds<char>* stage, int index) {
    constexpr int kTiles = kWidth / kMfmaRows;
    return ByColumns::fragment(stage + kColumnsAt, index / kTiles, index % kTiles);
  }

 private:
  template <class Copy>
  FA_DEVICE static void refill(Copy& copy, int unit, const RowWindow& next, LdsBytes tile) {
    constexpr int kCommits = Copy::kCommits / Copy::kUnits, kRequests = Copy::kRequests / Copy::kUnits;
    unrolled<kCommits>([&](int part) FA_LAMBDA { copy.commit(unit * kCommits + part, next, tile); });
    unrolled<kRequests>([&](int part) FA_LAMBDA { copy.request(unit * kRequests + part, next, tile); });
  }

  Rows rows_;
  int next_;
  RowWindow later_, sooner_;  // two steps ahead, and one
  RowCopy first_rows_, row_copy_;
  ColumnCopy column_copy_;
};

template <class Plan>
class Feed {
  using Scoring = TensorFeed<Plan::kThreads, Plan::kHeadDim, true, Plan::kSumsScoring>;
  using Value = TensorFeed<Plan::kThreads, Plan::kHeadDimV, Plan::kMakesDs, Plan::kSumsValue>;
  static constexpr int kValueAt = Scoring::kStageBytes, kStageBytes = kValueAt + Value::kStageBytes;

 public:
  static constexpr int kBytes = (kCdna4 ? 3 : 1) * kStageBytes;
  static constexpr int kEarlyJobs = Scoring::kEarlyJobs + Value::kEarlyJobs;
  static constexpr int kLateJobs = Scoring::kLateJobs + Value::kLateJobs;

  // The feed starts one step before the first, so prime() and advance() must follow.
  FA_DEVICE Feed(LdsBytes lds, const Rows& scoring, const Rows& value, int first)
      : lds_(lds),
        scoring_(scoring, first, lds, lds + kStageBytes),
        value_(value, first, lds + kValueAt, lds + kStageBytes + kValueAt) {}

  // A load still pending when the loop begins would make the compiler shorten that load's distance in every step.
  FA_DEVICE void prime() const {
    pin_order();
    wait_for_loads();
    scoring_.prime(lds_);
    value_.prime(lds_ + kValueAt);
  }

  FA_DEVICE void look_ahead() {
    scoring_.look_ahead();
    value_.look_ahead();
  }
  FA_DEVICE void early_job(int job) {
    if (job < Scoring::kEarlyJobs) return scoring_.early_job(job, lds_ + filling_);
    value_.early_job(job - Scoring::kEarlyJobs, lds_ + filling_ + kValueAt);
  }
  FA_DEVICE void late_job(int job) {
    if (job < Scoring::kLateJobs) return scoring_.late_job(job, lds_);
    value_.late_job(job - Scoring::kLateJobs, lds_ + kValueAt);
  }

  FA_DEVICE void publish_columns() const {
    if constexpr (!kCdna4) lds_barrier();
  }

  // Ends a step that has made kOtherAccesses to global memory beside this feed's.
  template <int kOtherAccesses>
  FA_DEVICE void advance() {
    if constexpr (kCdna4) wait_for_loads<kEarlyJobs + kOtherAccesses>();
    lds_barrier();
    if constexpr (kCdna4) {
      const int freed = reading_;
      reading_ = 3 * kStageBytes - reading_ - filling_;
      filling_ = freed;
    }
  }

  // Ends the loads that ran past the last step, which kLaterAccesses have followed, and leaves LDS free.
  template <int kLaterAccesses>
  FA_DEVICE void drain() const {
    pin_order();
    wait_for_loads<kLaterAccesses>();
    lds_barrier();
  }

  FA_DEVICE Fragment scoring_by_rows(int index) const { return Scoring::by_rows(stage(), index); }
  FA_DEVICE Fragment scoring_by_columns(int index) const { return Scoring::by_columns(stage(), index); }
  FA_DEVICE Fragment value_by_rows(int index) const { return Value::by_rows(stage() + kValueAt, index); }
  FA_DEVICE Fragment value_by_columns(int index) const { return Value::by_columns(stage() + kValueAt, index); }

 private:
  FA_DEVICE const Lds<char>* stage() const { return lds_ + reading_; }

  LdsBytes lds_;
  Scoring scoring_;
  Value value_;
  int reading_ = kCdna4 ? 2 * kStageBytes : 0, filling_ = kCdna4 ? kStageBytes : 0;
};

}  // namespace fa::cdna
