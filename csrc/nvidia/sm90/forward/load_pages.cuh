// One warp loads a tile of K or V from a paged cache.
//
// Only keys that the item sees are read, and the others become zeros. A server gives the pages before a window to other
// requests, and a P of 0 would not silence a NaN there.
#pragma once

#include <numeric>

#include "nvidia/sm90/tma.cuh"

namespace fa::sm90 {

// The most rows that always lie in one page and in one tile. A box must start where the swizzle does, at a multiple of
// 8 rows; if there is no such size, this gives 0.
inline int page_box_rows(const Geometry& geometry, int block_k) {
  const int rows = std::gcd(geometry.page_size, block_k);
  return rows % 8 == 0 && !geometry.leftpad_k && geometry.rows_k > 0 ? rows : 0;
}

inline CUtensorMap page_map(const Problem& problem, const Strided& tensor, int channels, int box_rows) {
  const Geometry& geometry = problem.geometry;
  return make_tensor_map(tensor, 2, {channels, geometry.page_size, problem.heads_k, geometry.entries_k}, box_rows);
}

struct PagedKeys {
  const Geometry& geometry;
  const Sequence& sequence;
  Interval seen;
  int head;

  // By TMA, a box at a time. Each lane looks up the page of one box, while the stage is still in use.
  template <class Tile, int kStages>
  FA_DEVICE void load_boxes(Tile& tile, Pipeline<kStages>& pipeline, const PipelineState<kStages>& state,
                            const CUtensorMap& map, int box_rows, int first_key) const {
    static_assert(Tile::kRows <= 8 * kWarpSize);
    const int own_row = lane_index() * box_rows, key = first_key + own_row;
    const bool live = own_row < Tile::kRows && key < seen.end && key + box_rows > seen.begin;
    // Past a page's end, the map gives zeros.
    const KeyPlace place = live ? locate_paged_key(geometry, sequence, key) : KeyPlace{0, geometry.page_size};
    Barrier& full = pipeline.producer_acquire(state);
    if (elected()) full.arrive_expecting(Tile::kBytes);
#pragma unroll 1
    for (int row = 0, box = 0; row < Tile::kRows; row += box_rows, ++box) {
      const Origin origin{__shfl_sync(kAllLanes, place.row, box), head, __shfl_sync(kAllLanes, place.batch, box)};
      if (elected()) load_tile(tile, map, origin, full, row);
    }
  }

  // By cp.async, row by row, for pages of any size. Eight lanes copy a row. A tile's copies land while the next tile's
  // pages are looked up, so it is announced by the next call, unless it is its item's last.
  template <class Tile, int kStages>
  FA_DEVICE void gather(Tile& tile, Pipeline<kStages>& pipeline, const PipelineState<kStages>& state,
                        const Strided& tensor, int channels, int first_key, bool first, bool last) const {
    constexpr int kRounds = ceil_div(Tile::kRows, kWarpSize);
    int64_t offsets[kRounds];  // -1 for a key that is not seen
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      // Every lane looks a key up, so that no branch keeps the rounds' loads apart.
      const int key = first_key + round * kWarpSize + lane_index();
      const KeyPlace place =
          seen.empty() ? KeyPlace{} : locate_paged_key(geometry, sequence, clamp_to(key, seen.begin, seen.end - 1));
      offsets[round] = seen.contains(key) ? tensor.offset(place.batch, place.row, head) : -1;
    }
    if (!first) announce(pipeline.full[(state.stage + kStages - 1) % kStages]);
    Barrier& full = pipeline.producer_acquire(state);
    const int chunk = lane_index() % 8;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll 4
      for (int rows = round * kWarpSize; rows < min_of((round + 1) * kWarpSize, Tile::kRows); rows += 4) {
        const int row = rows + lane_index() / 8;
        const int64_t offset = __shfl_sync(kAllLanes, offsets[round], row);
        const auto* source = static_cast<const uint16_t*>(tensor.data) + offset + 8 * chunk;
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          copy_async(tile.address(panel) + swizzled_offset(row, chunk), source + panel * kPanelChannels,
                     offset >= 0 && panel * kPanelChannels + 8 * chunk < channels);
        }
      }
    }
    commit_copies();
    if (last) announce(full);
  }

 private:
  FA_DEVICE static void announce(Barrier& full) {
    wait_for_copies<0>();
    fence_for_async_readers();
    __syncwarp();
    full.arrive_as_warp();
  }
};

}  // namespace fa::sm90
