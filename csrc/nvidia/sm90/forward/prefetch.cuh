// Memory would idle while the work list is being written. So the consumers of a paged call guess the block's first
// item, and fetch its first keys and values into L2. The guess is right if the requests are equally long.
#pragma once

#include "nvidia/sm90/forward/config.cuh"

namespace fa::sm90 {

// Into how many parts the first items' keys would be split.
inline int likely_parts(const Problem& problem, const ForwardOrder& order, const ForwardTile& tile,
                        const Launch& launch) {
  const Workload load = expected_workload(problem, order.packing, tile.block_k);
  const KeySplit split = choose_split(load, load.items, split_limits(tile, launch.multiprocessors, launch.num_splits));
  return split.items == load.items ? split.parts : 1;
}

// Each warp of a warpgroup takes K or V of one of two tiles, and each lane looks up one box.
template <class Storage>
FA_DEVICE void prefetch_likely_keys(const ForwardArguments& arguments, int warp) {
  constexpr int kBlockK = Storage::KTile::kRows;
  const Problem& problem = arguments.problem;
  const Geometry& geometry = problem.geometry;
  const int number = blockIdx.x / problem.heads_k, head = blockIdx.x % problem.heads_k;
  const int part = number / geometry.batch, box_rows = arguments.page_box_rows;
  if (part >= arguments.likely_parts) return;
  const Sequence sequence = locate_sequence(geometry, number % geometry.batch);
  if (left_to_decode(problem, sequence.index, sequence)) return;

  const Interval seen = Mask(problem.window, sequence).keys_of_any(0, sequence.len_q), tiles = seen.tiles(kBlockK);
  const int end = min(tiles.begin + (part + 1) * ceil_div(tiles.size(), arguments.likely_parts), tiles.end);
  const int key = (end - 1 - warp / 2) * kBlockK + lane_index() * box_rows;
  const bool live = seen.contains(key);
  const KeyPlace place = live ? locate_paged_key(geometry, sequence, key) : KeyPlace{0, geometry.page_size};
#pragma unroll 1
  for (int box = 0; box * box_rows < kBlockK; ++box) {
    const Origin origin{__shfl_sync(kAllLanes, place.row, box), head, __shfl_sync(kAllLanes, place.batch, box)};
    if (origin.row == geometry.page_size || !elected()) continue;
    if (warp % 2 == 0) prefetch_tile<typename Storage::KTile>(arguments.k, origin);
    if (warp % 2 == 1) prefetch_tile<typename Storage::VTile>(arguments.v, origin);
  }
}

}  // namespace fa::sm90
