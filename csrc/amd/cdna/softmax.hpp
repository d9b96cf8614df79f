// The online softmax on transposed scores: a lane holds one query, and 16 of a step's 32 keys.
#pragma once

#include "amd/cdna/lift.hpp"
#include "amd/cdna/scores.hpp"
#include "core/dropout.h"
#include "core/softmax.h"

namespace fa::cdna {

constexpr int kStepKeys = kMfmaRows;

FA_DEVICE float largest(const Accumulator& scores) {
  float top = scores[0];
  unrolled<kAccumulatorSize - 1>([&](int element) FA_LAMBDA { top = __builtin_fmaxf(top, scores[element + 1]); });
  return top;
}

// What happens to the scores of a step of kKeys keys before the softmax. Most steps of most calls need none of it.
template <Features kFeatures, int kKeys = kStepKeys>
struct ScoreModifier {
  Variant<kFeatures> variant;
  ScoreLayout<Streams::kKeys, kKeys> layout;

  // This lane holds `query`, and its wave the queries [first, first + count).
  FA_DEVICE ScoreModifier(const Problem& problem, const Mask& mask, int sequence, int head, int query, int first,
                          int count)
      : variant(problem, sequence, head), layout(mask, sequence, head, query, first, count), any_work_(layout.masking) {
    variant.used = uniform(static_cast<int>(variant.used));  // In decode the head differs between lanes.
    any_work_.unmasked_starts = uniform(variant.plain() ? static_cast<int>(any_work_.unmasked_starts) : 0);
  }

  // The positive factor that takes the scores that apply() leaves to log2 units.
  FA_DEVICE float exponent_scale() const { return uniform(variant.exponent_scale()); }

  FA_DEVICE bool needed(int first_key) const { return any_work_.needed(first_key); }

  // With kToLog2, scores that the variant changes are multiplied by exponent_scale() as well.
  template <bool kToLog2 = false>
  FA_DEVICE void apply(Accumulator& scores, int first_key) const {
    if (!variant.plain()) {
      variant.apply([&](auto visit) FA_LAMBDA {
        layout.for_each_score(first_key, [&](int element, const At<>& at) FA_LAMBDA {
          float s = scores[element];
          visit(s, at);
          scores[element] = s;
        });
      });
      if (kToLog2 && exponent_scale() != 1.f) scores *= exponent_scale();
      if (!layout.masking.needed(first_key)) return;
    }
    layout.apply_mask(scores, first_key);
  }

 private:
  // Under a variant every step counts as masked here, so that one comparison finds both kinds of work.
  TileMasking<Streams::kKeys, kKeys> any_work_;
};

// Rescaling is lazy: a row keeps its maximum until a score passes it by 2^kHeadroom, so that a usual step costs
// one comparison and no exchange between lanes. Each row decides for itself: its bits do not depend on its neighbours.
template <DType kDType>
class OnlineSoftmax {
  // A long row can hold much of its sum in small probabilities, so fp16's are raised by 2^kLift, as far as their range
  // allows. gfx90a's MFMA reads subnormals as zero, and gives up most of the headroom for them.
  static constexpr float kHeadroom = needs_lift(kDType) ? 3.f : kStaleMaximumLimit;
  static constexpr float kLift = kDType == DType::kFp16 ? 15.f - kHeadroom : 0.f;

 public:
  float sum = 0.f;  // of this lane's P

  FA_DEVICE explicit OnlineSoftmax(float scale) : scale_(scale) {}

  // Makes room for a step's scores, of which `top` is the largest in this lane. `out` must be up to date.
  template <int kTiles>
  FA_DEVICE void update_maximum(Accumulator& scores, float top, Accumulator (&out)[kTiles]) {
    if (__builtin_expect(!any_lane(top > trigger_), true)) return;
    top = __builtin_fmaxf(top, from_other_half(top));
    const bool first = maximum_ == -kInfinity;
    const float old_base = base(), old_addend = addend_;
    const bool grown = top > (trigger_ == -kInfinity ? maximum_ : trigger_);
    maximum_ = grown ? top : maximum_;
    // A huge maximum is subtracted here, before the scale, so each later step has to come this way too.
    // A row that has seen no key yet counts as huge.
    const bool huge = magnitude(maximum_ * scale_) > kFusedOffsetLimit;
    const float limit = maximum_ + kHeadroom * fast_reciprocal(scale_);
    addend_ = huge ? kLift : __builtin_fmaf(maximum_, -scale_, kLift);
    trigger_ = huge ? -kInfinity : limit;
    const float rescale = fast_exp2(first ? 0.f : (old_base - base()) * scale_ + (addend_ - old_addend));
    sum *= rescale;
    unrolled<kTiles>([&](int tile) FA_LAMBDA { out[tile] *= rescale; });
    scores -= base();
  }

