// The wide backward pass: a kernel whose blocks each hold a tile of keys, and then one whose blocks hold queries.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/wide/backward/mainloop.cuh"

namespace fa::sm80::wide {

template <class Config, bool kKeysResident>
__global__ __launch_bounds__(kThreads, 1) void backward_kernel(const __grid_constant__ Problem problem,
                                                               const __grid_constant__ Gradients gradients,
                                                               const __grid_constant__ WorkOrder order) {
  extern __shared__ __align__(128) char shared[];
  const WorkItem work = order.locate(problem, blockIdx.x);
  if (!work.live) return;
  const auto& item =
      set_aside(GradientItem<Config::kFeatures, kStreamedRows>::of(problem, work, kResidentRows, kKeysResident));
  run_backward_pass<Config, kKeysResident>(problem, gradients, item, *reinterpret_cast<BackwardMemory*>(shared));
}

template <class Config, bool kKeysResident>
void launch_pass(Problem problem, const Gradients& gradients, const Launch& launch) {
  const MaskTiling tiling{kKeysResident ? Streams::kQueries : Streams::kKeys, kResidentRows, kStreamedRows,
                          kKeysResident ? problem.group_size() : 1};
  problem.mask_plan = plan_mask(problem, tiling, launch);
  const WorkOrder order =
      (kKeysResident ? key_tile_order : query_tile_order)(problem, kResidentRows, launch.l2_bytes / 2);
  launch_kernel<backward_kernel<Config, kKeysResident>, kThreads, sizeof(BackwardMemory)>(
      "the backward kernel", order.count(), launch, problem, gradients, order);
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  launch_pass<Config, true>(problem, gradients, launch);
  launch_pass<Config, false>(problem, gradients, launch);
}

}  // namespace fa::sm80::wide
