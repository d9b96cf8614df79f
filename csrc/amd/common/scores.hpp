// Masks and variants on the scores of an accumulator. All that they need to know of a kernel is where those lie.
#pragma once

#include "amd/common/wave.hpp"
#include "core/mask/tile_walk.h"
#include "core/variant/variant.h"

namespace fa::amd {

template <class Accumulator>
constexpr int kElements = sizeof(Accumulator) / sizeof(float);

// Whether a kernel with these features may change a score by more than the mask and the scale.
FA_INLINE constexpr bool modifies_scores(Features features) { return has_any(features, kVariantFeatures | kDropout); }

// Stands for the MaskLoader of mask_loader.hpp in a kernel that has none.
struct NoMasks {
  static constexpr int kLoads = 0;

  FA_DEVICE explicit NoMasks(const auto&...) {}
  FA_DEVICE void request() const {}
  FA_DEVICE bool has_bias() const { return false; }
  FA_DEVICE void add_to(auto&, float) const {}
  FA_DEVICE bool partial() const { return false; }
  FA_DEVICE void hide(auto&) const {}
};

// A lane holds one resident row. Element e of its Matrix::Accumulator is streamed row Matrix::first_row() +
// Matrix::row(e) of those that the accumulator covers. A step takes kStepRows streamed rows.
template <class Matrix, Streams kStreams, int kStepRows>
class LaneScores {
 public:
  using Accumulator = typename Matrix::Accumulator;

  TileMasking<kStreams, kStepRows> masking;

  // This lane holds `row`, and its wave the rows [first, first + count).
  FA_DEVICE LaneScores(const Mask& mask, int sequence, int head, int row, int first, int count)
      : masking(mask, first, count),
        sequence_(sequence),
        head_(head),
        row_(row),
        diagonal_(mask.diagonal()),
        begin_(mask.met_by<kStreams>(row).begin - Matrix::first_row()),
        size_(mask.met_by<kStreams>(row).size()) {
    masking.unmasked_begin = uniform(masking.unmasked_begin);
    masking.unmasked_starts = uniform(static_cast<int>(masking.unmasked_starts));
  }

  FA_DEVICE int sequence() const { return sequence_; }
  FA_DEVICE int head() const { return head_; }
  FA_DEVICE bool meets_any() const { return size_; }

  // Calls visit(element, at) for this lane's scores in an accumulator of the streamed rows from `first` on. With kRare,
  // the compiler prepares nothing for it outside the branch, where it would take registers from every step.
  template <bool kRare = false>
  FA_DEVICE void for_each_score(int first, auto&& visit) const {
    constexpr bool kKeys = kStreams == Streams::kKeys;
    int row = row_, streamed = first + Matrix::first_row();
    if constexpr (kRare) {
      refresh(row);
      refresh(streamed);
    }
    const At<> at = At<>::of(sequence_, head_, kKeys ? row : streamed, kKeys ? streamed : row, diagonal_);
    unrolled<kElements<Accumulator>>([&](int element) FA_LAMBDA {
      const int rows = Matrix::row(element);
      visit(element, kKeys ? at.moved(0, rows) : at.moved(rows, 0));
    });
  }

  // The same in the form that a Variant takes.
  FA_DEVICE auto visitor(Accumulator& scores, int first) const {
    return [this, &scores, first](auto visit) FA_LAMBDA {
      for_each_score(first, [&](int element, const At<>& at) FA_LAMBDA {
        float s = scores[element];
        visit(s, at);
        scores[element] = s;
      });
    };
  }

  // Without ALiBi, the scale can wait for the bias's multiply-add. These give the stages before that, and its factor.
  FA_DEVICE static auto before_bias(auto variant) {
    if (variant.uses(kBias) && !variant.uses(kAlibi)) variant.used &= kSoftCap;
    return variant;
  }
  FA_DEVICE static float bias_factor(const auto& variant) { return variant.uses(kAlibi) ? 1.f : variant.scale_log2; }

