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
  run_roles<Storage>(
      [&](Storage& shared, int warp) { produce_forward(arguments, shared, warp); },
      [&](Storage& shared, int warp) { ForwardConsumer<Config>(arguments.problem, shared, warp).run(); });
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  using Storage = ForwardStorage<Config>;
  const WorkOrder order = query_tile_order(problem, Config::kBlockQ, cache_share(launch));
  const Schedule schedule = schedule_of(order, problem, launch);
  ForwardArguments arguments{
      query_map(problem, problem.q, problem.head_dim, Config::kBlockQ), {}, {}, problem, schedule};
  if constexpr (!Config::kPaged) {
    arguments.k = key_map(problem, problem.k, problem.head_dim, Config::kBlockK);
    arguments.v = key_map(problem, problem.v, problem.head_dim_v, Config::kBlockK);
  }
  launch_kernel<forward_kernel<Config>, Storage::kThreads, sizeof(Storage)>(
      "the forward kernel", arguments.schedule.blocks(launch), launch, arguments);
}

}  // namespace fa::sm90
