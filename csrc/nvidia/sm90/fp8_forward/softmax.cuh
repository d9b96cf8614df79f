// The online softmax of a lane's two rows, with P in E4M3. A row's bits never depend on the other rows of its warp, nor
// on whether a tile was speculated on.
//
// P is exp2(score - offset). E4M3 spans only 18 binades, so no one offset serves a whole row. The output is held
// against the row's base, and a tile's P V joins it with the weight exp2(offset - base). At each tile a row is in one
// of two states:
//   - A sharp row takes the offset that makes the tile's largest P 256. Every row starts so.
//   - A flat row takes its base, unless that would overflow E4M3. A lane's sum over the tile can prove that it did not,
//     so flat rows need no maximum.
// A row turns flat after a sampled tile whose weight is spread over many keys, and sharp after any with a high or a low
// sum. That comes a tile late for light keys after heavy ones, which costs at most 2^-10 of the row's sum.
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

// For each tile, the whole warp calls speculate() or exponentiate_with_maximum() or both, and then add_sums(). Unless
// its rows are all flat and stay so, it calls let_rows_turn_sharp() before the next, and may call let_rows_turn_flat().
class QuantizedSoftmax {
  static constexpr int kBlocks = kOperandRows / 8;
  using Values = Accumulator[kBlocks];

 public:
  using P = Fragment[kOperandRows / kWgmma8Depth];

  // Takes no maximum. The rows must be flat, and the tile's weight is 1.
  template <bool kPaced, class Block>
  FA_DEVICE void speculate(const Block (&tile)[kBlocks], const ScoreScales& scales, P& p) {
    exponentiate<kPaced>(tile, scales, base_, p, [] {});
    headroom_[0] = headroom_[1] = kHeadroom;
  }

