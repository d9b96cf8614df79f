// The forward pass below 16 bits, on the operands of core/quant/operands.h. A wave owns 32 queries.
//
// As in forward/mainloop.hpp both products are transposed, so the weights are the next product's operand where they
// lie, and a step is skewed:
//
//   matrix   | products of the next step   | O += V' P'                             |
//   vector   | weights of this step        | their sum; maximum of the next step    |
//
// On gfx942, where the product with V takes one group of 32 keys at a time, the weights run on beside its first half.
#pragma once

#include "amd/cdna/block_scales.hpp"
#include "amd/cdna/fp8_forward/load.hpp"
#include "amd/cdna/fp8_forward/softmax.hpp"
#include "amd/cdna/result_rows.hpp"
#include "amd/cdna/schedule.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Config>
class QuantizedForwardWave {
  using Traits = QuantizedForwardTraits<Config>;
  using Loader = QuantizedLoader<Config>;
  using Products = KeyProducts<Config>;
  using Softmax = QuantizedSoftmax<Config>;
  static constexpr int kGroups = Traits::kGroups, kDepth = Traits::kDepth, kOutTiles = Traits::kOutTiles;
  // A step reads these fragments from LDS in order, kAhead of their use: K's for each group, then V's.
  static constexpr int kKeyFragments = kGroups * kDepth, kFragments = kKeyFragments + kOutTiles * kGroups;
  static constexpr int kAhead = Config::kReadAhead;
  static_assert(kAhead <= kKeyFragments);
  // A product with V sums over this many groups, for each tile of O in turn.
  static constexpr int kJoined = kCdna4 ? 2 : 1;
  static_assert(kGroups % kJoined == 0);
  FA_DEVICE static constexpr int tile_of(int value) { return value / kJoined % kOutTiles; }
  FA_DEVICE static constexpr int group_of(int value) { return value / kJoined / kOutTiles + value % kJoined; }

 public:
  FA_DEVICE QuantizedForwardWave(const PackedHead<Config>& head, int first_query)
      : head_(head),
        first_query_(first_query),
        drops_(head.problem.dropout.rng_state),
        mask_(head.problem.window, head.sequence),
        modifier_(head.problem, mask_, head.sequence.index, head.head, live_query(),
                  mask_.keys_of_all(first_query, kMfmaRows)) {}

  // `keys` is what the whole block sees, and is not empty.
  FA_DEVICE void attend(Interval keys, LdsBytes lds) {
    constexpr int kRound = Traits::kKeysInRound, kTiles = Traits::kTilesInRound;
    const int origin = keys.begin / kRound * kRound;
    const Interval seen = mask_.keys_of_any(first_query_, kMfmaRows);
    const Interval own_rounds = Interval{seen.begin - origin, seen.end - origin}.tiles(kRound);
    key_ = origin + own_rounds.begin * kRound;

    Loader loader(lds, head_, origin);
    BlockScales key_scales(head_.packs.k, head_.head_k, head_.packed.first_row_k, keys.end);
    start(key_scales);
    int tile = -1;
    for (; tile < own_rounds.begin * kTiles; ++tile) loader.pass();
    if (!own_rounds.empty()) {
      unrolled<kAhead>([&](auto index) FA_LAMBDA { read<index()>(loader, 0); });
      do {
        unrolled<2>([&](auto index) FA_LAMBDA { step<index() % Traits::kSteps>(loader, key_scales); });
      } while ((tile += kTiles) < own_rounds.end * kTiles);
    }
    for (; tile < ceil_div(keys.end - origin, kRound) * kTiles; ++tile) loader.pass();
    loader.drain();
  }

  FA_DEVICE void finish(bool attended) {
    const Problem& problem = head_.problem;
    const Sequence& sequence = head_.sequence;
    const float shift = attended ? head_.terms(live_query()).shift * modifier_.transform.product_scale : 0.f;
    const RowResult row =
        RowFinisher(problem, sequence.index, head_.head)(softmax_.row_offset() + shift, softmax_.row_sum());
    if (query() >= sequence.len_q) return;
    if (lane_half() == 0) *problem.lse.at(sequence.batch_q, sequence.begin_q + query(), head_.head) = row.lse;
    const Buffer scales(head_.value_scales(), attended ? Traits::kWidth * 4 : 0);
    unrolled<kOutTiles * kAccumulatorSize / 4>([&](int quad) FA_LAMBDA {
      const int tile = quad / 4, element = quad % 4 * 4;
      const auto four = scales.load<Vector<float, 4>>((32 * tile + 16 * lane_half() + element) * 4);
      // A row without keys is zero even if its neighbours saw a NaN.
      unrolled<4>([&](int index) FA_LAMBDA {
        out_[tile][element + index] = modifier_.size ? out_[tile][element + index] * row.out_scale * four[index] : 0.f;
      });
      // Left to itself, the compiler would hold all the scales at once, in as many registers as O.
      if (quad % 4 == 3) refresh(out_[tile]);
      if (quad % 16 == 15) pin_order();
    });
    ResultRows(problem.out, problem.dtype, sequence.batch_q, sequence.begin_q + first_query_, head_.head,
               sequence.len_q - first_query_, problem.head_dim_v)
        .store(out_);
  }

