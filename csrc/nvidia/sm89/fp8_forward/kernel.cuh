// The forward kernel below 16 bits on mma.sync: Q K^T in E4M3 or INT8, and P V in E4M3.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm89/fp8_forward/mainloop.cuh"

namespace fa::sm89 {

template <class Config>
__global__ __launch_bounds__(Config::kWarps* kWarpSize,
                             1) void quantized_forward_kernel(const __grid_constant__ Problem problem,
                                                              const __grid_constant__ ForwardOperands operands,
                                                              const __grid_constant__ WorkOrder order) {
  extern __shared__ __align__(128) char shared[];
  const WorkItem item = order.locate(problem, blockIdx.x);
  if (!item.live) return;
  const QuantizedSequence start = locate_quantized(problem.geometry, operands.paged_rows_k, item.sequence.index);
  if (start.first_row_k >= 0) QuantizedForward<Config>(problem, item, shared).run(operands, start);
}

template <class Config>
void launch_quantized_forward(const Problem& problem, const ForwardOperands& operands, const Launch& launch) {
  constexpr int kSharedBytes = QuantizedLoader<Config>::kBytes;
  static_assert(kSharedBytes + kAsideBytes <= Config::kSharedLimit);
  const WorkOrder order = query_tile_order(in_bytes(problem), Config::kBlockQ, launch.l2_bytes / 2);
  launch_kernel<quantized_forward_kernel<Config>, Config::kWarps * kWarpSize, kSharedBytes>(
      "the quantized forward kernel", order.count(), launch, problem, operands, order);
}

}  // namespace fa::sm89
