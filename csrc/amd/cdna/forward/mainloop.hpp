// The main loop of the forward pass, as config.hpp lays it out. Its order is pinned, so it holds under any compiler.
#pragma once

#include "amd/cdna/forward/load.hpp"
#include "amd/common/lane_rows.hpp"
#include "core/schedule/forward_order.h"

namespace fa::cdna {

// One wave's 32 rows: consecutive queries of one head, or the same few queries of several.
template <class Traits>
class ForwardWave {
  using Loader = ForwardLoader<Traits>;
  using Source = typename Traits::RowStream::Source;
  using Walk = typename Traits::Walk;
  using Masks = typename Traits::Masks;
  using P = Probabilities<Traits::kDType>;
  static constexpr bool kMixesHeads = Traits::kPacks % kMfmaRows != 0;
  static_assert(!kMixesHeads || !has_any(Traits::kFeatures, kDropout | kTileMask));
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kDepth = Traits::kQk.fragments, kOutTiles = Traits::kOutTiles;
  static constexpr int kSteps = Traits::kSteps, kFragments = Traits::kFragments, kAhead = Traits::kAhead;

 public:
  FA_DEVICE ForwardWave(const Problem& problem, const ForwardOrder& order, const ForwardItem& item)
      : problem_(problem),
        order_(order),
        item_(item),
        drops_(problem.dropout.rng_state),
        mask_(problem.window, item.sequence),
        first_query_(row(0).live ? item.first_query + row(0).query : mask_.len_q),
        queries_(kMixesHeads ? min_of(order.packing.queries.value, kMfmaRows) : kMfmaRows),
        modifier_(problem, mask_, item.sequence.index, head(), live_query(), first_query_, queries_),
        softmax_(modifier_.exponent_scale()) {
    // A part's last step looks ahead to keys that belong to the next part.
    if constexpr (Traits::kSplitsKeys) modifier_.end_at(item.keys.end);
  }

  FA_DEVICE void mainloop(const BlockKeys<Traits>& keys, LdsBytes lds) {
    // The wave helps to load all of the block's tiles, and computes on those that its own queries see.
    const Walk& walk = keys.walk;
    const Interval seen = mask_.keys_of_any(first_query_, queries_).tiles(Traits::kBlockK);
    const Interval own = uniform(Interval{walk.steps_before(seen.begin), walk.steps_before(seen.end)});
    Loader loader(lds, keys);
    key_ = uniform(walk.first_row(own.begin));
    Masks masks(problem_, item_.sequence, item_.head, first_query_, walk, own.begin);
    prologue(keys.k_rows(own.begin, 0), loader.key_lift());
    mask_and_rescale(largest(s_), masks);

    int tile = -1;
    for (; tile < own.begin; ++tile) loader.skip_tile();
    if (tile < own.end) {
      unrolled<kAhead>([&](auto index) FA_LAMBDA { read<index()>(loader, 0); });
      do {
        masks.request();
        unrolled<kSteps>([&](auto index) FA_LAMBDA {
          const float top = step<index()>(loader);
          if constexpr (Masks::kLoads > 0) {
            key_ = masks.row();
          } else {
            key_ = index() + 1 < kSteps ? key_ + kStepKeys : walk.row_after(tile, key_ - index() * kStepKeys);
          }
          mask_and_rescale(top, masks);
        });
      } while (++tile < own.end);
    }
    for (; tile < walk.steps(); ++tile) loader.skip_tile();
    loader.drain();
    unrolled<kOutTiles>([&](int index) FA_LAMBDA { out_[index] *= loader.value_lift().inverse(); });
  }

  FA_DEVICE void epilogue() const;

 private:
  FA_DEVICE static int first_row() { return wave_index() * kMfmaRows; }
  FA_DEVICE PackedRow row(int index) const {
    return Traits::kPacks ? order_.packing.row(first_row() + index) : PackedRow{0, first_row() + index, true};
  }
  // This lane's. A row past the sequence's end repeats its last query.
  FA_DEVICE int head() const { return item_.head + row(kMixesHeads ? lane_column() : 0).head; }
  FA_DEVICE int live_query() const { return min_of(item_.first_query + row(lane_column()).query, mask_.len_q - 1); }
  FA_DEVICE bool drops() const { return has_any(Traits::kFeatures, kDropout) && drops_; }

  // Loads Q, and computes the first step's S from keys that come straight from global memory.
  FA_DEVICE void prologue(const Source& first_keys, auto key_lift) {
    const Sequence& sequence = item_.sequence;
    load_lane_row(q_, problem_.q.at<uint16_t>(sequence.batch_q, sequence.begin_q + live_query(), head()),
                  problem_.head_dim);
    typename Source::template Packet<8> packets[kDepth];
    unrolled<kDepth>([&](int index) FA_LAMBDA {
      packets[index] = first_keys.template load<8>(lane_column(), index * kMfmaDepth + 8 * lane_half());
    });
    if (drops()) dropout_ = DropoutStream(problem_.dropout, sequence.index, head());
    modifier_.variant.scale_products(lift_in_place<kDType>(q_).inverse() * key_lift.inverse());
    softmax_ = OnlineSoftmax<kDType>(modifier_.exponent_scale());
    s_ = {};
    unrolled<kDepth>([&](int index) FA_LAMBDA {
      Fragment k;
      with_widener<Traits>(problem_.kv_dtype,
                           [&](auto widener) FA_LAMBDA { k = widener.template widen<8>(packets[index]); });
      mfma<kDType>(s_, key_lift(k), q_[index]);
    });
  }