  // Gives the tile's `weights`. It seldom has to raise a base, and then rescales `out`. Near its end it calls
  // late().
  template <int kOutBlocks, class Late>
  FA_DEVICE void exponentiate_with_maximum(Values& tile, ScoreScales scales, P& p, Accumulator (&out)[kOutBlocks],
                                           float (&weights)[2], Late late) {
    float tops[2], offsets[2], leads[2];
    bool rare = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tops[half] = QuadValues::gather(lane_maximum(tile, scales, half)).maximum();
      const float own = tops[half] - kTopExponent;
      offsets[half] = own - base_[half] < headroom_[half] ? base_[half] : own;
      if (base_[half] == -kInfinity) base_[half] = offsets[half];  // This keeps a row's first tile from being rare.
      leads[half] = offsets[half] - base_[half];
      rare |= huge(offsets[half]) | huge(base_[half]) | (leads[half] > kLongestLead);
    }
    if (__builtin_expect(__any_sync(kAllLanes, rare), false)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) offsets[half] = huge(offsets[half]) ? tops[half] : offsets[half];
      raise_bases(offsets, out, leads);
      for (float& offset : offsets) offset = offset_for(offset);
      if (__any_sync(kAllLanes, huge(offsets[0]) || huge(offsets[1]))) subtract_early(tile, scales, offsets);
    }
    for (int half = 0; half < 2; ++half) weights[half] = fast_exp2(leads[half]);
    exponentiate<false>(tile, scales, offsets, p, late);
  }

  FA_DEVICE bool stays_flat() const { return in_range(sums_[0]) & in_range(sums_[1]); }
  FA_DEVICE bool may_have_overflowed() const { return !(sums_[0] <= kLargestSum) | !(sums_[1] <= kLargestSum); }

  FA_DEVICE void add_sums(const float (&weights)[2]) {
    for (int half = 0; half < 2; ++half) totals_[half] = fmaf(sums_[half], weights[half], totals_[half]);
  }

  // A sharp row stays so, since its largest P alone is out of range.
  FA_DEVICE void let_rows_turn_sharp() {
    for (int half = 0; half < 2; ++half) headroom_[half] = all_in_quad(in_range(sums_[half])) ? kHeadroom : -kInfinity;
  }

  // Says whether the lane's rows are now flat. `out` must include the latest tile.
  template <int kOutBlocks>
  FA_DEVICE bool let_rows_turn_flat(Accumulator (&out)[kOutBlocks], const float (&weights)[2]) {
    // A row's weight is spread if all four of its lanes pass this sum. With more channels, a turn costs more and gains
    // less.
    constexpr float kSpreadSum = kOutBlocks > kBlocks ? 300.f : kHighSum;
    bool turns_flat[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sums_[half];
      turns_flat[half] = all_in_quad((sum > kSpreadSum) & (sum * weights[half] > kNegligibleShare * totals_[half]));
    }
    if (__builtin_expect(__any_sync(kAllLanes, turns_flat[0] | turns_flat[1]), false)) {
      // The base moves by a whole number, so that the tile's sum would have been just under 256.
      float rescale[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int exponent = (bit_cast<int32_t>(quad_sum(sums_[half]) * weights[half]) >> 23) - 127;
        const float before = base_[half], after = before + (exponent + 1 - kTopExponent);
        const bool moves = turns_flat[half] & !huge(before) & !huge(after);
        headroom_[half] = moves ? kHeadroom : headroom_[half];
        rescale[half] = moves ? fast_exp2(before - after) : 1.f;
        base_[half] = moves ? after : before;
        totals_[half] *= rescale[half];
      }
      scale_rows(out, rescale);
    }
    return (headroom_[0] > 0.f) & (headroom_[1] > 0.f);
  }

  // A shift is what all of a row's scores have lacked.
  FA_DEVICE void finish(const float (&shifts)[2], const RowFinisher& finisher, RowResult (&rows)[2]) const {
    float offsets[2], sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offsets[half] = base_[half] + shifts[half] + (lift(base_[half]) - kTopExponent);
      sums[half] = quad_sum(totals_[half]);
    }
    finish_two_rows(finisher, offsets, sums, rows);
  }

 private:
  static constexpr int kTopExponent = p_exponent(DType::kE4m3);
  // 256 * exp2(kHeadroom) is 431: between kLargestSum and E4M3's 448, with a margin for rounding on both sides.
  static constexpr float kHeadroom = 0.75f;
  // Of one lane's P in a tile.
  static constexpr float kLargestSum = 400.f, kHighSum = 200.f, kLowSum = 0.125f;
  // By which a tile's offset may pass the base.
  static constexpr float kLongestLead = 24.f;

  // A huge offset would lose kTopExponent to rounding, so it is the maximum itself.
  FA_DEVICE static bool huge(float offset) { return fabsf(offset) > kFusedOffsetLimit; }
  FA_DEVICE static float lift(float offset) { return huge(offset) ? 0.f : kTopExponent; }

  FA_DEVICE static bool in_range(float sum) { return (sum <= kHighSum) & (sum >= kLowSum); }
  FA_DEVICE static bool all_in_quad(bool vote) {
    return (__ballot_sync(kAllLanes, !vote) >> (fresh_lane_index() & ~3) & 0xf) == 0;
  }

  FA_DEVICE static float lane_maximum(const Values& tile, const ScoreScales& scales, int half) {
    float maxima[ScoreScales::kRuns][2];
    for_each_value<kBlocks>([&](int block, int index) {
      if (index / 2 != half) return;
      float& maximum = maxima[block / kScaleBlocks][index % 2];
      maximum = block % kScaleBlocks == 0 ? tile[block].value[index] : fmaxf(maximum, tile[block].value[index]);
    });
    const auto of_run = [&](int run) { return fmaxf(maxima[run][0], maxima[run][1]) * scales.scale[half][run]; };
    return fmaxf(of_run(0), of_run(1));
  }

  // Also gives each offset's lead over its new base. Either may be huge, and is -inf where no key was seen.
  template <int kOutBlocks>
  FA_DEVICE void raise_bases(const float (&offsets)[2], Accumulator (&out)[kOutBlocks], float (&leads)[2]) {
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = offsets[half], base = base_[half];
      const float lead = offset == -kInfinity ? offset : offset - base + (lift(offset) - lift(base));
      const bool rises = lead > kLongestLead;
      rescale[half] = rises & (base != -kInfinity) ? fast_exp2(-lead) : 1.f;
      leads[half] = rises ? 0.f : lead;
      base_[half] = rises ? offset : base;
      totals_[half] *= rescale[half];
    }
    if (__any_sync(kAllLanes, (rescale[0] != 1.f) | (rescale[1] != 1.f))) scale_rows(out, rescale);
  }

  // Left alone, the assembler puts the conversions first and the exponentials last, where their unit limits the rate.
  // kPaced holds it to a pipeline: each stage works on the value that lies its lag behind the one being converted.
  template <bool kPaced, class Block, class Late>
  FA_DEVICE void exponentiate(const Block (&tile)[kBlocks], const ScoreScales& scales, const float (&offsets)[2], P& p,
                              Late late) {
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
      if (lead == kValues - kRun - 1) late();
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

  float base_[2] = {-kInfinity, -kInfinity};
  float headroom_[2] = {-kInfinity, -kInfinity};  // kHeadroom while the row is flat
  float totals_[2] = {};                          // this lane's share
  float sums_[2] = {};                            // of this lane's P in the latest tile
};

}  // namespace fa::sm90
