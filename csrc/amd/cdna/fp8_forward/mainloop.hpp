// The main loop of the forward pass below 16 bits, as config.hpp lays it out. The order of instructions is pinned.
#pragma once

#include "amd/cdna/block_scales.hpp"
#include "amd/cdna/fp8_forward/load.hpp"
#include "amd/cdna/fp8_forward/softmax.hpp"
#include "amd/common/row_cursor.hpp"

namespace fa::cdna {

// One wave's 32 queries.
template <class Config>
class QuantizedForwardWave {
  using Traits = QuantizedForwardTraits<Config>;
  using Loader = QuantizedLoader<Config>;
  using Qk = QkGemm<Config>;
  using Softmax = QuantizedSoftmax<Config, MfmaScores, Traits::kGroups>;
  using P = QuantizedProbabilities<Traits::kGroups, Config::kLateSums>;
  static constexpr int kGroups = Traits::kGroups, kDepth = Traits::kDepth, kOutTiles = Traits::kOutTiles;
  static constexpr int kFragments = Traits::kFragments, kAhead = Traits::kAhead, kJoined = Traits::kJoined;

 public:
  FA_DEVICE QuantizedForwardWave(const QuantizedHead<Config>& head, int first_query)
      : head_(head),
        first_query_(first_query),
        drops_(head.problem.dropout.rng_state),
        mask_(head.problem.window, head.sequence),
        modifier_(head.problem, mask_, head.sequence.index, head.head, live_query(), first_query, kMfmaRows) {}

  // `keys` is what the whole block sees, and is not empty.
  FA_DEVICE void mainloop(Interval keys, LdsBytes lds) {
    // The wave helps to load all of the block's tiles, and computes on those that its own queries see.
    const typename Traits::Walk walk(Traits::whole_rounds(keys));
    const Interval seen = Traits::whole_rounds(mask_.keys_of_any(first_query_, kMfmaRows)).tiles(Config::kBlockK);
    const Interval own{walk.steps_before(seen.begin), walk.steps_before(seen.end)};
    key_ = walk.first_row(own.begin);
    Loader loader(lds, head_, walk);
    BlockScales key_scales(head_.operands.k, head_.head_k, head_.start.first_row_k, keys.end);
    prologue(key_scales);

    int tile = -1;
    for (; tile < own.begin; ++tile) loader.skip_tile();
    if (tile < own.end) {
      unrolled<kAhead>([&](auto index) FA_LAMBDA { read<index()>(loader, 0); });
      do {
        unrolled<2>([&](auto index) FA_LAMBDA {
          constexpr int kStep = index() % Traits::kSteps;
          const int next_tile = walk.row_after(tile + index() / Traits::kSteps, key_ - kStep * Traits::kKeysInStep);
          step<kStep>(loader, key_scales, kStep + 1 < Traits::kSteps ? key_ + Traits::kKeysInStep : next_tile);
        });
      } while ((tile += Traits::kTilesInRound) < own.end);
    }
    for (; tile < walk.steps(); ++tile) loader.skip_tile();
    loader.drain();
  }

  FA_DEVICE void epilogue(bool attended);

 private:
  FA_DEVICE int query() const { return first_query_ + lane_column(); }
  FA_DEVICE int live_query() const { return min_of(query(), mask_.len_q - 1); }
  FA_DEVICE bool drops() const { return has_any(Config::kFeatures, kDropout) && drops_; }

  // Loads Q, and computes the first step's S from keys that come straight from global memory.
  FA_DEVICE void prologue(BlockScales& key_scales) {
    qk_.load_queries(head_, first_query_);
    query_scale_ = modifier_.variant.plain() ? modifier_.exponent_scale() : 1.f;
    if constexpr (!Traits::kMxfp4) {
      query_scale_ *= head_.terms(live_query()).scale;
      key_scales.seek(key_);
    }
    if (drops()) dropout_ = DropoutStream(head_.problem.dropout, head_.sequence.index, head_.head);
    typename Qk::Sum sums[kGroups];
    unrolled<kGroups>([&](int group) FA_LAMBDA { sums[group] = qk_.from_memory(head_, key_ + group * kMfmaRows); });
    auto top = Qk::kLeast;
    unrolled<kGroups * kAccumulatorSize>(
        [&](int index) FA_LAMBDA { top = Qk::larger(top, sums[index / kAccumulatorSize][index % kAccumulatorSize]); });
    softmax_.update_maximum(prepare(key_, key_scales), sums, top, modifier_, out_);
  }

  FA_DEVICE typename Softmax::Step prepare(int key, BlockScales& key_scales) const {
    return softmax_.prepare(key, Traits::kMxfp4 ? query_scale_ : query_scale_ * key_scales.at(key), modifier_);
  }

