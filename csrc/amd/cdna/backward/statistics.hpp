// The softmax statistics of the queries, LSE and delta, in the form in which the backward pass adds them to S and dP.
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "amd/common/buffer.hpp"
#include "amd/common/row_cursor.hpp"
#include "core/softmax.h"

namespace fa::cdna {

// A query's terms are what it adds to the GEMMs: lse_factor * backward_offset(lse) to S, and delta_factor * delta to
// dP. With kFromOffsets, `lse` holds backward_offset(lse) already.
template <bool kFromOffsets>
FA_DEVICE float offset_from(float lse) {
  return kFromOffsets ? lse : backward_offset(lse);
}

// A head's statistics in global memory.
struct StatisticsSource {
  const float *lse, *delta;
  int count;
  float lse_factor, delta_factor;
};

// The terms of four adjacent elements.
using TermQuad = Vector<float, 4>;

// When a block owns queries, a lane's terms never change.
template <bool kFromOffsets = false>
class OwnStatistics {
 public:
  static constexpr int kBytes = 0;

  FA_DEVICE OwnStatistics(LdsBytes, const StatisticsSource& source, int first_own, const auto& /*walk*/)
      : score_(offset_from<kFromOffsets>(load(source.lse, source.count, first_own)) * source.lse_factor),
        dp_(load(source.delta, source.count, first_own) * source.delta_factor) {}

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
  FA_DEVICE static float load(const float* values, int count, int first) {
    return Buffer(values, count * 4u).load<float>((first + lane_column()) * 4);
  }

  float score_, dp_;
};

// The terms of a step's kRows queries, in two buffers that alternate. Each wave loads an equal share of them.
template <class Traits, int kRows = kStepRows, bool kFromOffsets = false>
class StatisticsLoader {
  using Walk = typename Traits::Walk;
  static constexpr int kShare = 2 * kRows / Traits::kWaves, kBufferBytes = 2 * kRows * 4;

 public:
  static constexpr int kBytes = 2 * kBufferBytes;

  FA_DEVICE StatisticsLoader(LdsBytes lds, const StatisticsSource& source, int /*first_own*/, const Walk& walk)
      : lds_(lds),
        loads_lse_(wave_index() < Traits::kWaves / 2),
        source_(loads_lse_ ? source.lse : source.delta, source.count * 4u),
        step_(walk),
        offset_((step_.row() + index() % kRows) * 4u),
        factor_(loads_lse_ ? source.lse_factor : source.delta_factor),
        first_(request()),
        loaded_(request()) {}

  FA_DEVICE void prime() const { commit(first_); }
  // Fills the next step's buffer, and requests the terms of the step after.
  FA_DEVICE void refill() {
    commit(loaded_);
    loaded_ = request();
  }
  FA_DEVICE void advance() { reading_ ^= kBufferBytes; }

  // Of the step's 32 rows from `first` on, in the elements of an accumulator.
  FA_DEVICE Accumulator score_terms(int first = 0) const { return read(first); }
  FA_DEVICE Accumulator dp_terms(int first = 0) const { return read(kRows + first); }
  FA_DEVICE TermQuad score_quad(int first, int quad) const { return read_quad(lane_address(), first, quad); }
  FA_DEVICE TermQuad dp_quad(int first, int quad) const { return read_quad(lane_address(), kRows + first, quad); }
  // Every row's is in some lane.
  FA_DEVICE float some_score_term() const {
    return lds_read<float>(lds_ + reading_ + (kRows == kWaveSize ? lane_index() : lane_column()) * 4);
  }

 private:
  FA_DEVICE static uint32_t index() { return thread_index() / kWaveSize * kShare + lane_index() % kShare; }

  FA_DEVICE float request() {
    const float value = source_.load<float>(offset_);
    offset_ += step_.advance() * 4;
    return value;
  }
  FA_DEVICE void commit(float value) const {
    float offset = offset_from<kFromOffsets>(value);
    if constexpr (!kFromOffsets && !has_any(Traits::kFeatures, kBias | kScoreFunction)) {
      // Without a bias no LSE needs to saturate, and the tightest instances have no register for that.
      offset = value == -kInfinity ? kInfinity : value * kLog2e;
    } else if constexpr (!kFromOffsets) {
      pin_value(offset);  // or the compiler would branch round it
    }
    lds_write(lds_ + (reading_ ^ kBufferBytes) + index() * 4, (loads_lse_ ? offset : value) * factor_);
  }

  FA_DEVICE LdsBytes lane_address() const { return lds_ + reading_ + lane_half() * 16; }
  FA_DEVICE static TermQuad read_quad(LdsBytes address, int first, int quad) {
    return lds_read<TermQuad>(address + (first + accumulator_row(4 * quad)) * 4);
  }
  FA_DEVICE Accumulator read(int first) const {
    const LdsBytes address = lane_address();
    Accumulator terms;
    unrolled<4>([&](int group) FA_LAMBDA {
      const TermQuad four = read_quad(address, first, group);
      unrolled<4>([&](int row) FA_LAMBDA { terms[4 * group + row] = four[row]; });
    });
    return terms;
  }

  LdsBytes lds_;
  bool loads_lse_;
  Buffer source_;
  RowCursor<Walk> step_;
  uint32_t offset_;
  float factor_, first_, loaded_;
  int reading_ = kBufferBytes;
};

}  // namespace fa::cdna
