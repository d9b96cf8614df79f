// The forward pass of wide heads and MLA, for one item. Two buffers are refilled alternately, each while the other is
// in use: with K and V, or with the tiles of a latent cache, which serve as both.
#pragma once

#include "nvidia/common/packed_scores.cuh"
#include "nvidia/sm80/wide/load.cuh"

namespace fa::sm80::wide {

template <class Config>
class Forward {
  static_assert(Config::kBlockQ == kResidentRows);
  static constexpr DType kDType = Config::kDType;
  static constexpr bool kIsLatent = has_any(Config::kFeatures, kLatent);
  static constexpr bool kHasTail = kIsLatent || Config::kHeadDim > kMaxHeadDim;
  static constexpr int kBlocks = Config::kBlockK / 8;
  using Copies = RowCopies<Config::kBlockK, kHasTail ? kMaxMlaHeadDim : kMaxHeadDim, Config::kKvDType, kDType>;
  using Tile = typename Copies::Tile;

 public:
  using Item = PackedItem<Config::kFeatures, Config::kBlockK>;

  struct Memory {
    alignas(128) char buffers[2][Tile::kBytes];
    ScoreExchange<kBlocks> exchange;
  };

  FA_DEVICE Forward(const Problem& problem, const Item& item, Memory& memory)
      : problem_(problem), item_(item), memory_(memory) {}

  FA_DEVICE void run(const Split& split) {
    const Segment& segment = item_.segment;
    const int steps = item_.walk.steps();
    KeyPlace place = look_up(0);
    if (steps > 0) start_keys(0, place);
    ResidentQuarter<kDType, kHasTail> q;
    unrolled<2>([&](int half) {
      const int row = min_of(own_first_row() + lane_row(half), segment.rows - 1);
      q.load(half, parts_of(segment.row_in<uint16_t>(problem_.q, row), segment.row_in<uint16_t>(problem_.qv, row)));
    });
    PackedSoftmax<Config::kFeatures, kBlocks> softmax(problem_, segment, own_first_row());
    QuarterSums<kDType> out;
    const bool live = own_first_row() < segment.rows;

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // Wait for K, and load into the other buffer.
      const int own = kIsLatent ? step % 2 : 0;
      const KeyPlace next = look_up(step + 1);
      Copies::finish(buffer(own));
      if (!kIsLatent) {
        Copies::start(buffer(1), {row_of(problem_.v, place), nullptr, place.row < 0 ? 0 : problem_.head_dim_v, 0});
      } else if (step + 1 < steps) {
        start_keys(1 - own, next);
      }
      // S = Q K^T, and P.
      Accumulator scores[1][kBlocks] = {};
      if (live) {
        q.multiply(scores, buffer(own));
        memory_.exchange.add_up(scores[0]);
        float rescale[2];
        softmax.step(scores[0], item_.walk.first_row(step), item_.walk.partial(step), rescale);
        rarely(__any_sync(kAllLanes, rescale[0] != 1.f || rescale[1] != 1.f), [&] {
          for_each_value<kQuarterChannels / 8>(
              [&](int block, int index) { out.sums[0][block].value[index] *= rescale[index / 2]; });
        });
      }
      // O += P V.
      if (!kIsLatent) {
        Copies::finish(buffer(1));
        if (step + 1 < steps) start_keys(0, next);
      }
      if (live) out.add(scores, buffer(kIsLatent ? own : 1));
      place = next;
    }

    unrolled<2>([&](int half) {
      const RowTarget target = softmax.finish(split, half, own_quarter() == 0 && lane_column() == 0);
      const int channels = target.data ? problem_.head_dim_v : 0;
      if (segment.slot >= 0) return out.store(half, static_cast<float*>(target.data), channels);
      out.store(half, static_cast<uint16_t*>(target.data), channels, target.scale);
    });
  }

 private:
  using Stored = std::conditional_t<is_fp8(Config::kKvDType), uint8_t, uint16_t>;

  FA_DEVICE Tile buffer(int which) const { return {shared_address(memory_.buffers[which])}; }

  // Of the key that this thread copies. One that no row sees has row -1, and arrives as zeros.
  FA_DEVICE KeyPlace look_up(int step) const {
    const int key = item_.walk.first_row(step) + Copies::own_row();
    return item_.seen.contains(key) ? locate_key(problem_.geometry, item_.segment.sequence, key) : KeyPlace{0, -1};
  }
  FA_DEVICE const Stored* row_of(const Strided& tensor, KeyPlace place) const {
    return tensor.at<Stored>(place.batch, place.row, item_.head_k);
  }

  // `own` is a row of q or k, and `latent` one of qv or v.
  template <class Element>
  FA_DEVICE RowParts parts_of(const Element* own, const Element* latent) const {
    if (kIsLatent) return {latent, own, problem_.head_dim_v, problem_.head_dim};
    return {own, own + kMaxHeadDim, problem_.head_dim, problem_.head_dim - kMaxHeadDim};
  }

  FA_DEVICE void start_keys(int which, KeyPlace place) const {
    RowParts parts = parts_of(row_of(problem_.k, place), row_of(problem_.v, place));
    if (place.row < 0) parts.main_channels = parts.tail_channels = 0;
    Copies::start(buffer(which), parts);
  }

  const Problem& problem_;
  const Item& item_;
  Memory& memory_;
};

}  // namespace fa::sm80::wide
