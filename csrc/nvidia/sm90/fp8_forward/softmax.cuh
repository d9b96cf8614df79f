// The online softmax of a lane's two rows, with P in E4M3. A row's bits never depend on the other rows of its warp, nor
// on whether a tile was speculated on.
//
// P is exp2(score - offset). E4M3 spans only 18 binades, so each row's offset moves to keep its tiles within them:
//   - it rises before a tile with an entry too large for E4M3, so that the largest becomes 256;
//   - it rises by a whole number after a tile with a high sum, so that the sum would have been less than 256;
//   - it falls by a whole number after a tile with a low sum, so that light keys after a dominant one do not round to
//   0.
// The second leaves a flat row headroom, and keeps a lane's sum over a tile small enough to prove that no entry was too
// large. Most tiles of such rows therefore need no maximum. The third comes a tile late, which costs at most 2^-10 of
// the row's sum.
#pragma once

#include "core/quant/operands.h"
#include "core/quant/quantize.h"
#include "nvidia/sm90/forward/softmax.cuh"
#include "nvidia/sm90/wgmma8.cuh"

namespace fa::sm90 {

constexpr int kScaleBlocks = kScaleRows / 8;

// A score is value * of(block, index): each row has a positive scale for each run of kScaleRows keys.
struct ScoreScales {
  static constexpr int kRuns = kOperandRows / kScaleRows;
  float scale[2][kRuns];

  FA_DEVICE float of(int block, int index) const { return scale[index / 2][block / kScaleBlocks]; }
};

// For each tile, the whole warp calls speculate() or exponentiate_with_maximum() or both, and then add_sums(). If the
// tile needs_new_offset(), it calls move_offsets() before the next.
class QuantizedSoftmax {
  static constexpr int kBlocks = kOperandRows / 8;
  using Values = Accumulator[kBlocks];

 public:
  using P = Fragment[kOperandRows / kWgmma8Depth];

  // Takes no maximum. The last exponentiate_with_maximum() must have found the rows settled.
  template <bool kPaced, class Block>
  FA_DEVICE void speculate(const Block (&tile)[kBlocks], const ScoreScales& scales, P& p) {
    exponentiate<kPaced>(tile, scales, offset_, p);
  }

  // Earlier sums must be multiplied by `rescale`. Says whether one of the lane's rows is unsettled: it has no usable
  // offset, or has just met a maximum that stands alone.
  FA_DEVICE bool exponentiate_with_maximum(Values& tile, ScoreScales scales, P& p, float (&rescale)[2]) {
    float maxima[2][ScoreScales::kRuns];
    for_each_value<kBlocks>([&](int block, int index) {
      float& maximum = maxima[index / 2][block / kScaleBlocks];
      maximum = block % kScaleBlocks == 0 && index % 2 == 0 ? tile[block].value[index]
                                                            : fmaxf(maximum, tile[block].value[index]);
    });
    float offsets[2];
    bool new_maximum[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* scale = scales.scale[half];
      const float maximum = quad_maximum(fmaxf(maxima[half][0] * scale[0], maxima[half][1] * scale[1]));
      const float before = offset_[half], after = huge(maximum - kTopExponent) ? maximum : maximum - kTopExponent;
      new_maximum[half] = maximum - before > kHeadroom + lift(before);
      rescale[half] = new_maximum[half] ? fast_exp2(before - after + (lift(before) - lift(after))) : 1.f;
      if (new_maximum[half]) offset_[half] = after;
      offsets[half] = offset_for(offset_[half]);
    }
    if (__builtin_expect(__any_sync(kAllLanes, huge(offsets[0]) || huge(offsets[1])), false)) {
      subtract_early(tile, scales, offsets);
    }
    exponentiate<false>(tile, scales, offsets, p);
    const auto unsettled = [&](int half) {
      return huge(offset_[half]) | (new_maximum[half] & (sums_[half] < kPeakedSum));
    };
    return unsettled(0) | unsettled(1);
  }

  FA_DEVICE bool needs_new_offset() const { return sums_pass(kHighSum) | (sums_[0] < kLowSum) | (sums_[1] < kLowSum); }
  FA_DEVICE bool may_have_overflowed() const { return sums_pass(kLargestSum); }

  FA_DEVICE void add_sums(const float (&rescale)[2]) {
    for (int half = 0; half < 2; ++half) totals_[half] = fmaf(totals_[half], rescale[half], sums_[half]);
  }

  // `out` must include the latest tile. If `early`, a row's offset may rise before a lane's sum is high. A row whose
  // sum may be mostly one entry keeps its offset, and with it the range for its small entries.
  template <int kOutBlocks>
  FA_DEVICE void move_offsets(Accumulator (&out)[kOutBlocks], bool early) {
    if (!early && !__any_sync(kAllLanes, needs_new_offset())) return;
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(sums_[half]), total = quad_sum(totals_[half]);
      const int exponent = (bit_cast<int32_t>(sum) >> 23) - 127;
      const bool high = early | any_in_quad(sums_[half] > kHighSum), spread = !any_in_quad(sums_[half] < kPeakedSum);
      const bool rises = high & (exponent + spread > kTopExponent);
      const bool falls = (sum < 4 * kLowSum) & (sum > kNegligibleShare * total);
      const float before = offset_[half], after = before + (exponent + 1 - (falls ? kFallenExponent : kTopExponent));
      const bool moves = (rises | falls) & !huge(before) & !huge(after);
      rescale[half] = moves ? fast_exp2(before - after) : 1.f;
      offset_[half] = moves ? after : before;
      totals_[half] *= rescale[half];
    }
    if (__any_sync(kAllLanes, (rescale[0] != 1.f) | (rescale[1] != 1.f))) scale_rows(out, rescale);
  }

