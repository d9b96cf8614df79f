// The forward pass. A wave owns 32 queries and takes the keys in steps of 32.
//
// Both products are transposed, S' = K Q' and O' = V' P', so a lane holds the scores of one query, and its weights are
// the next product's operand where they lie. A step is skewed so that every matrix instruction has vector work beside
// it:
//
//   matrix   | scores of the next step    | O += V' P'                               |
//   vector   | weights of this step                          | maximum of next step  |
//
// K therefore runs one step ahead of V in each LDS stage. Masks, score transforms and rescaling happen between steps,
// behind branches that are rarely taken. The order of instructions is pinned, so it holds under any compiler.
#pragma once

#include "amd/cdna/forward/load.hpp"
#include "amd/cdna/schedule.hpp"
#include "amd/cdna/softmax.hpp"
#include "amd/common/grid.hpp"
#include "core/schedule/work_order.h"

namespace fa::cdna {

// One wave's 32 queries.
template <class Config>
class ForwardWave {
  using Ring = Staging<Config>;
  static constexpr DType kDType = Config::kDType;
  static constexpr int kSteps = Config::kBlockK / kStepKeys;
  static constexpr int kOutTiles = Config::kHeadDimV / kMfmaRows;
  // A step reads these fragments from LDS in order, kAhead of their use: K's, then V's for each half of the keys.
  static constexpr int kKeyFragments = Config::kHeadDim / kMfmaDepth, kFragments = kKeyFragments + 2 * kOutTiles;
  static constexpr int kAhead = Config::kReadAhead;
  static_assert(kAhead <= kKeyFragments && kFragments % kAhead == 0);

 public:
  FA_DEVICE ForwardWave(const Problem& problem, const WorkItem& item, int first_query)
      : problem_(problem),
        item_(item),
        first_query_(first_query),
        drops_(problem.dropout.rng_state),
        mask_(problem.window, item.sequence),
        rules_(problem, mask_, item.sequence.index, item.head, min_of(query(), mask_.len_q - 1),
               mask_.keys_of_all(first_query, kMfmaRows)),
        softmax_(rules_.pending_scale()) {}

  // `keys` is what the whole block sees, and is not empty.
  FA_DEVICE void attend(Interval keys, const ck_tile::mdiv& page_size, LdsBytes lds) {
    const int origin = keys.begin / kStepKeys * kStepKeys;
    const Interval seen = mask_.keys_of_any(first_query_, kMfmaRows);
    const Interval own_tiles = Interval{seen.begin - origin, seen.end - origin}.tiles(Config::kBlockK);
    key_ = origin + own_tiles.begin * Config::kBlockK;

    const auto stream = [&](const Strided& tensor, int width, int first) FA_LAMBDA {
      const KeyWalk walk{keys, first, Config::kBlockK};
      const int head_k = item_.head / problem_.group_size();
      if constexpr (Config::kPaged) {
        return typename Ring::Stream({problem_, page_size, item_.sequence, walk}, tensor, head_k, width);
      } else {
        return typename Ring::Stream(item_.sequence, walk, tensor, head_k, width);
      }
    };
    Ring ring(lds, problem_.kv_dtype, stream(problem_.k, problem_.head_dim, origin + kStepKeys),
              stream(problem_.v, problem_.head_dim_v, origin));
    start(stream(problem_.k, problem_.head_dim, key_).next().for_row(lane_column()));
    int tile = -1;
    for (; tile < own_tiles.begin; ++tile) ring.pass();
    if (tile < own_tiles.end) {
      unrolled<kAhead>([&](auto index) FA_LAMBDA { read<index()>(ring, 0); });
      do {
        unrolled<kSteps>([&](auto index) FA_LAMBDA { step<index()>(ring); });
      } while (++tile < own_tiles.end);
    }
    for (; origin + tile * Config::kBlockK < keys.end; ++tile) ring.pass();
    ring.drain();
  }

