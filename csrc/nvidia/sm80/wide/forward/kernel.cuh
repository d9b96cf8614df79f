// The wide forward kernel: a block for each tile of queries of one head.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/wide/forward/mainloop.cuh"

namespace fa::sm80::wide {

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void forward_kernel(const __grid_constant__ Problem problem,
                                                              const __grid_constant__ WorkOrder order) {
  using Kernel = Forward<Config>;
  extern __shared__ __align__(128) char shared[];
  const WorkItem work = order.locate(problem, blockIdx.x);
  if (!work.live) return;
  const auto& item = set_aside(Kernel::Item::of_one_head(problem, work, kResidentRows));
  Kernel(problem, item, *reinterpret_cast<typename Kernel::Memory*>(shared)).run({});
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const WorkOrder order = query_tile_order(problem, kResidentRows, launch.l2_bytes / 2);
  launch_kernel<forward_kernel<Config>, kThreads, sizeof(typename Forward<Config>::Memory)>(
      "the forward kernel", order.count(), launch, with_mask_plan<Config>(problem, Streams::kKeys, launch), order);
}

}  // namespace fa::sm80::wide
