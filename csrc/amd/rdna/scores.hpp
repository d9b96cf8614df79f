// Where the scores of a WMMA's accumulator lie, and the variant and the masks that apply to them.
#pragma once

#include "amd/common/scores.hpp"
#include "amd/rdna/wmma.hpp"

namespace fa::rdna {

// A lane holds one own row, and 8 of every 16 streamed rows.
struct WmmaScores {
  using Accumulator = rdna::Accumulator;
  FA_DEVICE static int first_row() { return kAccumulatorSize * lane_half(); }
  FA_DEVICE static constexpr int row(int element) { return element; }
};

// The mask and the variant of one sequence, on steps of kTiles accumulators. Most steps of most calls need neither, and
// then cost two scalar branches.
template <Features kFeatures, Streams kStreams, int kTiles>
class ScoreModifier {
  static constexpr bool kLoadsBiasAhead = has_all(kFeatures, kTileMask | kBias);

 public:
  // This lane holds `row` of query head `head`, and its wave the rows [first, first + count).
  FA_DEVICE ScoreModifier(const Problem& problem, const Sequence& sequence, int head, int row, int first, int count)
      : variant_(problem, sequence.index, head),
        layout_(Mask(problem.window, sequence), sequence.index, head, row, first, count),
        met_(uniform_record(Mask(problem.window, sequence).met_by_any<kStreams>(first, count))) {
    // Loaded values move to scalar registers now, or the main loop would wait for them, and so for every load.
    variant_.used = uniform(static_cast<int>(variant_.used));
    variant_.to_argument = uniform(variant_.to_argument);
    variant_.scale_log2 = uniform(variant_.scale_log2);
    if constexpr (has_any(kFeatures, kBias)) variant_.bias.first_column = uniform(variant_.bias.first_column);
    if constexpr (kStreams == Streams::kQueries) variant_.slope_log2 = uniform(variant_.slope_log2);
    if constexpr (kStreams == Streams::kKeys) pin_value(variant_.slope_log2);  // A wave's heads may differ.
  }

  // The positive factor that takes the scores that apply_variant() leaves to log2 units.
  FA_DEVICE float exponent_scale() const { return uniform(variant_.exponent_scale()); }

  // The rest take the step's first streamed row. A wave helps to load all of its block's tiles, but skips the steps
  // that none of its own rows meets, unless it has a mask's loads to keep going.
  FA_DEVICE bool skips(int first) const {
    return !has_any(kFeatures, kTileMask) && met_.overlap({first, first + kTiles * kWmmaRows}).empty();
  }

  FA_DEVICE void apply_variant(Accumulator (&scores)[kTiles], int first) const {
    if (__builtin_expect(variant_.plain(), true)) return;
    stages().template apply</*kWithBias=*/false>([&](auto visit) FA_LAMBDA {
      for_each_score(first, [&](int tile, int element, const At<>& at) FA_LAMBDA {
        float s = scores[tile][element];
        visit(s, at);
        scores[tile][element] = s;
      });
    });
  }
  FA_DEVICE void apply_variant(Accumulator (&scores)[kTiles], Accumulator (&gradients)[kTiles], int first) const {
    if (__builtin_expect(variant_.plain(), true)) return;
    stages().template apply_with_gradient</*kWithBias=*/false>([&](auto visit) FA_LAMBDA {
      for_each_score(first, [&](int tile, int element, const At<>& at) FA_LAMBDA {
        float s = scores[tile][element], ds = gradients[tile][element];
        visit(s, ds, at);
        scores[tile][element] = s, gradients[tile][element] = ds;
      });
    });
  }

  // `masks` follows the walk, in whose tile the step begins with this part.
  FA_DEVICE void add_bias(Accumulator (&scores)[kTiles], int first, auto& masks, int part = 0) const {
    if constexpr (kLoadsBiasAhead) {
      unrolled<kTiles>([&](int tile) FA_LAMBDA {
        layout_.add_bias(variant_, masks.bias(part + tile), scores[tile], first + tile * kWmmaRows,
                         layout_.bias_factor(variant_));
        pin_order();
        masks.request_bias(part + tile);
        pin_order();
      });
    } else if constexpr (has_any(kFeatures, kBias)) {
      if (__builtin_expect(!variant_.uses(kBias) || !variant_.bias.reaches(first, kTiles * kWmmaRows), true)) return;
      unrolled<kTiles>([&](int tile) FA_LAMBDA {
        layout_.for_each_bias(variant_, first + tile * kWmmaRows, [&](int element, float value) FA_LAMBDA {
          scores[tile][element] += value;
          if (element % 4 < 3) return;
          pin_value(scores[tile]);  // Four loads at a time keep few addresses in registers.
          pin_memory();
        });
      });
    }
  }
  FA_DEVICE void apply_masks(Accumulator (&scores)[kTiles], int first, const auto& masks, int part = 0) const {
    if (masks.partial()) unrolled<kTiles>([&](int tile) FA_LAMBDA { masks.hide(scores[tile], part + tile); });
    apply_mask(scores, first);
  }
  FA_DEVICE void apply_mask(Accumulator (&scores)[kTiles], int first) const {
    if (__builtin_expect(!layout_.masking.needed(first), true)) return;
    unrolled<kTiles>([&](int tile) FA_LAMBDA { layout_.apply_mask(scores[tile], first + tile * kWmmaRows); });
  }

  // Calls visit(tile, element, at) for each of this lane's scores.
  FA_DEVICE void for_each_score(int first, auto&& visit) const {
    unrolled<kTiles>([&](int tile) FA_LAMBDA {
      layout_.template for_each_score</*kRare=*/true>(
          first + tile * kWmmaRows, [&](int element, const At<>& at) FA_LAMBDA { visit(tile, element, at); });
      pin_order();  // One accumulator's work at a time takes fewer registers.
    });
  }

 private:
  // Those before the bias.
  FA_DEVICE Variant<kFeatures> stages() const { return kLoadsBiasAhead ? layout_.before_bias(variant_) : variant_; }

  Variant<kFeatures> variant_;
  LaneScores<WmmaScores, kStreams, kTiles * kWmmaRows> layout_;
  Interval met_;  // by some row of the wave
};

}  // namespace fa::rdna