  FA_DEVICE void finish() const {
    const Sequence& sequence = item_.sequence;
    const RowResult row = RowFinisher(problem_, sequence.index, item_.head)(softmax_.row_offset(), softmax_.row_sum());
    if (query() >= sequence.len_q) return;
    if (lane_half() == 0) *problem_.lse.at(sequence.batch_q, sequence.begin_q + query(), item_.head) = row.lse;
    const RowWindow window = own_rows(problem_.out, problem_.head_dim_v);
    unrolled<2 * kOutTiles>([&](int index) FA_LAMBDA {
      // A row without keys is zero even if its neighbours saw a NaN.
      const Words<4> packed = pack_channels<kDType>(out_[index / 2], index % 2, row.out_scale);
      window.store(lane_column(), index / 2 * 32 + 16 * lane_half() + index % 2 * 8, rules_.size ? packed : Words<4>{});
    });
  }

 private:
  FA_DEVICE int query() const { return first_query_ + lane_column(); }
  FA_DEVICE bool drops() const { return Config::kGeneral && drops_; }

  FA_DEVICE RowWindow own_rows(const Strided& tensor, int width) const {
    const Sequence& sequence = item_.sequence;
    return Rows(tensor, sequence.batch_q, sequence.begin_q, item_.head, sequence.len_q, width)
        .window(first_query_, kMfmaRows);
  }

  // Loads Q, and computes the first step's scores from keys that come straight from global memory.
  FA_DEVICE void start(const typename Ring::Stream::Window& first_keys) {
    const RowWindow queries = own_rows(problem_.q, problem_.head_dim);
    typename Ring::Stream::Window::template Piece<8> pieces[kKeyFragments];
    unrolled<kKeyFragments>([&](int index) FA_LAMBDA {
      const uint32_t channel = index * kMfmaDepth + 8 * lane_half();
      q_[index] = queries.load<8>(lane_column(), channel);
      pieces[index] = first_keys.template load<8>(lane_column(), channel);
    });
    if (drops()) dropout_ = DropoutStream(problem_.dropout, item_.sequence.index, item_.head);
    scores_ = {};
    unrolled<kKeyFragments>([&](int index) FA_LAMBDA {
      Fragment keys;
      with_widener<Config>(problem_.kv_dtype,
                           [&](auto widener) FA_LAMBDA { keys = widener.template widen<8>(pieces[index]); });
      mfma<kDType>(scores_, keys, q_[index]);
    });
    admit_scores(largest(scores_));
  }

  FA_DEVICE void admit_scores(float top) {
    if (__builtin_expect(rules_.concern(key_), false)) {
      rules_.apply(scores_, key_);
      top = largest(scores_);
    }
    softmax_.admit(scores_, top, out_);
  }

  template <int kFragment>
  FA_DEVICE void read(const Ring& ring, int step) {
    constexpr int kValue = kFragment - kKeyFragments;
    if constexpr (kValue < 0) {
      fragments_[kFragment % kAhead] = Ring::Keys::fragment(ring.keys(), step, kFragment);
    } else {
      fragments_[kFragment % kAhead] =
          Ring::Values::fragment(ring.values(), 2 * step + kValue / kOutTiles, kValue % kOutTiles);
    }
  }

