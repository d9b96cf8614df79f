// Finds an item's tiles of keys in the cache, and the quickest way to copy each.
#pragma once

#include "nvidia/sm90/wide/forward/config.cuh"

namespace fa::sm90::wide {

FA_DEVICE void prefetch_box(const CUtensorMap& map, int channel, const Origin& origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(channel),
               "r"(origin.row), "r"(origin.head), "r"(origin.entry)
               : "memory");
}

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

  // Calls load(the tile's Boxes, WholeRows or Rows).
  template <class Load>
  FA_DEVICE void with_place(const Entries& entries, Load load) const {
    const int first = entries.first_key;
    const auto origin = [&](int row, int round) {
      const KeyPlace stated{entries.own[round], arguments_.entry_rows.remainder(begin_ + first + row)};
      const KeyPlace place = bounded_place(geometry_, stated);
      return Origin{place.row, head_, place.batch};
    };
    if constexpr (kTakesBoxes) {
      const bool read_once = has_any(Config::kFeatures, kLatent) && !arguments_.shares_keys;
      if (in_boxes(first)) {
        return load(Boxes{arguments_.box_rows, origin(lane_index() * arguments_.box_rows, 0),
                          read_once ? kEvictFirst : kEvictNormally});
      }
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

  // While the GEMMs set the pace, a slot of the second half is free for less time than a load from memory takes.
  FA_DEVICE void prefetch(const Entries& entries, int warp) const {
    if (!in_boxes(entries.first_key)) return;
    with_place(entries, [&](const auto& place) {
      if constexpr (std::is_same_v<decltype(place), const Boxes&>) {
        if (lane_index() * place.rows < kRows)
          prefetch_box(arguments_.v, kHalfChannels + warp * kPanelChannels, place.own);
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

}  // namespace fa::sm90::wide
