// The online softmax on transposed scores: a lane holds one query, and 16 of a step's 32 keys.
#pragma once

#include "amd/cdna/mfma.hpp"
#include "core/dropout.h"
#include "core/mask/mask.h"
#include "core/softmax.h"
#include "core/variant/score.h"

namespace fa::cdna {

constexpr int kStepKeys = kMfmaRows;

FA_DEVICE float largest(const Accumulator& scores) {
  float top = scores[0];
  unrolled<kAccumulatorSize - 1>([&](int element) FA_LAMBDA { top = __builtin_fmaxf(top, scores[element + 1]); });
  return top;
}

// What happens to the scores of a step of kKeys keys before the softmax. Most steps of most calls need none of it.
template <bool kGeneral, int kKeys = kStepKeys>
struct ScoreModifier {
  ScoreTransform transform;
  bool biased, transformed;
  // A step needs no mask if it begins at one of `unmasked_starts` keys from `unmasked_begin` on.
  int unmasked_begin;
  uint32_t unmasked_starts;
  // This lane's visible keys and its diagonal, less the offset of its half's keys within a step.
  int begin, size, diagonal;

  // `unmasked` are the keys that every row of the wave sees.
  FA_DEVICE ScoreModifier(const Problem& problem, const Mask& mask, int sequence, int head, int query,
                          Interval unmasked)
      : transform(problem, sequence, head),
        biased(kGeneral && problem.alibi_slopes.data),
        transformed(kGeneral && (biased || problem.softcap > 0.f || !(problem.scale > 0.f))),
        unmasked_begin(unmasked.begin),
        unmasked_starts(max_of(unmasked.size() - (kKeys - 1), 0)),
        begin(mask.keys_of(query).begin - 4 * lane_half()),
        size(mask.keys_of(query).size()),
        diagonal(query + mask.diagonal() - 4 * lane_half()) {}

  // The positive factor that is still to be applied to the scores that apply() leaves.
  FA_DEVICE float pending_scale() const { return uniform(transformed ? 1.f : transform.product_scale); }
  FA_DEVICE bool needed(int first_key) const {
    return static_cast<uint32_t>(first_key - unmasked_begin) >= (transformed ? 0 : unmasked_starts);
  }

  FA_DEVICE void apply(Accumulator& scores, int first_key) const {
    if (kGeneral && transformed) {
      if (transform.capped()) {
        unrolled<kAccumulatorSize>(
            [&](int element) FA_LAMBDA { scores[element] = transform.cap(transform.squash(scores[element])); });
      } else {
        unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA { scores[element] = transform.scale(scores[element]); });
      }
      if (biased) {
        const float distance = static_cast<float>(first_key - diagonal);
        unrolled<kAccumulatorSize>(
            [&](int element) FA_LAMBDA { scores[element] += transform.bias(distance + accumulator_row(element)); });
      }
      if (static_cast<uint32_t>(first_key - unmasked_begin) < unmasked_starts) return;
    }
    const uint32_t past_begin = first_key - begin;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      scores[element] =
          past_begin + accumulator_row(element) < static_cast<uint32_t>(size) ? scores[element] : -kInfinity;
    });
  }
};

// Rescaling is lazy: a row keeps its maximum until a score passes it by kStaleMaximumLimit, so that a usual step costs
// one comparison and no exchange between lanes. Each row decides for itself: its bits do not depend on its neighbours.
template <DType kDType>
class OnlineSoftmax {
  // P is raised by this power of two, as far as fp16 allows: gfx90a's MFMA reads subnormal inputs as zero,
  // and a long row can hold much of its sum in small probabilities.
  static constexpr float kLift = kDType == DType::kFp16 ? 15.f - kStaleMaximumLimit : 0.f;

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
    const float limit = maximum_ + kStaleMaximumLimit * fast_reciprocal(scale_);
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
