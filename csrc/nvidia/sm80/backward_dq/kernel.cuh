// dQ alone, for the deterministic backward pass: a block keeps its queries, so nothing is summed across blocks.
#pragma once

#include "core/schedule/work_order.h"
#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/backward_dq/mainloop.cuh"

namespace fa::sm80 {

template <class Config>
__global__ __launch_bounds__(QueryGradient<Config>::kThreads, Config::kResidentBlocks) void backward_dq_kernel(
    const __grid_constant__ Problem problem, const __grid_constant__ Gradients gradients,
    const __grid_constant__ WorkOrder order) {
  extern __shared__ __align__(128) char shared[];
  const WorkItem item = order.locate(problem, blockIdx.x);
  if (!item.live) return;
  QueryGradient<Config>{problem, gradients, item.sequence, item.head, item.tile * Config::kBlockQ}.run(
      shared_address(shared));
}

template <class Config>
void launch_backward_dq(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  using Kernel = QueryGradient<Config>;
  static_assert(Kernel::kSharedBytes + kAsideBytes <= Config::kSharedLimit);
  const WorkOrder order = query_tile_order(problem, Config::kBlockQ, launch.l2_bytes / 2);
  launch_kernel<backward_dq_kernel<Config>, Kernel::kThreads, Kernel::kSharedBytes>(
      "the dq kernel", order.count(), launch, with_mask_plan<Config>(problem, Streams::kKeys, launch), gradients,
      order);
}

}  // namespace fa::sm80
