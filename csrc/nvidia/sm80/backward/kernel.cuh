// The backward pass: one block for each tile of keys of each KV head.
#pragma once

#include <type_traits>

#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/backward/mainloop_pairs.cuh"
#include "nvidia/sm80/backward/mainloop_teams.cuh"

namespace fa::sm80 {

template <class Config>
using Backward = std::conditional_t<Config::kPaired, PairBackward<Config>, TeamBackward<Config>>;

template <class Config>
__global__ __launch_bounds__(Config::kWarps* kWarpSize,
                             Config::kResidentBlocks) void backward_kernel(const __grid_constant__ Problem problem,
                                                                           const __grid_constant__ Gradients gradients,
                                                                           const __grid_constant__ DqSums<Config> sums,
                                                                           const __grid_constant__ WorkOrder order) {
  extern __shared__ __align__(128) char shared[];
  const WorkItem item = order.locate(problem, blockIdx.x);
  if (item.live) Backward<Config>({problem, gradients, sums, item}, shared).run();
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  using Kernel = Backward<Config>;
  static_assert(Kernel::kSharedBytes + kAsideBytes <= Config::kSharedLimit);
  const WorkOrder order = key_tile_order(problem, Config::kBlockK, launch.l2_bytes / 2);
  const auto sums = gradients.deterministic ? DqSums<Config>{} : DqSums<Config>::cleared(problem, launch);
  launch_kernel<backward_kernel<Config>, Config::kWarps * kWarpSize, Kernel::kSharedBytes>(
      "the backward kernel", order.count(), launch, with_mask_plan<Config>(problem, Streams::kQueries, launch),
      gradients, sums, order);
  if (sums.data) launch_round_dq(problem, gradients.dq, sums, launch);
}

}  // namespace fa::sm80
