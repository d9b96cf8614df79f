// The forward kernel: a persistent block of a producer warpgroup and two or three consumers.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm90/forward/load.cuh"
#include "nvidia/sm90/forward/mainloop.cuh"

namespace fa::sm90 {

template <class Config>
__global__ __launch_bounds__(ForwardStorage<Config>::kThreads,
                             1) void forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  using Storage = ForwardStorage<Config>;
  run_roles<Storage>([&](Storage& shared, int warp) { produce_forward(arguments, shared, warp); },
                     [&](Storage& shared, int warp) { ForwardConsumer<Config>(arguments, shared, warp).run(); });
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  using Storage = ForwardStorage<Config>;
  ForwardOrder order = forward_order(problem, ForwardTile::of<Config>(), 1, cache_share(launch), launch);
  if (batch_shares_bias(problem)) {
    order.tiles.across_batch = true;
    order.tiles.heads_together = ceil_div(order.tiles.heads_together, problem.group_size());
  }
  const int queries = min_of(order.packing.queries.value, Storage::kQPartRows);
  const CUtensorMap q = query_map(problem, problem.q, problem.head_dim, queries, Storage::kQPartRows / queries);
  ForwardArguments arguments{q,
                             {},
                             {},
                             {},
                             with_mask_plan<Config>(problem, Streams::kKeys, launch),
                             order,
                             counter_for(order, problem, launch)};
  if (Storage::kStagesOut) arguments.out = query_map(problem, problem.out, problem.head_dim_v, kWarpRows);
  if constexpr (has_any(Config::kFeatures, kCacheMask)) arguments.unchanged = search_mask(problem, launch);
  if constexpr (Storage::kStagesBias) arguments.bias = bias_source(problem, Config::kBlockQ, launch);
  if constexpr (!has_any(Config::kFeatures, kPages)) {
    // Masked instances load K in their own way.
    arguments.ragged_maps =
        problem.geometry.cu_seqlens_k && problem.geometry.rows_k > 0 && !has_any(Config::kFeatures, kTileMask | kBias);
    const auto map = arguments.ragged_maps ? ragged_key_map : key_map;
    arguments.k = map(problem, problem.k, problem.head_dim, Config::kBlockK);
    arguments.v = map(problem, problem.v, problem.head_dim_v, Config::kBlockK);
  } else if (const int rows = page_box_rows(problem.geometry, Config::kBlockK); rows > 0) {
    arguments.k = page_map(problem, problem.k, problem.head_dim, rows);
    arguments.v = page_map(problem, problem.v, problem.head_dim_v, rows);
    arguments.page_box_rows = rows;
  }
  // The kernel sets itself up while the work list is being written.
  const Grid grid{min_of<int64_t>(checked_grid(order.count(), 1), launch.multiprocessors), order.tiles.list != nullptr};
  launch_kernel<forward_kernel<Config>, Storage::kThreads, sizeof(Storage)>("the forward kernel", grid, launch,
                                                                            arguments);
  merge_split_items(problem, order, launch);
}

}  // namespace fa::sm90
