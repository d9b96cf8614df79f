// The online softmax of a warp's strips, with lazy rescaling. Beside two strips of scores and output there is room for
// only two registers a row, so unlike sm90::OnlineSoftmax this derives its offsets anew for each tile, and branches
// once for all strips.
#pragma once

#include "core/softmax.h"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80 {

// A score is value * scale, with a positive scale. A lane's row r is half r % 2 of strip r / 2.
template <int kStrips>
class StripSoftmax {
  static constexpr int kRows = 2 * kStrips;

 public:
  FA_DEVICE StripSoftmax() {
    unrolled<kRows>([&](int row) { maximum_[row] = -kInfinity, sum_[row] = 0.f; });
  }

  // Turns S into P, and rescales `out` to match. A row's bits never depend on the other rows.
  template <int kBlocks, int kOutBlocks>
  FA_DEVICE void update(Accumulator (&tile)[kStrips][kBlocks], float scale, Accumulator (&out)[kStrips][kOutBlocks]) {
    float tops[kRows], offsets[kRows];
    bool unsettled = false;
    unrolled<kRows>([&](int row) {
      tops[row] = -kInfinity;
      for_each_in_row(tile, row, [&](float value) { tops[row] = fmaxf(tops[row], value); });
      offsets[row] = maximum_[row] * scale;
      unsettled |= exceeds(tops[row], offsets[row], scale) | is_huge(offsets[row]);
    });
    if (__any_sync(kAllLanes, unsettled)) {
      unrolled<kRows>([&](int row) {
        const float top = quad_maximum(tops[row]), old = maximum_[row];
        const bool grows = is_huge(offsets[row]) ? top > old : exceeds(top, offsets[row], scale);
        const float rescale = grows ? fast_exp2((old - top) * scale) : 1.f;
        maximum_[row] = grows ? top : old;
        sum_[row] *= rescale;
        for_each_in_row(out, row, [&](float& value) { value *= rescale; });

        const bool huge = is_huge(maximum_[row] * scale);
        const float first = huge ? offset_for(maximum_[row]) : 0.f;
        offsets[row] = huge ? 0.f : maximum_[row] * scale;
        for_each_in_row(tile, row, [&](float& value) { value -= first; });
      });
    }
    unrolled<kRows>([&](int row) {
      for_each_in_row(tile, row,
                      [&](float& value) { sum_[row] += value = fast_exp2(fmaf(value, scale, -offsets[row])); });
    });
  }

  FA_DEVICE float row_offset(int row, float scale) const { return maximum_[row] * scale; }
  // The whole warp calls this.
  FA_DEVICE float row_sum(int row) const { return quad_sum(sum_[row]); }

 private:
  FA_DEVICE static bool exceeds(float top, float offset, float scale) {
    return fmaf(top, scale, -offset) > kStaleMaximumLimit;
  }
  // True too for a row that has seen no key yet.
  FA_DEVICE static bool is_huge(float offset) { return fabsf(offset) > kFusedOffsetLimit; }

  float maximum_[kRows];  // of the values, stale by at most kStaleMaximumLimit
  float sum_[kRows];      // this lane's share
};

}  // namespace fa::sm80
