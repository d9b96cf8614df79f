// Attention for few queries over many keys, which is bound by memory. core/schedule/split.h divides the keys among the
// blocks.
//
// A block's four waves hold the same 32 packed rows, and each takes every fourth step of 32 keys. A wave loads its own
// keys and values a step ahead, and passes them through a patch of LDS that is its alone, so the loop has no barrier.
// The waves add up their results at the end of a segment.
#pragma once

#include "amd/cdna/forward/load.hpp"
#include "amd/cdna/softmax.hpp"
#include "amd/common/grid.hpp"
#include "core/schedule/split.h"

namespace fa::cdna {

constexpr int kDecodeWaves = 4, kDecodeThreads = kDecodeWaves * kWaveSize;

// Calls use(i, read(i)) for each i below kCount, with the reads a few places ahead.
template <int kCount, class Read, class Use>
FA_DEVICE void read_ahead(Read&& read, Use&& use) {
  constexpr int kAhead = 4;
  Fragment fragments[kCount];
  unrolled<kCount + kAhead>([&](auto index) FA_LAMBDA {
    if constexpr (index() >= kAhead) use(index() - kAhead, fragments[index() - kAhead]);
    if constexpr (index() < kCount) fragments[index()] = read(index());
    pin_order();
  });
}

template <class Config>
class DecodeWave {
  static_assert(Config::kBlockQ == kMfmaRows && Config::kBlockK == kDecodeWaves * kStepKeys);
  static constexpr DType kDType = Config::kDType;
  static constexpr int kKeyFragments = Config::kHeadDim / kMfmaDepth, kOutTiles = Config::kHeadDimV / kMfmaRows;
  // K and V go in step, so one cursor serves both.
  struct SharedCursor {
    const KeyPlace& place;
    FA_DEVICE KeyPlace next() const { return place; }
  };
  using Stream = GatherStream<is_fp8(Config::kKvDType), SharedCursor>;
  using Keys = RowTile<kStepKeys, Config::kHeadDim>;
  using Values = ColumnTile<kStepKeys, Config::kHeadDimV>;
  using KeyFeed = Feed<Keys, kWaveSize, Stream>;
  using ValueFeed = Feed<Values, kWaveSize, Stream, /*kWide=*/true>;
  static constexpr int kPatchBytes = max_of(Keys::kBytes, Values::kBytes);

 public:
  static constexpr int kBlockBytes = kDecodeWaves * kPatchBytes;

  FA_DEVICE DecodeWave(const Problem& problem, const Segment& segment)
      : problem_(problem),
        segment_(segment),

        row_(min_of<int>(lane_column(), segment.rows - 1)),
        mask_(problem.window, segment.sequence),
        rules_(problem, mask_, segment.sequence.index, segment.head(row_), segment.query(row_),
               mask_.keys_of_all(segment.query(0), segment.queries())),
        softmax_(rules_.pending_scale()) {}

  FA_DEVICE void attend(auto widener, const ck_tile::mdiv& page_size, LdsBytes lds) {
    Interval keys = mask_.keys_of_any(segment_.query(0), segment_.queries());
    keys.end = min_of(keys.end, segment_.tiles.end * Config::kBlockK);
    const KeyWalk walk{keys, segment_.tiles.begin * Config::kBlockK + wave_index() * kStepKeys, Config::kBlockK};
    if (segment_.tiles.empty() || walk.first >= keys.end) return;

    const LdsBytes patch = lds + wave_index() * kPatchBytes;
    Fragment q[kKeyFragments];
    request_queries(q);
    KeyCursor cursor(problem_, page_size, segment_.sequence, walk);
    KeyPlace place = cursor.next();
    KeyFeed key_feed({{place}, problem_.k, segment_.head_k, problem_.head_dim});
    ValueFeed value_feed({{place}, problem_.v, segment_.head_k, problem_.head_dim_v});
    key_feed.start(patch);
    value_feed.start(patch);
    settle_queries(q);

    for (int key = walk.first; key < keys.end; key += walk.stride) {
      place = cursor.next();
      refill(key_feed, widener, patch);
      Accumulator scores{};
      read_ahead<kKeyFragments>([&](int index) FA_LAMBDA { return Keys::fragment(patch, 0, index); },
                                [&](int index, Fragment keys) FA_LAMBDA { mfma<kDType>(scores, keys, q[index]); });
      refill(value_feed, widener, patch);
      if (rules_.concern(key)) rules_.apply(scores, key);
      softmax_.admit(scores, largest(scores), out_);
      Weights<kDType> weights;
      unrolled<Weights<kDType>::kJobs>([&](auto job) FA_LAMBDA { weights.template work<job()>(scores, softmax_); });
      unrolled<Weights<kDType>::kLateSums>([&](int index) FA_LAMBDA { weights.add_late(index, softmax_); });
      read_ahead<2 * kOutTiles>(
          [&](int index) FA_LAMBDA { return Values::fragment(patch, index / kOutTiles, index % kOutTiles); },
          [&](int index, Fragment values)
              FA_LAMBDA { mfma<kDType>(out_[index % kOutTiles], values, weights.operands[index / kOutTiles]); });
    }
  }

