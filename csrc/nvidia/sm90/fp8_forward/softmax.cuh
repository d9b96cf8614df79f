// The running softmax of a lane's two rows, with weights in E4M3. A row's bits never depend on the other rows of its
// warp, nor on whether a tile was tried first.
//
// A weight is exp2(score - offset). A row's offset rises in two cases:
//   - before a tile with a weight too large for E4M3, so that the largest is 256;
//   - by a whole number, after a tile whose weights crowd that range, so that they would add up to less than 256.
// The second gives a spread row room for later records, and keeps a lane's sum over a tile small enough to prove that
// no weight was too large. Most tiles of such rows therefore need no maximum.
#pragma once

#include "core/quant/operands.h"
#include "nvidia/sm90/forward/softmax.cuh"
#include "nvidia/sm90/wgmma8.cuh"

namespace fa::sm90 {

constexpr int kScaleBlocks = kScaleRows / 8;

// A score is value * of(block, index): each row has a positive scale for each run of kScaleRows keys.
struct ScoreScales {
  static constexpr int kRuns = kPackRows / kScaleRows;
  float scale[2][kRuns];

  FA_DEVICE float of(int block, int index) const { return scale[index / 2][block / kScaleBlocks]; }
};

// For each tile, the whole warp calls try_weighing() or weigh() or both, and then add_sums(). If the tile was
// crowded(), it calls make_room() before the next.
class QuantizedSoftmax {
  static constexpr int kBlocks = kPackRows / 8;
  using Values = Accumulator[kBlocks];

 public:
  using Weights = Fragment[kPackRows / kByteTerms];

  // Takes no maximum. The last weigh() must have found the rows settled.
  template <bool kPaced, class Block>
  FA_DEVICE void try_weighing(const Block (&tile)[kBlocks], const ScoreScales& scales, Weights& weights) {
    exponentiate<kPaced>(tile, scales, offset_, weights);
  }

  // Earlier sums must be multiplied by `shrink`. Says whether one of the lane's rows is unsettled: it has no usable
  // offset, or has just met a score that stands alone.
  FA_DEVICE bool weigh(Values& tile, ScoreScales scales, Weights& weights, float (&shrink)[2]) {
    float tops[2][ScoreScales::kRuns];
    for_each_value<kBlocks>([&](int block, int index) {
      float& top = tops[index / 2][block / kScaleBlocks];
      top =
          block % kScaleBlocks == 0 && index % 2 == 0 ? tile[block].value[index] : fmaxf(top, tile[block].value[index]);
    });
    float offsets[2];
    bool record[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* scale = scales.scale[half];
      const float top = quad_maximum(fmaxf(tops[half][0] * scale[0], tops[half][1] * scale[1]));
      const float before = offset_[half], after = huge(top - kTopExponent) ? top : top - kTopExponent;
      record[half] = top - before > kRoom + lift(before);
      shrink[half] = record[half] ? fast_exp2(before - after + (lift(before) - lift(after))) : 1.f;
      if (record[half]) offset_[half] = after;
      offsets[half] = offset_for(offset_[half]);
    }
    if (__builtin_expect(__any_sync(kAllLanes, huge(offsets[0]) || huge(offsets[1])), false)) {
      subtract_early(tile, scales, offsets);
    }
    exponentiate<false>(tile, scales, offsets, weights);
    const auto unsettled = [&](int half) { return huge(offset_[half]) | (record[half] & (sums_[half] < kSparseSum)); };
    return unsettled(0) | unsettled(1);
  }

  FA_DEVICE bool crowded() const { return sums_pass(kCrowdedSum); }
  FA_DEVICE bool may_have_overflowed() const { return sums_pass(kLargestSum); }

  FA_DEVICE void add_sums(const float (&shrink)[2]) {
    for (int half = 0; half < 2; ++half) totals_[half] = fmaf(totals_[half], shrink[half], sums_[half]);
  }

  // `out` must include the latest tile. If `early`, rows need not be crowded yet. A row whose sum may be mostly one
  // weight keeps its offset, and with it the range for its small weights.
  template <int kOutBlocks>
  FA_DEVICE void make_room(Accumulator (&out)[kOutBlocks], bool early) {
    if (!early && !__any_sync(kAllLanes, crowded())) return;
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int exponent = (bit_cast<int32_t>(quad_sum(sums_[half])) >> 23) - 127;
      const float before = offset_[half], after = before + (exponent + 1 - kTopExponent);
      const bool due = early | any_in_quad(sums_[half] > kCrowdedSum), spread = !any_in_quad(sums_[half] < kSparseSum);
      const bool rises = due & (exponent + spread > kTopExponent) & !huge(before) & !huge(after);
      shrink[half] = rises ? fast_exp2(before - after) : 1.f;
      offset_[half] = rises ? after : before;
      totals_[half] *= shrink[half];
    }
    if (__any_sync(kAllLanes, (shrink[0] != 1.f) | (shrink[1] != 1.f))) scale_rows(out, shrink);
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
  static constexpr int kTopExponent = 8;
  // 256 * exp2(kRoom) is 431: between kLargestSum and E4M3's 448, with a margin for rounding on both sides.
  static constexpr float kRoom = 0.75f;
  // Of one lane's weights in a tile.
  static constexpr float kLargestSum = 400.f, kCrowdedSum = 200.f, kSparseSum = 32.f;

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
                              Weights& weights) {
    constexpr int kValues = 4 * kBlocks, kScaleLag = 1, kPowerLag = 3, kSumLag = 8, kRun = 16;
    // Values are numbered as they lie in the weights' bytes.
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
          uint32_t& word = weights[i / 16].word[i / 4 % 4];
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
  float sums_[2] = {};    // of this lane's weights in the latest tile
};

}  // namespace fa::sm90
