// The statistics of streamed queries. LDS is full, so each lane loads one query's, and passes them to the others.
#pragma once

#include "amd/cdna/backward/statistics.hpp"
#include "amd/cdna/wide/backward/config.hpp"

namespace fa::cdna::wide {

template <class Walk>
class LaneStatistics {
 public:
  FA_DEVICE LaneStatistics(LdsBytes, const StatisticsSource& source, int /*first_own*/, const Walk& walk)
      : source_(source), step_(walk) {
    request();
  }

  // Takes the next step's terms, and requests those of the step after.
  FA_DEVICE void refill() {
    score_ = backward_offset(lse_) * source_.lse_factor;
    dp_ = delta_ * source_.delta_factor;
    pin_value(score_);
    pin_value(dp_);
    pin_order();
    step_.advance();
    request();
  }

  FA_DEVICE Accumulator score_terms() const { return spread(score_); }
  FA_DEVICE Accumulator dp_terms() const { return spread(dp_); }
  FA_DEVICE float some_score_term() const { return score_; }

 private:
  FA_DEVICE void request() {
    const uint32_t offset = (step_.row() + lane_column()) * 4;
    lse_ = Buffer(source_.lse, source_.count * 4u).load<float>(offset);
    delta_ = Buffer(source_.delta, source_.count * 4u).load<float>(offset);
    pin_order();
  }

  FA_DEVICE static Accumulator spread(float term) {
    uint32_t first = 4 * MfmaScores::first_row();
    refresh(first);  // or each element's lane would be kept in a register
    Accumulator terms;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      terms[element] =
          bit_cast<float>(__builtin_amdgcn_ds_bpermute(first + 4 * MfmaScores::row(element), bit_cast<int>(term)));
    });
    return terms;
  }

  StatisticsSource source_;
  RowCursor<Walk> step_;
  float lse_, delta_, score_, dp_;
};

}  // namespace fa::cdna::wide
