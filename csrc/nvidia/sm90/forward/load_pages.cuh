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
    const auto load = [&](int box, int rows) {
      const Origin origin{__shfl_sync(kAllLanes, place.row, box), head, __shfl_sync(kAllLanes, place.batch, box)};
      if (elected()) load_tile(tile, map, origin, full, box * rows);
    };
    // Pages of 16 are the commonest small ones, and a loop would start their last boxes too late.
    if (box_rows == 16) {
#pragma unroll
      for (int box = 0; box < Tile::kRows / 16; ++box) load(box, 16);
    } else {
#pragma unroll 1
      for (int box = 0; box * box_rows < Tile::kRows; ++box) load(box, box_rows);
    }
  }

  // By cp.async, row by row, for pages of any size. Eight lanes copy a row.
  template <class Tile, int kStages>
  FA_DEVICE void gather(Tile& tile, Pipeline<kStages>& pipeline, const PipelineState<kStages>& state,
                        const Strided& tensor, int channels, int first_key) const {
    constexpr int kRounds = ceil_div(Tile::kRows, kWarpSize);
    int64_t offsets[kRounds];  // -1 for a key that is not seen
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = first_key + round * kWarpSize + lane_index();
      const KeyPlace place = seen.contains(key) ? locate_paged_key(geometry, sequence, key) : KeyPlace{};
      offsets[round] = seen.contains(key) ? tensor.offset(place.batch, place.row, head) : -1;
    }
    Barrier& full = pipeline.producer_acquire(state);
    const int chunk = lane_index() % 8;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll 2
      for (int first = round * kWarpSize; first < min_of((round + 1) * kWarpSize, Tile::kRows); first += 4) {
        const int row = first + lane_index() / 8;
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
    wait_for_copies<0>();
    fence_for_async_readers();
    __syncwarp();
    full.arrive_as_warp();
  }
};

}  // namespace fa::sm90