  // A shift is what all of a row's scores have lacked.
  FA_DEVICE void finish(const float (&shifts)[2], const RowFinisher& finisher, RowResult (&rows)[2]) const {
    float offsets[2], sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offsets[half] = offset_[half] + shifts[half] + (lift(offset_[half]) - kTopExponent);
      sums[half] = quad_sum(totals_[half]);
    }
    finish_two_rows(finisher, offsets, sums, rows);
  }

 private:
  static constexpr int kTopExponent = p_exponent(DType::kE4m3);
  // 256 * exp2(kHeadroom) is 431: between kLargestSum and E4M3's 448, with a margin for rounding on both sides.
  static constexpr float kHeadroom = 0.75f;
  // Of one lane's P in a tile.
  static constexpr float kLargestSum = 400.f, kHighSum = 200.f, kPeakedSum = 32.f, kLowSum = 0.125f;
  // A fall brings the tile's sum to below 2 to this power, so that a heavier tile does not undo it at once.
  static constexpr int kFallenExponent = 5;

  // A huge offset would lose kTopExponent to rounding, so it is the maximum itself.
  FA_DEVICE static bool huge(float offset) { return fabsf(offset) > kFusedOffsetLimit; }
  FA_DEVICE static float lift(float offset) { return huge(offset) ? 0.f : kTopExponent; }

  FA_DEVICE static bool any_in_quad(bool vote) {
    return __ballot_sync(kAllLanes, vote) >> (fresh_lane_index() & ~3) & 0xf;
  }
  FA_DEVICE bool sums_pass(float limit) const { return !(sums_[0] <= limit) | !(sums_[1] <= limit); }

  // Left alone, the assembler puts the conversions first and the exponentials last, where their unit limits the rate.
  // kPaced holds it to a pipeline: each stage works on the value that lies its lag behind the one being converted.
  template <bool kPaced, class Block>
  FA_DEVICE void exponentiate(const Block (&tile)[kBlocks], const ScoreScales& scales, const float (&offsets)[2],
                              P& p) {
    constexpr int kValues = 4 * kBlocks, kScaleLag = 1, kPowerLag = 3, kSumLag = 8, kRun = 16;
    // Values are numbered as they lie in P's bytes.
    const auto block = [](int value) { return value / 8 * 2 + value / 2 % 2; };
    const auto index = [](int value) { return value / 4 % 2 * 2 + value % 2; };
    float values[kValues];
    sums_[0] = sums_[1] = -0.f;
#pragma unroll
    for (int lead = 0; lead < kValues + kSumLag; ++lead) {
      const auto stage = [&](int lag, auto next) {
        const int i = lead - lag;
        if (i < 0 || i >= kValues) return;
        values[i] = next(i);
        if (kPaced) pin(values[i]);
      };
      stage(0, [&](int i) { return static_cast<float>(tile[block(i)].value[index(i)]); });
      stage(kScaleLag, [&](int i) { return fmaf(values[i], scales.of(block(i), index(i)), -offsets[index(i) / 2]); });
      stage(kPowerLag, [&](int i) { return fast_exp2(values[i]); });
      if (const int i = lead - kSumLag; i >= 0) {
        float& sum = sums_[index(i) / 2];
        sum += values[i];
        if (kPaced) pin(sum);
        if (i % 4 == 3) {
          uint32_t& word = p[i / 16].word[i / 4 % 4];
          word = pack_e4m3(values[i - 3], values[i - 2], values[i - 1], values[i]);
          if (kPaced) asm volatile("" : "+r"(word));
        }
      }
      if (kPaced && lead % kRun == kRun - 1 && lead < kValues) keep_instruction_order();
    }
  }

  // See kFusedOffsetLimit. The product must round as the maximum did.
  FA_DEVICE static void subtract_early(Values& tile, ScoreScales& scales, float (&offsets)[2]) {
    for_each_value<kBlocks>([&](int block, int index) {
      float& value = tile[block].value[index];
      if (huge(offsets[index / 2])) value = __fmul_rn(value, scales.of(block, index)) - offsets[index / 2];
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!huge(offsets[half])) continue;
      offsets[half] = -kTopExponent;
      for (float& scale : scales.scale[half]) scale = 1.f;
    }
  }

  float offset_[2] = {-kInfinity, -kInfinity};
  float totals_[2] = {};  // this lane's share
  float sums_[2] = {};    // of this lane's P in the latest tile
};

}  // namespace fa::sm90