  template <int kStep>
  FA_DEVICE void step(Ring& ring) {
    // A place is one matrix instruction and the work that follows it.
    constexpr int kPlaces = kFragments * kMfmaParts, kWeightsEnd = (kKeyFragments + kOutTiles) * kMfmaParts;
    constexpr int kBarrier = (kSteps * kFragments - kAhead) * kMfmaParts;
    Weights<kDType> weights;
    DropoutDraws draws;
    Accumulator next{};
    float top;

    unrolled<kPlaces>([&](auto place) FA_LAMBDA {
      constexpr int kPlace = place(), kFragment = kPlace / kMfmaParts, kPart = kPlace % kMfmaParts;
      constexpr int kValue = kFragment - kKeyFragments;
      const Fragment fragment = fragments_[kFragment % kAhead];
      // Needing both fragments here makes one wait cover them.
      if constexpr (kAhead >= 4 && kFragment % 2 == 0 && kPart == 0) {
        pin_value(fragments_[(kFragment + 1) % kAhead]);
        pin_order();
      }
      if constexpr (kValue < 0) {
        mfma_part<kDType>(next, fragment, q_[kFragment], kPart);
      } else {
        Fragment& operand = weights.operands[kValue / kOutTiles];
        if (kValue % kOutTiles == 0 && kPart == 0 && __builtin_expect(drops(), false)) {
          if (kValue == 0) draws.draw(dropout_, query(), key_);
          draws.drop(dropout_, operand, kValue / kOutTiles);
        }
        mfma_part<kDType>(out_[kValue % kOutTiles], fragment, operand, kPart);
      }
      pin_order();

      if constexpr (kPart == kMfmaParts - 1) {
        if constexpr (kStep == kSteps - 1 && kFragment + kAhead == kFragments) ring.advance();
        read<(kFragment + kAhead) % kFragments>(ring, (kStep + (kFragment + kAhead) / kFragments) % kSteps);
      }
      share_of_jobs<Weights<kDType>::kJobs, 0, kWeightsEnd, kPlace>(
          [&](auto job) FA_LAMBDA { weights.template work<job()>(scores_, softmax_); });
      share_of_jobs<kSlots / 2, kWeightsEnd, kPlaces, kPlace>([&](auto job) FA_LAMBDA {
        top = __builtin_fmaxf(job() ? __builtin_fmaxf(top, next[2 * job()]) : next[0], next[2 * job() + 1]);
        pin_value(top);
      });
      share_of_jobs<Weights<kDType>::kLateSums, kWeightsEnd, kPlaces, kPlace>(
          [&](int job) FA_LAMBDA { weights.add_late(job, softmax_); });
      share_of_jobs<Ring::kJobs, 0, kBarrier, kStep * kPlaces + kPlace>([&](auto job)
                                                                            FA_LAMBDA { ring.template work<job()>(); });
      pin_order();
    });

    scores_ = next;
    key_ += kStepKeys;
    admit_scores(top);
  }

  const Problem& problem_;
  const WorkItem& item_;
  int first_query_;
  bool drops_;
  Mask mask_;
  ScoreRules<Config::kGeneral> rules_;
  OnlineSoftmax<kDType> softmax_;
  union {
    DropoutStream dropout_;  // only when drops()
  };
  int key_;  // the first of the step whose scores are in scores_
  Fragment q_[kKeyFragments], fragments_[kAhead];
  Accumulator scores_, out_[kOutTiles] = {};
};

struct ForwardCall {
  Problem problem;
  WorkOrder order;
  ck_tile::mdiv page_size;
};

template <class Config>
__global__ __launch_bounds__(Config::kBlockQ / kMfmaRows * kWaveSize,
                             Config::kWavesPerSimd) void forward_kernel(ForwardCall) {
  const auto& [problem, order, page_size] = first_parameter<ForwardCall>();
  static_assert(Staging<Config>::kBytes <= kLdsBytes || !kDevicePass);
  __shared__ __attribute__((aligned(256))) char lds[Staging<Config>::kBytes];
  const WorkItem item = order.locate(problem, item_of_block(order.count(), problem.group_size()));
  if (!item.live) return;
  const int first_query = item.tile * Config::kBlockQ;
  ForwardWave<Config> wave(problem, item, first_query + wave_index() * kMfmaRows);
  const Interval keys = Mask(problem.window, item.sequence).keys_of_any(first_query, Config::kBlockQ);
  if (!keys.empty()) wave.attend(keys, page_size, (LdsBytes)lds);
  wave.finish();
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const WorkOrder order = whole_rounds(query_tile_order(problem, Config::kBlockQ, kCacheBytes), problem.group_size());
  launch_blocks(forward_kernel<Config>, "the forward kernel", order.count(), Config::kBlockQ / kMfmaRows * kWaveSize,
                launch, ForwardCall{problem, order, page_divisor(problem.geometry)});
}

}  // namespace fa::cdna