 private:
  FA_DEVICE int query() const { return first_query_ + lane_column(); }
  FA_DEVICE int live_query() const { return min_of(query(), mask_.len_q - 1); }
  FA_DEVICE bool drops() const { return Config::kGeneral && drops_; }

  // Loads Q, and computes the first step's products.
  FA_DEVICE void start(BlockScales& key_scales) {
    products_.load_queries(head_, first_query_);
    query_scale_ = modifier_.pending_scale();
    if constexpr (!Traits::kMxfp4) {
      query_scale_ *= head_.terms(live_query()).scale;
      key_scales.seek(key_);
    }
    if (drops()) dropout_ = DropoutStream(head_.problem.dropout, head_.sequence.index, head_.head);
    typename Products::Sum sums[kGroups];
    unrolled<kGroups>([&](int group)
                          FA_LAMBDA { sums[group] = products_.from_memory(head_, key_ + group * kMfmaRows); });
    auto top = Products::kLeast;
    unrolled<kGroups * kAccumulatorSize>([&](int index) FA_LAMBDA {
      top = Products::larger(top, sums[index / kAccumulatorSize][index % kAccumulatorSize]);
    });
    softmax_.update_maximum(prepare(key_, key_scales), sums, top, modifier_, out_);
  }

  FA_DEVICE typename Softmax::Step prepare(int key, BlockScales& key_scales) const {
    return softmax_.prepare(key, Traits::kMxfp4 ? query_scale_ : query_scale_ * key_scales.at(key), modifier_);
  }

  template <int kFragment>
  FA_DEVICE void read(const Loader& loader, int step) {
    if constexpr (constexpr int kValue = kFragment - kKeyFragments; kValue < 0) {
      const int row_tile = step * kGroups + kFragment / kDepth;
      if constexpr (kFragment % kDepth == 0) groups_[kFragment / kDepth] = products_.begin(loader, row_tile);
      fragments_[kFragment] = loader.keys(row_tile, kFragment % kDepth);
    } else {
      fragments_[kFragment] = loader.values(tile_of(kValue), step * kGroups + group_of(kValue));
    }
  }