  template <int kStep>
  FA_DEVICE void step(Loader& loader, BlockScales& key_scales, int next_key) {
    P p;
    typename Qk::Sum next_s[kGroups];
    typename Softmax::Step upcoming;
    auto top = Qk::kLeast;

    unrolled<Traits::kSlots>([&](auto slot) FA_LAMBDA {
      // S' = K Q', for the next step.
      gemm<Traits::kQk>(slot, [&](auto index, int part) FA_LAMBDA {
        constexpr int kGroup = index() / kDepth;
        qk_.template multiply<index() % kDepth>(groups_[kGroup], fragments_ + kGroup * kDepth, part);
        next_s[kGroup] = groups_[kGroup].sum;
      });
      // The compiler would move scaled MFMAs past dropout's branch, to where their results are used.
      if constexpr (Traits::kMxfp4 && has_any(Config::kFeatures, kDropout) && slot() == Traits::kPv.begin) {
        unrolled<kGroups>([&](int group) FA_LAMBDA { pin_value(next_s[group]); });
      }
      // O' += V' P'.
      gemm<Traits::kPv>(slot, [&](auto index, int part) FA_LAMBDA {
        constexpr int kFirst = index() - index() % kJoined, kGroup = Traits::group_of(kFirst);
        if (index() % (kOutTiles * kJoined) == 0 && part == 0 && __builtin_expect(drops(), false)) {
          unrolled<kJoined>([&](int later) FA_LAMBDA { p.drop(kGroup + later, dropout_, query(), key_); });
        }
        multiply_fragment<Factor::kE4m3>(out_[Traits::tile_of(kFirst)],
                                         fragments_ + (Traits::kPv.first_fragment + kFirst), p.operands + kGroup,
                                         index() % kJoined, part);
      });
      pin_order();

      read_ahead<kStep>(slot, loader);
      // P = exp2(scale * S - offset), rounded to E4M3.
      fill<P::kFillers, Traits::kExponentiate>(slot, [&](auto filler) FA_LAMBDA { p.exponentiate(filler, softmax_); });
      // The rest of the sum of P. The next step's scale, and the largest of its S.
      fill<Config::kLateSums, Traits::kSum>(slot, [&](int filler) FA_LAMBDA { p.add_to_sum(filler, softmax_); });
      if constexpr (slot() == Traits::kSum.begin) {
        upcoming = prepare(next_key, key_scales);
        pin_value(upcoming.scale);
        pin_value(upcoming.middle);
      }
      fill<kGroups * kAccumulatorSize / 2, Traits::kReduce>(slot, [&](auto pair) FA_LAMBDA {
        const auto& s = next_s[2 * pair() / kAccumulatorSize];
        constexpr int kElement = 2 * pair() % kAccumulatorSize;
        top = Qk::larger(Qk::larger(top, s[kElement]), s[kElement + 1]);
        pin_value(top);
      });
      // Later tiles of K and V move towards LDS.
      fill<Loader::kFillers, Traits::kLoad>(Constant<kStep * Traits::kSlots + slot()>{},
                                            [&](auto filler) FA_LAMBDA { loader.load(filler); });
      pin_order();
    });

    // The rare work between steps: masking, and rescaling O.
    key_ = next_key;
    softmax_.update_maximum(upcoming, next_s, top, modifier_, out_);
  }

  // After a fragment's last MFMA, reads a later one. A tile's last reads are from the next stage.
  template <int kStep, int kSlot>
  FA_DEVICE void read_ahead(Constant<kSlot>, Loader& loader) {
    if constexpr (kSlot % kMfmaParts == kMfmaParts - 1) {
      constexpr int kLater = kSlot / kMfmaParts + kAhead;
      if constexpr (kStep == Traits::kSteps - 1 && kLater == kFragments) loader.advance();
      read<kLater % kFragments>(loader, (kStep + kLater / kFragments) % Traits::kSteps);
    }
  }

  template <int kFragment>
  FA_DEVICE void read(const Loader& loader, int step) {
    if constexpr (constexpr int kIndex = kFragment - Traits::kPv.first_fragment; kIndex < 0) {
      const int row_tile = step * kGroups + kFragment / kDepth;
      if constexpr (kFragment % kDepth == 0) groups_[kFragment / kDepth] = qk_.begin(loader, row_tile);
      fragments_[kFragment] = loader.keys(row_tile, kFragment % kDepth);
    } else {
      fragments_[kFragment] = loader.values(Traits::tile_of(kIndex), step * kGroups + Traits::group_of(kIndex));
    }
  }

  const QuantizedHead<Config>& head_;
  int first_query_;
  bool drops_;
  Mask mask_;
  typename Softmax::Modifier modifier_;
  Softmax softmax_;
  Qk qk_;
  union {
    DropoutStream dropout_;  // only when drops()
  };
  int key_;  // the first of the step whose scores the softmax holds
  float query_scale_;
  Fragment fragments_[kFragments];
  typename Qk::Group groups_[kGroups];
  Accumulator out_[kOutTiles] = {};
};

}  // namespace fa::cdna
