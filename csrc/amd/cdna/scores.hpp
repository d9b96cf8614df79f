// Where the scores of an accumulator lie, which is all that masks and variants need to know of a kernel.
#pragma once

#include "amd/cdna/mfma.hpp"
#include "core/mask/tile_walk.h"
#include "core/variant/variant.h"

namespace fa::cdna {

// Whether a kernel with these features may change a score by more than the mask and the scale.
FA_INLINE constexpr bool modifies_scores(Features features) { return has_any(features, kVariantFeatures | kDropout); }

// A lane holds one resident row, and 16 of every 32 streamed rows. A step takes kStepRows of these.
template <Streams kStreams, int kStepRows = kMfmaRows>
class ScoreLayout {
 public:
  TileMasking<kStreams, kStepRows> masking;

  // This lane holds `row`, and its wave the rows [first, first + count).
  FA_DEVICE ScoreLayout(const Mask& mask, int sequence, int head, int row, int first, int count)
      : masking(mask, first, count),
        sequence_(sequence),
        head_(head),
        row_(row),
        diagonal_(mask.diagonal()),
        begin_(mask.met_by<kStreams>(row).begin - 4 * lane_half()),
        size_(mask.met_by<kStreams>(row).size()) {
    masking.unmasked_begin = uniform(masking.unmasked_begin);
    masking.unmasked_starts = uniform(static_cast<int>(masking.unmasked_starts));
  }

  FA_DEVICE bool meets_any() const { return size_; }

  // Calls visit(element, at) for this lane's scores among the 32 streamed rows from `first` on.
  FA_DEVICE void for_each_score(int first, auto&& visit) const {
    constexpr bool kKeys = kStreams == Streams::kKeys;
    const int streamed = first + 4 * lane_half();
    const At<> at = At<>::of(sequence_, head_, kKeys ? row_ : streamed, kKeys ? streamed : row_, diagonal_);
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      const int rows = accumulator_row(element);
      visit(element, kKeys ? at.moved(0, rows) : at.moved(rows, 0));
    });
  }

  FA_DEVICE void apply_mask(Accumulator& scores, int first) const {
    int begin = begin_;
    refresh(begin);  // or the compiler would prepare these comparisons in every step
    const uint32_t past_begin = first - begin;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      scores[element] = past_begin + accumulator_row(element) < size_ ? scores[element] : -kInfinity;
    });
  }

 private:
  int sequence_, head_, row_, diagonal_;
  // The streamed rows that this lane's row meets, less the offset of its half's rows within a step.
  int begin_;
  uint32_t size_;
};

}  // namespace fa::cdna
