// The backward kernel's steps under a boolean mask.
//
// The key tiles that add to a query tile's dQ are then those of its own list. That list and theirs come from the same
// cells and the same Mask, so they name the same pairs of tiles, and the waits of dq_accumulator.cuh still end.
#pragma once

#include "nvidia/sm90/backward/dq_accumulator.cuh"
#include "nvidia/sm90/listed_steps.cuh"

namespace fa::sm90 {

// The warp that streams describes each step here, for the consumers and the writers of dQ. No slot is released: the
// stream is at most three stages and one step ahead of the consumers, and a writer at most one step behind them.
struct StepRing {
  static constexpr int kSlots = 8;

  ListedStep steps[kSlots][2];
  Barrier published[kSlots];

  FA_DEVICE void init() {
    for (Barrier& barrier : published) barrier.init(1);
  }
  FA_DEVICE const ListedStep& wait_for(uint32_t number, int group) {
    published[number % kSlots].wait(number / kSlots % 2);
    return steps[number % kSlots][group];
  }
};

// `key_lists` has, for each query tile, the key tiles that it sees.
template <int kQueries, int kKeys>
FA_DEVICE DqTurn listed_turn(const Problem& problem, const TileLists& key_lists, const WorkTile& work, int head,
                             int first_query) {
  const Interval tiles = Mask(problem.window, work.sequence).keys_of_any(first_query, kQueries).tiles(kKeys);
  const int tile = static_cast<uint32_t>(work.first_row) / kKeys;
  if (!key_lists.data) return DqTurn::of(tile - tiles.begin, tile + 1 == tiles.end);
  const int32_t* before = key_lists.of(work.sequence.index, head, static_cast<uint32_t>(first_query) / kQueries);
  return DqTurn::of(before[tile] - before[tiles.begin], before[tile] + 1 == before[tiles.end]);
}

}  // namespace fa::sm90
