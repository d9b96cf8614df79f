// The online softmax on transposed scores: a lane holds one query, and shares its keys with the other half of the wave.
#pragma once

#include "amd/common/scores.hpp"
#include "core/softmax.h"

namespace fa::amd {

template <class Accumulator>
FA_DEVICE float largest(const Accumulator& scores) {
  float top = scores[0];
  unrolled<kElements<Accumulator> - 1>([&](int element) FA_LAMBDA { top = __builtin_fmaxf(top, scores[element + 1]); });
  return top;
}

// Rescaling is lazy: a row keeps its maximum until a score passes it by 2^kHeadroom, so that a usual step costs
// one comparison and no exchange between lanes. Each row decides for itself: its bits do not depend on its neighbours.
template <DType kDType>
class OnlineSoftmax {
  // A long row can hold much of its sum in small probabilities, so fp16's are raised by 2^kLift, as far as their range
  // allows. gfx90a's MFMA reads subnormals as zero, and gives up most of the headroom for them.
  static constexpr float kHeadroom = kDType == DType::kFp16 && kMfmaFlushesSubnormals ? 3.f : kStaleMaximumLimit;
  static constexpr float kLift = kDType == DType::kFp16 ? 15.f - kHeadroom : 0.f;

 public:
  float sum = 0.f;  // of this lane's P

  FA_DEVICE explicit OnlineSoftmax(float scale) : scale_(scale) {}

  // Makes room for a step's scores, of which `top` is the largest in this lane. `out` must be up to date.
  template <class Scores, class Accumulator, int kTiles>
  FA_DEVICE void update_maximum(Scores& scores, float top, Accumulator (&out)[kTiles]) {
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

}  // namespace fa::amd