  template <int kStep>
  FA_DEVICE void step(Loader& loader, BlockScales& key_scales) {
    // A slot is 32 cycles of the matrix core, and the work that is issued meanwhile.
    constexpr int kSlots = kFragments * kMfmaParts, kKeysEnd = kKeyFragments * kMfmaParts;
    constexpr int kPEnd = kSlots - kOutTiles * kJoined * kMfmaParts;
    constexpr int kBarrier = (Traits::kSteps * kFragments - kAhead) * kMfmaParts;
    // Loads straight to LDS go where the vector work is light. Others go early, so that the barrier finds them written.
    constexpr bool kLateLoader = kCdna4 && kPEnd < kBarrier;
    constexpr int kLoadsBegin = kLateLoader ? kPEnd : 0, kLoadsEnd = kLateLoader ? min_of(kSlots, kBarrier) : kBarrier;
    using Probabilities = QuantizedProbabilities<kGroups, Config::kLateSums>;
    Probabilities p;
    typename Products::Sum next[kGroups];
    typename Softmax::Step upcoming;
    auto top = Products::kLeast;

    unrolled<kSlots>([&](auto slot) FA_LAMBDA {
      constexpr int kSlot = slot(), kFragment = kSlot / kMfmaParts, kPart = kSlot % kMfmaParts;
      if constexpr (constexpr int kValue = kFragment - kKeyFragments; kValue < 0) {
        constexpr int kGroup = kFragment / kDepth;
        products_.template multiply<kFragment % kDepth>(groups_[kGroup], fragments_ + kGroup * kDepth, kPart);
        next[kGroup] = groups_[kGroup].sum;
      } else {
        constexpr int kFirstGroup = group_of(kValue) - kValue % kJoined;
        // The compiler would move scaled MFMAs past the branch below, to where their results are used.
        if constexpr (Traits::kMxfp4 && Config::kGeneral && kSlot == kKeysEnd) {
          unrolled<kGroups>([&](int group) FA_LAMBDA { pin_value(next[group]); });
        }
        if (kValue % (kOutTiles * kJoined) == 0 && kPart == 0 && __builtin_expect(drops(), false)) {
          unrolled<kJoined>([&](int group) FA_LAMBDA { p.drop(kFirstGroup + group, dropout_, query(), key_); });
        }
        multiply_fragment<Factor::kE4m3>(out_[tile_of(kValue)], fragments_ + (kFragment - kValue % kJoined),
                                         p.operands + kFirstGroup, kValue % kJoined, kPart);
      }
      pin_order();

      if constexpr (kPart == kMfmaParts - 1) {
        if constexpr (kStep == Traits::kSteps - 1 && kFragment + kAhead == kFragments) loader.advance();
        read<(kFragment + kAhead) % kFragments>(loader, (kStep + (kFragment + kAhead) / kFragments) % Traits::kSteps);
      }
      fill<Probabilities::kFillers, Slots{0, kPEnd}>(slot,
                                                     [&](auto filler) FA_LAMBDA { p.exponentiate(filler, softmax_); });
      fill<Config::kLateSums, Slots{kPEnd, kSlots}>(slot,
                                                    [&](int filler) FA_LAMBDA { p.add_to_sum(filler, softmax_); });
      if constexpr (kSlot == kPEnd) {
        upcoming = prepare(key_ + Traits::kKeysInStep, key_scales);
        pin_value(upcoming.scale);
        pin_value(upcoming.bar);
      }
      fill<kGroups * kAccumulatorSize / 2, Slots{max_of(kPEnd, kKeysEnd + 1), kSlots}>(
          slot, [&](auto filler) FA_LAMBDA {
            const auto& sum = next[2 * filler() / kAccumulatorSize];
            constexpr int kElement = 2 * filler() % kAccumulatorSize;
            top = Products::larger(Products::larger(top, sum[kElement]), sum[kElement + 1]);
            pin_value(top);
          });
      fill<Loader::kFillers, Slots{kLoadsBegin, kLoadsEnd}>(
          Constant<kStep * kSlots + kSlot>{}, [&](auto filler) FA_LAMBDA { loader.template work<filler()>(); });
      pin_order();
    });

    key_ += Traits::kKeysInStep;
    softmax_.update_maximum(upcoming, next, top, modifier_, out_);
  }

  const PackedHead<Config>& head_;
  int first_query_;
  bool drops_;
  Mask mask_;
  typename Softmax::Modifier modifier_;
  Softmax softmax_;
  Products products_;
  union {
    DropoutStream dropout_;  // only when drops()
  };
  int key_;  // the first of the step whose scores the softmax holds
  float query_scale_;
  Fragment fragments_[kFragments];
  typename Products::Group groups_[kGroups];
  Accumulator out_[kOutTiles] = {};
};

struct QuantizedForwardCall {
  Problem problem;
  ForwardPacks packs;
  WorkOrder order;
};

template <class Config>
__global__ __launch_bounds__(QuantizedForwardTraits<Config>::kThreads,
                             Config::kWavesPerSimd) void quantized_forward_kernel(QuantizedForwardCall) {
#if defined(__HIP_DEVICE_COMPILE__)  // The host pass sees gfx942's traits, which a gfx950 tile may not suit.
  const auto& [problem, packs, order] = first_parameter<QuantizedForwardCall>();
  static_assert(Config::kDType == kNativeFp8 && QuantizedLoader<Config>::Stages::kBytes <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[QuantizedLoader<Config>::Stages::kBytes];
  const WorkItem item = order.locate(problem, item_of_block(order.count(), problem.group_size()));
  if (!item.live) return;
  const Sequence& sequence = item.sequence;
  const PackedSequence packed = locate_packed(problem.geometry, packs.paged_rows_k, sequence.index);
  if (packed.first_row_k < 0) return;
  const int first_query = item.tile * Config::kBlockQ;
  const Interval keys = Mask(problem.window, sequence).keys_of_any(first_query, Config::kBlockQ);
  const PackedHead<Config> head{problem, packs, sequence, packed, item.head, item.head / problem.group_size(),
                                keys.end};
  QuantizedForwardWave<Config> wave(head, first_query + wave_index() * kMfmaRows);
  if (!keys.empty()) wave.attend(keys, (LdsBytes)lds);
  wave.finish(!keys.empty());
#endif
}

template <class Config>
void launch_quantized_forward(const Problem& problem, const ForwardPacks& packs, const Launch& launch) {
  const WorkOrder order = whole_rounds(query_tile_order(problem, Config::kBlockQ, kCacheBytes), problem.group_size());
  launch_blocks(quantized_forward_kernel<Config>, "the quantized forward kernel", order.count(),
                QuantizedForwardTraits<Config>::kThreads, launch, QuantizedForwardCall{problem, packs, order});
}

}  // namespace fa::cdna