  // Adds a float mask, as `masks` has loaded it. Failing that, the variant loads it here, and the wave waits.
  FA_DEVICE void add_bias(const auto& variant, const auto& masks, Accumulator& scores, int first,
                          float factor = 1.f) const {
    if (!variant.uses(kBias)) return;
    if (masks.has_bias()) return masks.add_to(scores, factor);
    for_each_bias(variant, first, [&](int element, float value) FA_LAMBDA {
      scores[element] = __builtin_fmaf(scores[element], factor, value);
    });
    pin_value(scores);
  }

  // Calls visit(element, value) with a mask's values, in log2 units.
  FA_DEVICE void for_each_bias(const auto& variant, int first, auto visit) const {
    variant.for_bias_stage([&](auto stage_of) FA_LAMBDA {
      const auto stage = stage_of(variant);
      for_each_score<true>(first,
                           [&](int element, const At<>& at) FA_LAMBDA { visit(element, stage.score(-0.f, at)); });
    });
  }

  // Hides the streamed rows from `end` on as well.
  FA_DEVICE void end_at(int end) {
    size_ = clamp_to<int>(end - begin_ - Matrix::first_row(), 0, size_);
    masking.unmasked_starts =
        uniform(clamp_to<int>(end - masking.unmasked_begin - (kStepRows - 1), 0, masking.unmasked_starts));
  }

  FA_DEVICE void apply_mask(Accumulator& scores, int first) const {
    int begin = begin_;
    refresh(begin);  // or the compiler would prepare these comparisons in every step
    const uint32_t past_begin = first - begin;
    unrolled<kElements<Accumulator>>([&](int element) FA_LAMBDA {
      scores[element] = past_begin + Matrix::row(element) < size_ ? scores[element] : -kInfinity;
    });
  }

 private:
  int sequence_, head_, row_, diagonal_;
  // The streamed rows that this lane's row meets, less the offset of its half's rows within a step.
  int begin_;
  uint32_t size_;
};

// What happens to the scores of a step of kKeys keys before the softmax. Most steps of most calls need none of it.
template <class Matrix, Features kFeatures, int kKeys>
struct KeyScoreModifier {
  using Accumulator = typename Matrix::Accumulator;

  Variant<kFeatures> variant;
  LaneScores<Matrix, Streams::kKeys, kKeys> layout;

  // This lane holds `query`, and its wave the queries [first, first + count).
  FA_DEVICE KeyScoreModifier(const Problem& problem, const Mask& mask, int sequence, int head, int query, int first,
                             int count)
      : variant(problem, sequence, head), layout(mask, sequence, head, query, first, count), any_work_(layout.masking) {
    variant.used = uniform(static_cast<int>(variant.used));  // In decode the head differs between lanes.
    any_work_.unmasked_starts = uniform(variant.plain() ? static_cast<int>(any_work_.unmasked_starts) : 0);
  }

  // The positive factor that takes the scores that apply() leaves to log2 units.
  FA_DEVICE float exponent_scale() const { return uniform(variant.exponent_scale()); }

  FA_DEVICE bool needed(int first_key) const { return any_work_.needed(first_key); }

  FA_DEVICE void end_at(int end) {
    layout.end_at(end);
    any_work_.unmasked_starts = min_of(any_work_.unmasked_starts, layout.masking.unmasked_starts);
  }

  // With kToLog2, scores that the variant changes are multiplied by exponent_scale() as well.
  template <bool kToLog2 = false, class Masks = NoMasks>
  FA_DEVICE void apply(Accumulator& scores, int first_key, const Masks& masks = Masks()) const {
    if (!variant.plain()) {
      layout.before_bias(variant).template apply</*kWithBias=*/false>(layout.visitor(scores, first_key));
      layout.add_bias(variant, masks, scores, first_key, layout.bias_factor(variant));
      if (kToLog2 && exponent_scale() != 1.f) scores *= exponent_scale();
    }
    if (masks.partial()) masks.hide(scores);
    if ((!variant.plain() || masks.partial()) && !layout.masking.needed(first_key)) return;
    layout.apply_mask(scores, first_key);
  }

 private:
  // Under a variant every step counts as masked here, so that one comparison finds both kinds of work.
  TileMasking<Streams::kKeys, kKeys> any_work_;
};

}  // namespace fa::amd
