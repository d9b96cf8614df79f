// The main loop of the forward pass for wide heads. Its GEMMs and its softmax take turns, between two barriers.
#pragma once

#include "amd/cdna/step_bias.hpp"
#include "amd/cdna/wide/forward/load.hpp"

namespace fa::cdna::wide {

// One wave's 32 rows of a segment, and half of their channels of O.
template <class Traits>
class ForwardWave {
  using P = Probabilities<Traits::kDType>;
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kOutTiles = 2 * kSliceTiles;

 public:
  FA_DEVICE ForwardWave(const Problem& problem, const Segment& segment, LdsBytes lds)
      : problem_(problem),
        segment_(segment),
        patches_(lds),
        tile_(wave_index() % 2),
        first_slice_(wave_index() - tile_),
        row_(row_of_lane(segment, tile_)),
        modifier_(problem, Mask(problem.window, segment.sequence), segment.sequence.index, segment.head(row_),
                  segment.query(row_), segment.query(0), segment.queries()),
        softmax_(modifier_.exponent_scale()) {}

  FA_DEVICE void mainloop(auto widener, const BlockKeys<Traits>& keys) {
    // Only a kernel whose rows are the queries of one head has dropout and a MaskLoader.
    const int first_query = segment_.first_row + tile_ * kMfmaRows;
    const bool drops = has_any(Traits::kFeatures, kDropout) && !Traits::kPaged && problem_.dropout.rng_state;
    if (drops) dropout_ = DropoutStream(problem_.dropout, segment_.sequence.index, segment_.head(0));
    ForwardLoader<Traits> loader(keys, segment_, patches_);
    typename Traits::Masks masks(problem_, segment_.sequence, segment_.head(0), first_query, keys.walk, 0);
    const int first_biased = StepBias::first_step(modifier_.variant);

    for (RowCursor key(keys.walk); key.row() < keys.range.end; key.advance()) {
      const auto& step_masks = masks_of_step(masks, key.row(), first_biased);

      // S' = K Q', as the sum of the waves' parts.
      Accumulator parts[2] = {};
      loader.multiply(widener, parts);
      patches_.share(parts);
      if constexpr (Traits::kPaged) {
        if (step_masks.hides_all()) {
          lds_barrier();
          continue;
        }
      }
      Accumulator s = patches_.sum(tile_);

      // P = exp2(scale * S - maximum).
      if (modifier_.needed(key.row()) || masks.partial()) modifier_.apply(s, key.row(), step_masks);
      masks.request();
      softmax_.update_maximum(s, largest(s), out_);
      P p(s, softmax_);
      if (__builtin_expect(drops, false)) {
        DropoutDraws draws;
        draws.draw(dropout_, first_query + lane_column(), key.row());
        unrolled<2>([&](int half) FA_LAMBDA { draws.drop(dropout_, p.operands[half], half); });
      }

      // O' += V' P'.
      read_ahead<2 * kOutTiles>(
          [&](int index) FA_LAMBDA { return value_fragment(index / kOutTiles, index % kOutTiles); },
          [&](int index, Fragment v)
              FA_LAMBDA { mfma<kDType>(out_[index % kOutTiles], v, p.operands[index / kOutTiles]); });
      lds_barrier();
    }
    undo_lifts(loader.value_lift());
  }

  // finish(row, offset, sum, writes_statistics) ends a row's softmax, and gives its RowTarget.
  FA_DEVICE void epilogue(auto finish) const {
    const bool live = tile_ * kMfmaRows + static_cast<int>(lane_column()) < segment_.rows;
    const float sum = softmax_.row_sum();
    const RowTarget target = finish(row_, softmax_.row_offset(), sum, live && first_slice_ == 0 && lane_half() == 0);
    const Slice channels(live ? problem_.head_dim_v : 0, first_slice_ * kSliceWidth, 2 * kSliceWidth);
    store_slices<kDType>(out_, target, channels, sum == 0.f);
  }

 private:
  FA_DEVICE decltype(auto) masks_of_step(const typename Traits::Masks& masks, int first_key, int first_biased) const {
    if constexpr (Traits::kPaged) {
      StepBias bias(first_key, first_biased);
      bias.load(modifier_);
      return bias;
    } else {
      return masks;
    }
  }

  FA_DEVICE Fragment value_fragment(int half, int tile) const {
    return MnMajor::fragment(patches_.mn_major(first_slice_ + tile / kSliceTiles), half, tile % kSliceTiles);
  }

  // Each slice of V has the lift that the wave which loads it has chosen.
  FA_DEVICE void undo_lifts(auto own_lift) {
    if constexpr (needs_lift(Traits::kKvDType)) {
      lds_write(patches_.k_major(), own_lift.inverse());
      lds_barrier();
      unrolled<kOutTiles>([&](int tile) FA_LAMBDA {
        out_[tile] *= lds_read<float>(patches_.k_major(first_slice_ + tile / kSliceTiles));
      });
      lds_barrier();
    }
  }

  const Problem& problem_;
  const Segment& segment_;
  Patches patches_;
  int tile_, first_slice_;  // of this wave's rows, and of its channels of O
  int row_;
  ScoreModifier<Traits::kFeatures> modifier_;
  OnlineSoftmax<kDType> softmax_;
  union {
    DropoutStream dropout_;  // only with dropout
  };
  Accumulator out_[kOutTiles] = {};
};

}  // namespace fa::cdna::wide
