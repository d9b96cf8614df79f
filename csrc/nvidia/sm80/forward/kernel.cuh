// The forward kernel: one block for each work item.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/forward/mainloop.cuh"

namespace fa::sm80 {

template <class Config>
__global__ __launch_bounds__(Forward<Config>::kThreads,
                             Config::kResidentBlocks) void forward_kernel(const __grid_constant__ Problem problem,
                                                                          const __grid_constant__ ForwardOrder order) {
  extern __shared__ __align__(128) char shared[];
  const ForwardItem item = order.locate(problem, blockIdx.x);
  if (item.live) Forward<Config>(problem, order, item).run(shared_address(shared), item);
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  using Kernel = Forward<Config>;
  static_assert(Kernel::kSharedBytes + kAsideBytes <= Config::kSharedLimit);
  const ForwardOrder order =
      forward_order(problem, ForwardTile::of<Config>(), Config::kResidentBlocks, launch.l2_bytes / 2, launch);
  launch_kernel<forward_kernel<Config>, Kernel::kThreads, Kernel::kSharedBytes>(
      "the forward kernel", order.count(), launch, with_mask_plan<Config>(problem, Streams::kKeys, launch), order);
  merge_split_items(problem, order, launch);
}

}  // namespace fa::sm80
