// The wide forward kernel's producer: its first warp makes the items, and all four warps load them.
#pragma once

#include "nvidia/sm90/wide/forward/config.cuh"

namespace fa::sm90::wide {

FA_DEVICE void prefetch_box(const CUtensorMap& map, int channel, const Origin& origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(channel),
               "r"(origin.row), "r"(origin.head), "r"(origin.entry)
               : "memory");
}

FA_DEVICE void prefetch_bytes(const void* first, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes) : "memory");
}

// Finds an item's tiles of keys in the cache.
template <class Config>
class KeyFinder {
  static constexpr int kBytes = element_bytes(Config::kKvDType);
  static constexpr bool kTakesBoxes = kBytes == 2;

 public:
  // The entries of the cache that hold a lane's rows of one tile, or its box. Page numbers are not yet bounded.
  struct Entries {
    int first_key;
    int own[Rows::kRounds];
  };

  template <class Item>
  FA_DEVICE KeyFinder(const ForwardArguments& arguments, const Item& item)
      : arguments_(arguments),
        geometry_(arguments.problem.geometry),
        seen_(uniform_copy(item.seen)),
        head_(uniform(item.head_k)),
        begin_(uniform(item.segment.sequence.begin_k)),
        entry_(uniform(geometry_.block_table ? item.segment.sequence.index : item.segment.sequence.batch_k)) {}

  // This does not wait for the page numbers, and takes any tile.
  FA_DEVICE Entries look_up(int first_key) const {
    Entries entries{first_key, {entry_, entry_, entry_, entry_}};
    if (!geometry_.block_table) return entries;
    const int32_t* pages = geometry_.block_table + entry_ * geometry_.block_table_stride;
    const auto page_of = [&](int row) {
      return pages[arguments_.entry_rows.quotient(min_of(begin_ + first_key + row, geometry_.rows_k - 1))];
    };
    if (in_boxes(first_key)) {
      entries.own[0] = page_of(lane_index() * arguments_.box_rows);
    } else {
      const int thread = fresh_thread_index();
#pragma unroll
      for (int round = 0; round < Rows::kRounds; ++round) entries.own[round] = page_of(Rows::row_of(thread, round));
    }
    return entries;
  }

  // Calls load(the tile's Boxes or Rows).
  template <class Load>
  FA_DEVICE void with_place(const Entries& entries, Load load) const {
    const int first = entries.first_key;
    const auto origin = [&](int row, int round) {
      const KeyPlace stated{entries.own[round], arguments_.entry_rows.remainder(begin_ + first + row)};
      const KeyPlace place = bounded_place(geometry_, stated);
      return Origin{place.row, head_, place.batch};
    };
    if constexpr (kTakesBoxes) {
      if (in_boxes(first)) return load(Boxes{arguments_.box_rows, origin(lane_index() * arguments_.box_rows, 0)});
    }
    if constexpr (has_any(Config::kFeatures, kLatent)) {
      if (arguments_.row_bytes && seen_.covers(first, kRows)) {
        WholeRows rows{{fresh_thread_index()}};
#pragma unroll
        for (int round = 0; round < Rows::kRounds; ++round) {
          rows.own[round] = address_of(origin(Rows::row_of(rows.thread, round), round)) + (rows.thread & 7) * 16;
        }
        return load(rows);
      }
    }
    load(Rows::of({seen_.begin - first, seen_.end - first}, origin));
  }

  // A slot is free for less time than a load from memory takes, so a tile should already be in L2. One warp calls this.
  FA_DEVICE void prefetch(int first_key, int warp) const {
    if (kTakesBoxes && !in_boxes(first_key)) return;
    if (kTakesBoxes && Config::kPrefetches == 1 &&
        (warp != 3 || arguments_.row_bytes == 0 || arguments_.row_bytes > kMaxMlaHeadDim * kBytes))
      return;
    with_place(look_up(first_key), [&](const auto& place) {
      if constexpr (!kTakesBoxes && std::is_same_v<decltype(place), const WholeRows&>) {
#pragma unroll
        for (const char* chunk : place.own) prefetch_into_l2(chunk + (place.thread & 7) * 48);
      }
      if constexpr (std::is_same_v<decltype(place), const Boxes&>) {
        if (lane_index() * place.rows >= kRows) return;
        if (Config::kPrefetches == 1) return prefetch_bytes(address_of(place.own), place.rows * arguments_.row_bytes);
        prefetch_box(arguments_.v, warp * kPanelChannels, place.own);
        prefetch_box(arguments_.v, kHalfChannels + warp * kPanelChannels, place.own);
        if (warp == 3 && arguments_.problem.head_dim > 0) prefetch_box(arguments_.k, 0, place.own);
      }
    });
  }

 private:
  FA_DEVICE const char* address_of(const Origin& origin) const {
    const Strided& v = arguments_.problem.v;
    const char* head = static_cast<const char*>(v.data) + head_ * v.head_stride * kBytes;
    return head + uint64_t{static_cast<uint32_t>(origin.entry)} * arguments_.entry_bytes +
           uint64_t{static_cast<uint32_t>(origin.row)} * arguments_.row_bytes;
  }
  FA_DEVICE bool in_boxes(int first_key) const {
    return kTakesBoxes && arguments_.box_rows && seen_.covers(first_key, kRows);
  }

  const ForwardArguments& arguments_;
  const Geometry& geometry_;
  const Interval seen_;
  const int head_, begin_, entry_;  // with pages, `entry_` is a row of the table
};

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
        if (Config::kPrefetches && step + Config::kAhead < walk.steps())
          finder.prefetch(walk.first_row(step + Config::kAhead), warp_);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step <= walk.steps(); ++step) {
        if (step < walk.steps()) finder.with_place(finder.look_up(walk.first_row(step)), load_keys);
        if (step > 0) finder.with_place(finder.look_up(walk.first_row(step - 1)), load_values);
      }
    }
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
  Producer<Storage::kOperand, typename Storage::Ring> ring_;
  const int warp_;
};

}  // namespace fa::sm90::wide