  // A lane holds four runs of four channels in each tile of the output. Wave i adds up run i of all the waves.
  FA_DEVICE void finish(const Split& split, LdsBytes lds) const {
    using Run = Vector<float, 4>;
    const auto place = [&](int wave, int run)
                           FA_LAMBDA { return lds + wave * kPatchBytes + (run * kWaveSize + lane_index()) * 16; };
    const int wave = wave_index();

    lds_write(place(wave, 0), Run{softmax_.row_offset(), softmax_.row_sum()});
    lds_barrier();
    Run states[kDecodeWaves];
    float offset = -kInfinity, sum = 0.f, shares[kDecodeWaves];
    unrolled<kDecodeWaves>([&](int other) FA_LAMBDA {
      states[other] = lds_read<Run>(place(other, 0));
      offset = __builtin_fmaxf(offset, states[other].x);
    });
    unrolled<kDecodeWaves>([&](int other) FA_LAMBDA {
      shares[other] = fast_exp2(states[other].x - offset_for(offset));
      sum += shares[other] * states[other].y;
    });

    const bool live = lane_column() < static_cast<uint32_t>(segment_.rows);
    const RowTarget target =
        finish_row(problem_, split, segment_, row_, offset, sum, live && thread_index() < kMfmaRows);
    unrolled<kOutTiles>([&](int tile) FA_LAMBDA {
      lds_barrier();
      unrolled<4>([&](int run) FA_LAMBDA {
        const auto channel = [&](int index) FA_LAMBDA { return out_[tile][channel_slot(4 * run + index)]; };
        lds_write(place(wave, run), Run{channel(0), channel(1), channel(2), channel(3)});
      });
      lds_barrier();
      Run total{};
      unrolled<kDecodeWaves>([&](int other) FA_LAMBDA { total += shares[other] * lds_read<Run>(place(other, wave)); });
      // A row without keys is zero even if its neighbours saw a NaN.
      if (sum == 0.f) total = Run{};
      const int channel = ValueFeed::Copy::stored_channel(tile * 32 + 16 * lane_half() + 4 * wave);
      if (live && channel < problem_.head_dim_v) target.store<kDType>(channel, {{total.x, total.y, total.z, total.w}});
    });
    lds_barrier();
  }

 private:
  FA_DEVICE bool in_head(int fragment) const {
    return fragment * kMfmaDepth + 8 * static_cast<int>(lane_half()) < problem_.head_dim;
  }

  FA_DEVICE void request_queries(Fragment (&q)[kKeyFragments]) const {
    const Fragment* row = reinterpret_cast<const Fragment*>(segment_.row_in<uint16_t>(problem_.q, row_));
    unrolled<kKeyFragments>([&](int index) FA_LAMBDA { q[index] = row[in_head(index) ? 2 * index + lane_half() : 0]; });
    pin_order();
  }

  // This waits for Q, so it comes after the first requests for K and V.
  FA_DEVICE void settle_queries(Fragment (&q)[kKeyFragments]) const {
    unrolled<kKeyFragments>([&](int index) FA_LAMBDA {
      q[index] = in_head(index) ? q[index] : Fragment{};
      if constexpr (Config::kResidentBlocks == 1) keep_in_agprs(q[index]);
    });
  }

  // LDS serves a wave's accesses in order, so only the compiler has to be kept from mixing them. Four rows at a time
  // keep few addresses in registers.
  template <class Source>
  FA_DEVICE void refill(Source& feed, auto widener, LdsBytes patch) const {
    constexpr int kBatch = Source::kUnitsForFourRows;
    pin_order();
    unrolled<Source::Copy::kUnits / kBatch>([&](auto batch) FA_LAMBDA {
      feed.template locate<batch() * kBatch, kBatch>();
      pin_order();
      feed.template commit<batch() * kBatch, kBatch>(widener, patch);
      feed.template request<batch() * kBatch, kBatch>(patch);
      pin_order();
    });
    __builtin_amdgcn_wave_barrier();
  }

  const Problem& problem_;
  const Segment& segment_;

  int row_;  // rows past the segment repeat its last
  Mask mask_;
  ScoreRules<true> rules_;
  OnlineSoftmax<kDType> softmax_;
  Accumulator out_[kOutTiles] = {};
};

struct DecodeCall {
  Problem problem;
  Split split;
  ck_tile::mdiv page_size;
};

template <class Config>
__global__ __launch_bounds__(kDecodeThreads, Config::kResidentBlocks) void decode_kernel(DecodeCall) {
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  __shared__ __attribute__((aligned(256))) int64_t lds[DecodeWave<Config>::kBlockBytes / sizeof(int64_t)];
  static_assert(sizeof(StreamKSpace<kDecodeThreads>) <= sizeof(lds));
  auto& space = reinterpret_cast<StreamKSpace<kDecodeThreads>&>(lds);
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};

  space.measure(problem, split, kShape, thread_index(), []() FA_LAMBDA { lds_barrier(); });
  StreamKRange range(problem, split, kShape, __builtin_amdgcn_workgroup_id_x(), space);
  lds_barrier();
  for (Segment segment; range.next(problem, split, segment);) {
    DecodeWave<Config> wave(problem, segment);
    with_widener<Config>(problem.kv_dtype,
                         [&](auto widener) FA_LAMBDA { wave.attend(widener, page_size, (LdsBytes)lds); });
    wave.finish(split, (LdsBytes)lds);
  }
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_blocks(decode_kernel<Config>, "the decode kernel", split.blocks(problem), kDecodeThreads, launch,
                DecodeCall{problem, split, page_divisor(problem.geometry)});
}

}  // namespace fa::cdna
