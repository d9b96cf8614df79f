// The online softmax of a warp's strips, with P in E4M3. A row's bits never depend on the other rows.
//
// The tensor cores sum E4M3 in few bits, so each tile's P V starts from zero and is added to O in fp32. That addition
// takes a weight at no cost. So every tile has a softmax of its own, whose weight says what it counts for in the row:
//   - its largest P is a power of two, which E4M3 holds exactly;
//   - light keys keep their precision, however heavy the keys of other tiles are;
//   - its P sum to less than 128, so that with V up to 448 no sum overflows fp16.
#pragma once

#include "core/softmax.h"
#include "nvidia/sm89/fp8_forward/gemm.cuh"

namespace fa::sm89 {

template <int kStrips>
class TileSoftmax {
  static constexpr int kRows = 2 * kStrips;

 public:
  FA_DEVICE TileSoftmax() {
    unrolled<kRows>([&](int row) { offset_[row] = -kInfinity, total_[row] = 0.f; });
  }

  // Turns S into P, and gives each row's weight. A score is value * scale, in log2 units. `out` is rescaled if a row's
  // offset must rise.
  template <int kBlocks, int kOutBlocks>
  FA_DEVICE void update(Accumulator (&tile)[kStrips][kBlocks], const float (&scales)[kRows],
                        Accumulator (&out)[kStrips][kOutBlocks], float (&weights)[kRows]) {
    RowOfTile rows[kRows] = {};
    const auto rises = [&](int row) { return rows[row].maximum - offset_[row] > kStaleMaximumLimit; };
    bool any_rises = false;
    unrolled<kRows>([&](int row) {
      rows[row] = exponentiate(tile, row, scales[row]);
      any_rises |= rises(row);
    });
    rarely(__any_sync(kAllLanes, any_rises), [&] {
      unrolled<kRows>([&](int row) {
        const float rescale = rises(row) ? fast_exp2(offset_[row] - rows[row].maximum) : 1.f;
        if (rises(row)) offset_[row] = rows[row].maximum;
        total_[row] *= rescale;
        for_each_in_row(out, row, [&](float& value) { value *= rescale; });
      });
    });
    unrolled<kRows>([&](int row) {
      const float weight = fast_exp2(rows[row].maximum - offset_for(offset_[row]));
      total_[row] = fmaf(rows[row].sum, weight, total_[row]);
      weights[row] = weight * rows[row].unit;
    });
  }

  // A shift is what all of a row's scores have lacked.
  FA_DEVICE RowResult finish(int row, float shift, const RowFinisher& finisher) const {
    return finisher(offset_[row] + shift, total_[row]);
  }

 private:
  // P * unit is exp2(score - maximum), and `sum` adds those up.
  struct RowOfTile {
    float maximum, sum, unit;
  };

  template <int kBlocks>
  FA_DEVICE static RowOfTile exponentiate(Accumulator (&tile)[kStrips][kBlocks], int row, float scale) {
    float top = -kInfinity;
    for_each_in_row(tile, row, [&](float value) { top = fmaxf(top, value); });
    top = quad_maximum(top);
    // A scale that has underflowed must not turn a masked score into NaN, nor must a NaN reach a row without keys.
    asm("max.NaN.f32 %0, %0, 0f00800000;" : "+f"(scale));
    if (top == -kInfinity) scale = 1.f;

    float sum = 0.f;
    const float first = offset_for(top);
    for_each_in_row(tile, row, [&](float& value) { sum += value = fast_exp2((value - first) * scale); });
    sum = quad_sum(sum);
    // The power of two that brings the sum to between 2^6 and 2^7, and its inverse.
    const int32_t unit = (bit_cast<int32_t>(fmaxf(sum, 1.f)) & 0x7f800000) - (6 << 23);
    const float factor = bit_cast<float>(2 * bit_cast<int32_t>(1.f) - unit);
    for_each_in_row(tile, row, [&](float& value) { value *= factor; });
    // The product must not fuse with a later subtraction, or equal maxima would not cancel.
    return {__fmul_rn(top, scale), sum, bit_cast<float>(unit)};
  }

  float offset_[kRows];  // the row's maximum, stale by at most kStaleMaximumLimit
  float total_[kRows];   // of exp2(score - offset), over the whole row
};

}  // namespace fa::sm89
