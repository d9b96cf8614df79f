// The wide forward kernel's producer: its first warp makes the items, and all four warps load them.
#pragma once

#include "nvidia/sm90/wide/forward/key_finder.cuh"

namespace fa::sm90::wide {

template <class Config>
class ForwardProducer {
  using Storage = ForwardStorage<Config>;
  using Item = WideItem<Config>;
  static constexpr DType kDType = Config::kDType, kKvDType = Config::kKvDType;
  static constexpr bool kIsLatent = Storage::kIsLatent;

 public:
  FA_DEVICE ForwardProducer(const ForwardArguments& arguments, Storage& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        ring_(shared.ring, shared.signals, warp),
        warp_(warp) {}

  // The first warp calls next(item) to fill in the block's next item.
  template <class Next>
  FA_DEVICE void run(Next next) {
    const auto make_item = [&](const PipelineState<Storage::kItems>& state) {
      if (warp_ != 0) return;
      Barrier& published = shared_.item_pipeline.producer_acquire(state);
      next(shared_.items[state.stage]);
      __syncwarp();
      published.arrive_as_warp();
    };
    shared_.for_each_item(make_item, [&](const Item& item) { load(item); });
  }

 private:
  FA_DEVICE void load(const Item& item) {
    const auto walk = uniform_copy(item.walk);
    if (walk.empty()) return;
    const Segment& segment = item.segment;
    load_for_scores<kDType>(problem_.q, problem_.qv, Rows::of({0, segment.rows}, [&](int row, int) {
                              return query_origin(segment.sequence, segment.query(row), segment.head(row));
                            }));

    const KeyFinder<Config> finder(arguments_, item);
    const auto load_keys = [&](const auto& place)
                               FA_INLINE_LAMBDA { load_for_scores<kKvDType>(problem_.k, problem_.v, place); };
    const auto load_values = [&](const auto& place) FA_INLINE_LAMBDA {
      ring_.template load_for_sums<kKvDType>({problem_.v, arguments_.v, problem_.head_dim_v}, place);
    };
    if constexpr (kIsLatent) {
      auto next = finder.look_up(walk.first_row(0));
#pragma unroll 1
      for (int step = 0; step < walk.steps(); ++step) {
        const auto keys = next;
        next = finder.look_up(walk.first_row(step + 1));
        finder.with_place(keys, load_keys);
        if (arguments_.shares_keys && step + 1 < walk.steps()) finder.prefetch(next, warp_);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step <= walk.steps(); ++step) {
        if (step < walk.steps()) finder.with_place(finder.look_up(walk.first_row(step)), load_keys);
        if (step > 0) finder.with_place(finder.look_up(walk.first_row(step - 1)), load_values);
      }
    }
    if constexpr (is_fp8(kKvDType)) ring_.template flush<kKvDType>();
  }

  // `own` is q or k, and `latent` is qv or v.
  template <DType kStored, class Place>
  FA_DEVICE void load_for_scores(const Strided& own, const Strided& latent, const Place& place) {
    const Source source{own, arguments_.k, problem_.head_dim}, latent_source{latent, arguments_.v, problem_.head_dim_v};
    const Tail tail{shared_.panels, &source, kIsLatent ? 0 : kMaxHeadDim, Storage::uses_tail(problem_)};
    ring_.template load_for_scores<kStored>(kIsLatent ? latent_source : source, place, tail);
  }

  const ForwardArguments& arguments_;
  const Problem& problem_;
  Storage& shared_;
  Producer<typename Storage::Ring> ring_;
  const int warp_;
};

}  // namespace fa::sm90::wide