  // P is exp2 of this.
  FA_DEVICE float exponent(float score) const { return __builtin_fmaf(score, scale_, addend_); }

  // The row's state as core/softmax.h takes it.
  FA_DEVICE float row_offset() const { return __builtin_fmaf(maximum_, scale_, -kLift); }
  FA_DEVICE float row_sum() const { return sum + from_other_half(sum); }

 private:
  FA_DEVICE float base() const { return trigger_ == -kInfinity ? offset_for(maximum_) : 0.f; }

  float scale_;
  float maximum_ = -kInfinity, trigger_ = -kInfinity;  // in the units of the scores
  float addend_ = 0.f;
};

// Turns a step's scores into P, as the two operands of the GEMM with V. The work comes in fillers, and a score passes
// through three of them, so that no instruction waits for the one before.
template <DType kDType>
struct Probabilities {
  static constexpr int kFillers = kAccumulatorSize + 2;
  // The fillers leave this many of P for add_to_sum() to sum, which evens out the vector work of a step.
  static constexpr int kLateSums = 8;

  float values[kAccumulatorSize];
  Fragment operands[2];  // operand i is whole after 8 * i + 10 fillers

  template <int kFiller>
  FA_DEVICE void exponentiate(Constant<kFiller>, const Accumulator& scores, OnlineSoftmax<kDType>& softmax) {
    if constexpr (kFiller < kAccumulatorSize) values[kFiller] = softmax.exponent(scores[kFiller]);
    if constexpr (kFiller >= 1 && kFiller <= kAccumulatorSize) values[kFiller - 1] = fast_exp2(values[kFiller - 1]);
    if constexpr (constexpr int kElement = kFiller - 2; kElement >= 0) {
      if constexpr (kElement < kAccumulatorSize - kLateSums) softmax.sum += values[kElement];
      if constexpr (kElement % 2) {
        const uint32_t packed = pack_operand<kDType>(values[kElement - 1], values[kElement]);
        operands[kElement / 8][kElement % 8 / 2] = packed;
        pin_value(packed);
        pin_value(softmax.sum);
      }
    }
  }

  FA_DEVICE void add_to_sum(int index, OnlineSoftmax<kDType>& softmax) const {
    softmax.sum += values[kAccumulatorSize - kLateSums + index];
    pin_value(softmax.sum);
  }
};

// A step holds four patches of keys for each lane, and four lanes hold a patch's queries. Each of these lanes draws one
// patch, and they trade words, so that Philox runs once for 16 scores.
struct DropoutDraws {
  uint32_t words[4];

  // `query` and the lane agree in their low four bits, and `first_key` is a multiple of 16.
  FA_DEVICE void draw(const DropoutStream& stream, int query, int first_key) {
    const bool odd = lane_index() & 1, upper = lane_index() & 8;
    const PhiloxWords drawn = stream.draw(patch_of(query), patch_of(first_key) + 4 * upper + 2 * lane_half() + odd);
    unrolled<4>([&](int word) FA_LAMBDA { words[word] = drawn.word[word]; });
    constexpr int kSwapNeighbours = 0xb1, kRotateByEight = 0x128;
    trade<kSwapNeighbours>(words[0], words[1], odd);
    trade<kSwapNeighbours>(words[2], words[3], odd);
    trade<kRotateByEight>(words[0], words[2], upper);
    trade<kRotateByEight>(words[1], words[3], upper);
  }

  // Whether the probability in this element of the lane's accumulator stays.
  FA_DEVICE bool keeps(const DropoutStream& stream, int element) const {
    return stream.keeps(words[element / 8 * 2 + element / 2 % 2], element / 4 % 2 * 2 + element % 2);
  }

  FA_DEVICE void drop(const DropoutStream& stream, Fragment& operand, int index) const {
    unrolled<4>([&](int pair) FA_LAMBDA {
      const uint32_t word = words[2 * index + pair % 2];
      operand[pair] &=
          (stream.keeps(word, pair / 2 * 2) ? 0xffffu : 0) | (stream.keeps(word, pair / 2 * 2 + 1) ? 0xffff0000u : 0);
    });
  }

 private:
  // Transposes the 2 x 2 words of two partner lanes.
  template <int kControl>
  FA_DEVICE static void trade(uint32_t& first, uint32_t& second, bool is_second) {
    const uint32_t received = __builtin_amdgcn_mov_dpp(is_second ? first : second, kControl, 0xf, 0xf, true);
    first = is_second ? received : first;
    second = is_second ? second : received;
  }
};

}  // namespace fa::cdna
