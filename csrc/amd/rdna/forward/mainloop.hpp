// The main loop of the forward pass, which the decode kernel runs too.
#pragma once

#include "amd/common/softmax.hpp"
#include "amd/rdna/forward/load.hpp"
#include "amd/rdna/own_row.hpp"
#include "core/schedule/split.h"

namespace fa::rdna {

// A tile's scores, as the online softmax takes them.
template <int kTiles>
struct Scores {
  Accumulator tiles[kTiles] = {};

  FA_DEVICE float top() const {
    float top = tiles[0][0];
    unrolled<kTiles * kAccumulatorSize>([&](int index) FA_LAMBDA {
      top = __builtin_fmaxf(top, tiles[index / kAccumulatorSize][index % kAccumulatorSize]);
    });
    return top;
  }
  FA_DEVICE void operator-=(float offset) {
    unrolled<kTiles>([&](int tile) FA_LAMBDA { tiles[tile] -= offset; });
  }
};

// One wave's 16 rows of a segment, and its slice of their channels.
template <class Traits>
class ForwardWave {
  using Waves = typename Traits::Waves;
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kScoreTiles = Traits::kScoreTiles;

 public:
  FA_DEVICE ForwardWave(const Problem& problem, const Segment& segment)
      : problem_(problem),
        segment_(segment),
        row_(bounded(Waves::first_row() + lane_column())),
        first_query_(segment.query(bounded(Waves::first_row()))),
        queries_(segment.query(bounded(Waves::first_row() + kWmmaRows - 1)) + 1 - first_query_),
        modifier_(problem, segment.sequence, segment.head(row_), segment.query(row_), first_query_, queries_),
        softmax_(modifier_.exponent_scale()) {}

  FA_DEVICE void mainloop(const BlockKeys& keys, typename Traits::Shared& shared) {
    Fragment q[Traits::kSliceQ / kWmmaRows];
    OwnRow{segment_.row_in<uint16_t>(problem_.q, row_), problem_.head_dim, Waves::slice() * Traits::kSliceQ}.load(q);
    const typename Traits::Walk walk(keys.range);
    ForwardLoader<Traits> loader(keys, walk);
    const WaveDropout<Traits::kFeatures, Streams::kKeys> dropout(problem_, segment_.sequence.index, segment_.head(0));
    const auto k = typename Traits::Keys(shared.keys).from(0, Waves::slice() * Traits::kSliceQ);
    const auto v = typename Traits::Values(shared.values).from(Waves::slice() * Traits::kSliceV, 0);
    // The wave helps to load all of the block's tiles, and computes on those that its own queries see.
    const bool has_rows = Waves::first_row() < segment_.rows;
    const Interval seen = uniform(has_rows ? mask().keys_of_any(first_query_, queries_) : Interval{0, 0});
    await(q);

    for (int step = 0; step < walk.steps(); ++step) {
      loader.advance(shared);
      const int key = walk.first_row(step);
      if (seen.overlap({key, key + Traits::kBlockK}).empty()) {
        shared.scores.skip();
        continue;
      }

      // S' = K Q'.
      Scores<kScoreTiles> s;
      gemm<kDType, Traits::kReadAhead>(s.tiles, k, q);
      shared.scores.add_up(s.tiles);

      // The variant, the mask and rescaling, which most tiles do not need.
      modifier_.apply_variant(s.tiles, key);
      modifier_.apply_mask(s.tiles, key);
      softmax_.update_maximum(s, s.top(), out_);

      // P = exp2(scale * S - maximum).
      exponentiate(s);
      if (__builtin_expect(dropout.used(), false)) {
        unrolled<kScoreTiles>([&](int tile) FA_LAMBDA {
          s.tiles[tile] = dropout.draw(first_query_, key + tile * kWmmaRows)(s.tiles[tile]);
        });
      }
      Fragment p[kScoreTiles];
      unrolled<kScoreTiles>([&](int tile) FA_LAMBDA { p[tile] = to_operand<kDType>(s.tiles[tile]); });

      // O' += V' P'.
      gemm<kDType, Traits::kReadAhead>(out_, v, p);
    }
  }

  // finish(segment, row, offset, sum, writes_statistics) ends a row's softmax, and gives its RowTarget.
  FA_DEVICE void epilogue(auto finish) const;

 private:
  // Rows past the segment repeat its last.
  FA_DEVICE int bounded(int row) const { return min_of(row, segment_.rows - 1); }
  FA_DEVICE Mask mask() const { return Mask(problem_.window, segment_.sequence); }

  // Two running sums, so that the additions can issue in pairs.
  FA_DEVICE void exponentiate(Scores<kScoreTiles>& s) {
    float sums[2] = {softmax_.sum, -0.f};
    unrolled<kScoreTiles * kAccumulatorSize>([&](int index) FA_LAMBDA {
      Accumulator& tile = s.tiles[index / kAccumulatorSize];
      tile[index % kAccumulatorSize] = fast_exp2(softmax_.exponent(tile[index % kAccumulatorSize]));
      sums[index % 2] += tile[index % kAccumulatorSize];
    });
    softmax_.sum = sums[0] + sums[1];
    pin_value(softmax_.sum);  // or P would be kept for it through dropout
  }

  const Problem& problem_;
  const Segment& segment_;
  int row_;                    // this lane's, in the segment
  int first_query_, queries_;  // this wave's
  ScoreModifier<Traits::kFeatures, Streams::kKeys, kScoreTiles> modifier_;
  OnlineSoftmax<kDType> softmax_;
  Accumulator out_[Traits::kSliceV / kWmmaRows] = {};
};

}  // namespace fa::rdna
