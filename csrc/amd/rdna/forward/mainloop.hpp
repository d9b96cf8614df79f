// The main loop of the forward pass, which the decode kernel runs too.
#pragma once

#include "amd/common/softmax.hpp"
#include "amd/rdna/dropout.hpp"
#include "amd/rdna/forward/load.hpp"
#include "amd/rdna/own_row.hpp"

namespace fa::rdna {

// A wave's 16 rows of Q.
struct WaveQueries {
  int head, query;  // this lane's; a row that does not exist repeats another, and is not `live`
  bool live;
  int first, count;  // the queries that they span
};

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

// One wave's rows, and its slice of their channels.
template <class Traits>
class ForwardWave {
  using Waves = typename Traits::Waves;
  static constexpr DType kDType = Traits::kDType;
  static constexpr Features kFeatures = Traits::kFeatures;
  static constexpr int kScoreTiles = Traits::kScoreTiles;

 public:
  FA_DEVICE ForwardWave(const Problem& problem, const Sequence& sequence, const WaveQueries& rows)
      : problem_(problem),
        sequence_(sequence),
        rows_(rows),
        modifier_(problem, sequence, rows.head, rows.query, rows.first, rows.count),
        softmax_(modifier_.exponent_scale()) {}

  // Dropout and mask tensors need a wave's rows to be 16 queries in a row of one head.
  FA_DEVICE void mainloop(const BlockKeys& keys, const typename Traits::Walk& walk, typename Traits::Shared& shared) {
    Fragment q[Traits::kSliceQ / kWmmaRows], qv[Traits::kSliceV / kWmmaRows];
    own_row(problem_.q, problem_.head_dim, channel_q()).load(q);
    if constexpr (Traits::kIsLatent) own_row(problem_.qv, problem_.head_dim_v, channel_v()).load(qv);
    ForwardLoader<Traits> loader(keys, walk);
    const int head = uniform(rows_.head);
    TileMasksOf<kFeatures, Streams::kKeys, Traits::kBlockK> masks(problem_, sequence_, head, rows_.first, walk);
    const WaveDropout<kFeatures, Streams::kKeys> dropout(problem_, sequence_.index, head);
    await(q);
    if constexpr (Traits::kIsLatent) await(qv);

    for (int step = 0; step < walk.steps(); ++step) {
      loader.advance(shared);
      const int key = masks.advance();
      if (modifier_.skips(key)) {
        shared.scores.skip();
        continue;
      }

      // S' = K Q'.
      Scores<kScoreTiles> s;
      gemm<kDType, Traits::kAhead>(s.tiles, typename Traits::Keys(shared.keys).from(0, channel_q()), q);
      if constexpr (Traits::kIsLatent) {
        gemm<kDType, Traits::kAhead>(s.tiles, typename Traits::LatentKeys(shared.latent_keys).from(0, channel_v()), qv);
      }
      shared.scores.add_up(s.tiles);

      // The variant, the masks and rescaling, which most tiles do not need.
      modifier_.apply_variant(s.tiles, key);
      modifier_.add_bias(s.tiles, key, masks);
      modifier_.apply_masks(s.tiles, key, masks);
      softmax_.update_maximum(s, s.top(), out_);

      // P = exp2(scale * S - maximum).
      exponentiate(s);
      if (__builtin_expect(dropout.used(), false)) {
        unrolled<kScoreTiles>([&](int tile) FA_LAMBDA {
          s.tiles[tile] = dropout.draw(rows_.first, key + tile * kWmmaRows)(s.tiles[tile]);
        });
      }
      Fragment p[kScoreTiles];
      unrolled<kScoreTiles>([&](int tile) FA_LAMBDA { p[tile] = to_operand<kDType>(s.tiles[tile]); });

      // O' += V' P'.
      gemm<kDType, Traits::kAhead>(out_, typename Traits::Values(shared.values).from(channel_v(), 0), p);
    }
  }

  // finish(offset, sum, writes_statistics) ends the softmax of this lane's row, and gives its RowTarget.
  FA_DEVICE void epilogue(auto finish) const;

 private:
  FA_DEVICE static int channel_q() { return Waves::slice() * Traits::kSliceQ; }
  FA_DEVICE static int channel_v() { return Waves::slice() * Traits::kSliceV; }

  FA_DEVICE OwnRow own_row(const Strided& tensor, int width, int first_channel) const {
    return {tensor.at<uint16_t>(sequence_.batch_q, sequence_.begin_q + rows_.query, rows_.head), width, first_channel};
  }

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
  const Sequence& sequence_;
  WaveQueries rows_;
  ScoreModifier<kFeatures, Streams::kKeys, kScoreTiles> modifier_;
  OnlineSoftmax<kDType> softmax_;
  Accumulator out_[Traits::kSliceV / kWmmaRows] = {};
};

}  // namespace fa::rdna