  // Returns the largest of this lane's scores in the next step.
  template <int kStep>
  FA_DEVICE float step(Loader& loader) {
    P p;
    DropoutDraws draws;
    Accumulator next_s{};
    float top;

    unrolled<Traits::kSlots>([&](auto slot) FA_LAMBDA {
      const Fragment k_or_v = take_fragment(slot);
      // S' = K Q', for the next step.
      gemm<Traits::kQk>(slot,
                        [&](auto index, int part) FA_LAMBDA { mfma_part<kDType>(next_s, k_or_v, q_[index], part); });
      // O' += V' P'.
      gemm<Traits::kPv>(slot, [&](auto index, int part) FA_LAMBDA {
        if (index % kOutTiles == 0 && part == 0) drop(p, draws, index / kOutTiles);
        mfma_part<kDType>(out_[index % kOutTiles], k_or_v, p.operands[index / kOutTiles], part);
      });
      pin_order();

      read_ahead<kStep>(slot, loader);
      // P = exp2(scale * S - maximum).
      fill<P::kFillers, Traits::kExponentiate>(slot,
                                               [&](auto filler) FA_LAMBDA { p.exponentiate(filler, s_, softmax_); });
      // The largest of the next S, and the rest of the sum of P.
      fill<kAccumulatorSize / 2, Traits::kReduce>(slot, [&](auto pair) FA_LAMBDA {
        top = __builtin_fmaxf(pair() ? __builtin_fmaxf(top, next_s[2 * pair()]) : next_s[0], next_s[2 * pair() + 1]);
        pin_value(top);
      });
      fill<P::kLateSums, Traits::kReduce>(slot, [&](auto filler) FA_LAMBDA { p.add_to_sum(filler, softmax_); });
      // Later tiles of K and V move towards LDS.
      fill<Loader::kFillers, Traits::kLoad>(Constant<kStep * Traits::kSlots + slot()>{},
                                            [&](auto filler) FA_LAMBDA { loader.load(filler); });
      pin_order();
    });

    s_ = next_s;
    return top;
  }

  // The rare work between steps. `top` is the largest of this lane's scores.
  FA_DEVICE void mask_and_rescale(float top, const Masks& masks) {
    if (__builtin_expect(modifier_.needed(key_) || masks.partial(), false)) {
      modifier_.apply(s_, key_, masks);
      top = largest(s_);
    }
    softmax_.update_maximum(s_, top, out_);
  }

  FA_DEVICE void drop(P& p, DropoutDraws& draws, int half) const {
    if (__builtin_expect(drops(), false)) {
      if (half == 0) draws.draw(dropout_, first_query_ + lane_column(), key_);
      draws.drop(dropout_, p.operands[half], half);
    }
  }

  template <int kSlot>
  FA_DEVICE Fragment take_fragment(Constant<kSlot>) const {
    constexpr int kFragment = kSlot / kMfmaParts;
    const Fragment fragment = fragments_[kFragment % kAhead];
    // Needing the next fragment here makes one wait cover both.
    if constexpr (kAhead >= 4 && kSlot % (2 * kMfmaParts) == 0) {
      pin_value(fragments_[(kFragment + 1) % kAhead]);
      pin_order();
    }
    return fragment;
  }

  // After a fragment's last MFMA, reads a later one into its registers. A tile's last reads are from the next stage.
  template <int kStep, int kSlot>
  FA_DEVICE void read_ahead(Constant<kSlot>, Loader& loader) {
    if constexpr (kSlot % kMfmaParts == kMfmaParts - 1) {
      constexpr int kLater = kSlot / kMfmaParts + kAhead;
      if constexpr (kStep == kSteps - 1 && kLater == kFragments) loader.advance();
      read<kLater % kFragments>(loader, (kStep + kLater / kFragments) % kSteps);
    }
  }

  template <int kFragment>
  FA_DEVICE void read(const Loader& loader, int step) {
    if constexpr (constexpr int kIndex = kFragment - Traits::kPv.first_fragment; kIndex < 0) {
      fragments_[kFragment % kAhead] = Traits::Keys::fragment(loader.keys(), step, kFragment);
    } else {
      fragments_[kFragment % kAhead] =
          Traits::Values::fragment(loader.values(), 2 * step + kIndex / kOutTiles, kIndex % kOutTiles);
    }
  }

  const Problem& problem_;
  const ForwardOrder& order_;
  const ForwardItem& item_;
  bool drops_;
  Mask mask_;
  int first_query_, queries_;  // this wave's; a wave below the tile's last head has no live query
  ScoreModifier<Traits::kFeatures> modifier_;
  OnlineSoftmax<kDType> softmax_;
  union {
    DropoutStream dropout_;  // only when drops()
  };
  int key_;  // the first of the step whose scores are in s_
  Fragment q_[kDepth], fragments_[kAhead];
  Accumulator s_, out_[kOutTiles] = {};
};

}  // namespace fa::cdna
