// The online softmax of a lane's two rows. A row's bits never depend on the other rows of its warp.
//
// Rescaling is lazy. After a row's first tile no maximum is taken: P uses the old one, and the sum of P tells whether
// that still serves. S stays in its registers, so that a tile which fails this test can be exponentiated again.
#pragma once

#include "core/softmax.h"
#include "nvidia/sm90/sync.cuh"

namespace fa::sm90 {

// A lane's sums over one tile, in two chains for each row.
struct TileSums {
  float part[4] = {-0.f, -0.f, -0.f, -0.f};

  FA_DEVICE float of_row(int half) const { return part[2 * half] + part[2 * half + 1]; }
};

// A value from each lane of the quad. A shuffle is slow beside GEMMs, so none of these waits for another.
struct QuadValues {
  float of[4];

  FA_DEVICE static QuadValues gather(float own) {
    const auto from = [&](int distance) { return __shfl_xor_sync(kAllLanes, own, distance); };
    return {{own, from(1), from(2), from(3)}};
  }
  FA_DEVICE float sum() const { return (of[0] + of[1]) + (of[2] + of[3]); }
  FA_DEVICE float maximum() const { return fmaxf(fmaxf(of[0], of[1]), fmaxf(of[2], of[3])); }
};

// What a lane's two rows have come to.
struct RowTotals {
  float offsets[2];
  QuadValues sums[2];
};

// The whole warp calls this.
FA_DEVICE void finish_two_rows(RowFinisher finisher, const float (&offsets)[2], const float (&sums)[2],
                               RowResult (&rows)[2]) {
  const auto finish_both = [&] {
    rows[0] = finisher(offsets[0], sums[0]);
    rows[1] = finisher(offsets[1], sums[1]);
  };
  if (__any_sync(kAllLanes, finisher.sink != -kInfinity || sums[0] == 0.f || sums[1] == 0.f)) return finish_both();
  // The usual case has no branches, so the two rows' latencies overlap.
  finisher.sink = -kInfinity;
  __builtin_assume(sums[0] != 0.f);
  __builtin_assume(sums[1] != 0.f);
  finish_both();
}

// A score is value * scale, with a positive scale. With kSaturates, a finite value never gives a score of -inf.
template <int kBlocks, DType kDType, bool kSaturates>
class OnlineSoftmax {
  using Values = Accumulator[kBlocks];

 public:
  FA_DEVICE void start(Values& tile, float scale) {
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) maximum_[half] = -kInfinity;
    raise_maximum(tile, scale, {true, true}, rescale);
    sum_[0] = sum_[1] = -0.f;
  }

  FA_DEVICE Accumulator exponentiate(const Accumulator& values, float scale, TileSums& sums) const {
    Accumulator p;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      p.value[index] = fast_exp2(fmaf(values.value[index], scale, -offset_[index / 2]));
      sums.part[index] += p.value[index];
    }
    return p;
  }

  // Whether the warp must call update_maximum() and exponentiate the tile again.
  FA_DEVICE bool needs_rescale(const TileSums& sums) const {
    return __any_sync(kAllLanes, fails(sums, 0) || fails(sums, 1));
  }

  // The output so far must then be multiplied by `rescale`.
  FA_DEVICE void update_maximum(Values& tile, float scale, const TileSums& sums, float (&rescale)[2]) {
    const auto row_fails = [&](int half) {
      return (__ballot_sync(kAllLanes, fails(sums, half)) >> (lane_index() & ~3) & 0xf) != 0;
    };
    raise_maximum(tile, scale, {row_fails(0), row_fails(1)}, rescale);
  }

  FA_DEVICE void accept(const TileSums& sums) {
    sum_[0] += sums.of_row(0);
    sum_[1] += sums.of_row(1);
  }

  // The whole warp calls this.
  FA_DEVICE RowTotals totals(float scale) const {
    return {{maximum_[0] * scale, maximum_[1] * scale}, {QuadValues::gather(sum_[0]), QuadValues::gather(sum_[1])}};
  }

 private:
  // No element of P passes the sum, so all stay inside fp16. bf16 has the range of the sums themselves, and with this
  // much of it even sharp rows seldom fail.
  static constexpr float kLargestTileSum = kDType == DType::kFp16 ? 0x1p15f : 0x1p22f;

  // A bias comes with a scale of log2(e), and this is the lowest value whose score is then finite.
  FA_DEVICE static float saturated(float value) {
    constexpr float kLowest = -0x1.62e42cp127f;
    return kSaturates && value < kLowest && value != -kInfinity ? kLowest : value;
  }

  FA_DEVICE bool fails(const TileSums& sums, int half) const { return !(sums.of_row(half) <= largest_sum_[half]); }

  FA_DEVICE void raise_maximum(Values& tile, float scale, const bool (&moves)[2], float (&rescale)[2]) {
    float tops[4] = {maximum_[0], tile[0].value[1], maximum_[1], tile[0].value[3]};
    for_each_value<kBlocks>([&](int block, int index) { tops[index] = fmaxf(tops[index], tile[block].value[index]); });
    bool huge[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = saturated(QuadValues::gather(fmaxf(tops[2 * half], tops[2 * half + 1])).maximum());
      const bool grows = moves[half] && top > maximum_[half];
      rescale[half] = grows ? fast_exp2((maximum_[half] - top) * scale) : 1.f;
      if (grows) maximum_[half] = top;
      sum_[half] *= rescale[half];
      const float offset = offset_for(maximum_[half]) * scale;
      huge[half] = fabsf(offset) > kFusedOffsetLimit;
      offset_[half] = huge[half] ? 0.f : offset;
      largest_sum_[half] = huge[half] || maximum_[half] == -kInfinity ? -1.f : kLargestTileSum;
    }
    if (__any_sync(kAllLanes, huge[0] || huge[1])) {
      const float first[2] = {huge[0] ? maximum_[0] : 0.f, huge[1] ? maximum_[1] : 0.f};
      for_each_value<kBlocks>([&](int block, int index) {
        tile[block].value[index] = saturated(tile[block].value[index]) - first[index / 2];
      });
    }
  }

  float maximum_[2] = {};  // of the values that a row had seen when it last moved
  float offset_[2] = {};
  float sum_[2] = {};          // this lane's share
  float largest_sum_[2] = {};  // negative for a row that has no usable offset, and so fails every tile
};

}  // namespace fa::sm90
