// The forward kernel: one block for each tile of queries of each head.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/forward/mainloop.cuh"

namespace fa::sm80 {

template <class Config>
__global__ __launch_bounds__(Forward<Config>::kThreads,
                             Config::kResidentBlocks) void forward_kernel(const __grid_constant__ Problem problem,
                                                                          const __grid_constant__ WorkOrder order) {
  extern __shared__ __align__(128) char shared[];
  const WorkItem item = order.locate(problem, blockIdx.x);
  if (item.live) Forward<Config>(problem, item).run(shared_address(shared), item);
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  using Kernel = Forward<Config>;
  static_assert(Kernel::kSharedBytes + kAsideBytes <= Config::kSharedLimit);
  const WorkOrder order = query_tile_order(problem, Config::kBlockQ, launch.l2_bytes / 2);
  launch_kernel<forward_kernel<Config>, Kernel::kThreads, Kernel::kSharedBytes>(
      "the forward kernel", order.count(), launch, with_mask_plan<Config>(problem, Streams::kKeys, launch), order);
}

}  // namespace fa::sm80
