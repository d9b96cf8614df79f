// The main loop of the decode kernel. Memory sets its pace, so its GEMMs and its softmax simply take turns.
#pragma once

#include "amd/cdna/decode/load.hpp"
#include "amd/cdna/schedule.hpp"
#include "amd/cdna/step_bias.hpp"

namespace fa::cdna {

// One wave's share of a segment's keys.
template <class Traits>
class DecodeWave {
  using P = Probabilities<Traits::kDType>;
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kOutTiles = Traits::kOutTiles;
  static constexpr bool kLoadsBiasEarly = Traits::kHeadDim < 256;  // where there are registers for it

 public:
  FA_DEVICE DecodeWave(const Problem& problem, const Segment& segment)
      : problem_(problem),
        segment_(segment),
        row_(min_of<int>(lane_column(), segment.rows - 1)),
        modifier_(problem, Mask(problem.window, segment.sequence), segment.sequence.index, segment.head(row_),
                  segment.query(row_), segment.query(0), segment.queries()),
        softmax_(modifier_.exponent_scale()) {}

  FA_DEVICE void mainloop(auto widener, const ck_tile::mdiv& page_size, LdsBytes lds) {
    const Interval keys = keys_of<Traits>(problem_, segment_);
    const typename Traits::Walk walk(keys);
    RowCursor key(walk, 0, wave_index() * kStepKeys);
    if (walk.empty() || key.row() >= keys.end) return;
    const auto cursor_at = [&](int step) FA_LAMBDA {
      return KeyCursor(problem_, page_size, segment_.sequence, keys, RowCursor(walk, step, wave_index() * kStepKeys));
    };

    DecodeQueries<Traits> q;
    q.request(problem_, segment_, row_);
    KeyCursor cursor = cursor_at(0);
    KeyPlace place = cursor.next();
    DecodeLoader<Traits> loader(problem_, segment_.head_k, place, lds + wave_index() * Traits::kPatchBytes);
    loader.measure_lifts(problem_, segment_.head_k, walk.steps(), cursor_at);
    modifier_.variant.scale_products(q.await().inverse() * loader.key_lift().inverse());
    softmax_ = OnlineSoftmax<kDType>(modifier_.exponent_scale());

    const int first_biased = StepBias::first_step(modifier_.variant);
    for (; key.row() < keys.end; key.advance()) {
      StepBias bias(key.row(), first_biased);
      if constexpr (kLoadsBiasEarly) bias.load(modifier_);

      // S' = K Q'.
      place = cursor.next();
      loader.stage_keys(widener);
      Accumulator s{};
      read_ahead<Traits::kDepth>([&](int index) FA_LAMBDA { return loader.key_fragment(index); },
                                 [&](int index, Fragment k) FA_LAMBDA { mfma<kDType>(s, k, q.fragments[index]); });
      loader.stage_values(widener);

      // P = exp2(scale * S - maximum).
      if (modifier_.needed(key.row())) {
        if constexpr (!kLoadsBiasEarly) bias.load(modifier_);
        if (bias.hides_all()) {
          s = {};
          loader.clear_values();
        }
        modifier_.apply(s, key.row(), bias);
      }
      softmax_.update_maximum(s, largest(s), out_);
      const P p(s, softmax_);

      // O' += V' P'.
      read_ahead<2 * kOutTiles>([&](int index) FA_LAMBDA { return loader.value_fragment(index); },
                                [&](int index, Fragment v) FA_LAMBDA {
                                  mfma<kDType>(out_[index % kOutTiles], v, p.operands[index / kOutTiles]);
                                });
    }
    unrolled<kOutTiles>([&](int index) FA_LAMBDA { out_[index] *= loader.value_lift().inverse(); });
  }

  FA_DEVICE void epilogue(const Split& split, LdsBytes lds) const;

 private:
  const Problem& problem_;
  const Segment& segment_;
  int row_;  // rows past the segment repeat its last
  ScoreModifier<Traits::kFeatures> modifier_;
  OnlineSoftmax<kDType> softmax_;
  Accumulator out_[kOutTiles] = {};
};

}  // namespace fa::cdna
