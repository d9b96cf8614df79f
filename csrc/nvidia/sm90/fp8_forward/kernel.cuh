// The forward kernel below 16 bits: Q K^T in E4M3 or INT8, and P V in E4M3.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm90/fp8_forward/load.cuh"
#include "nvidia/sm90/fp8_forward/mainloop.cuh"

namespace fa::sm90 {

template <class Config>
__global__ __launch_bounds__(QuantizedForwardStorage<Config>::kThreads, 1) void quantized_forward_kernel(
    const __grid_constant__ QuantizedForwardArguments arguments) {
  using Storage = QuantizedForwardStorage<Config>;
  run_roles<Storage>(
      [&](Storage& shared, int warp) { QuantizedForwardProducer<Config>(arguments, shared).run(warp); },
      [&](Storage& shared, int warp) { QuantizedForwardConsumer<Config>(arguments.problem, shared, warp).run(); });
}

// A short tile ends early, so even dense work is worth drawing if it has one.
inline Schedule quantized_schedule(const Problem& problem, int block, const Launch& launch) {
  WorkOrder order = query_tile_order(in_bytes(problem), block, cache_share(launch));
  if (uneven_work(problem)) order.end_evenly(launch.multiprocessors);
  const int rows = problem.geometry.rows_q;
  const bool has_short_tiles = rows > block && round_up(rows, block) - rows >= kGroupRows;
  if (has_short_tiles && order.count() > launch.multiprocessors) return {order, new_counters(1, launch)};
  return schedule_of(order, problem, launch);
}

template <class Config>
void launch_quantized_forward(const Problem& problem, const ForwardOperands& operands, const Launch& launch) {
  using Storage = QuantizedForwardStorage<Config>;
  const Schedule schedule = quantized_schedule(problem, Config::kBlockQ, launch);
  const VTransposeArguments transpose = v_transpose_arguments(problem, operands, schedule.order, launch);
  const CUtensorMap v = transposed_map(operands.v, problem.heads_k);
  QuantizedForwardArguments arguments{{}, {}, v, transpose, problem, operands, schedule};
  if (operands.in_place) {
    arguments.q = query_map(problem, in_pairs(problem.q), problem.head_dim / 2, Config::kBlockQ);
    arguments.k = key_map(problem, in_pairs(problem.k), problem.head_dim / 2, kOperandRows);
  } else {
    arguments.q = row_major_map(operands.q, problem.heads, Config::kBlockQ);
    arguments.k = row_major_map(operands.k, problem.heads_k, kOperandRows);
  }
  // Blocks without an item can still transpose V.
  const int blocks = operands.kernel_transposes_v ? launch.multiprocessors : schedule.blocks(launch);
  launch_kernel<quantized_forward_kernel<Config>, Storage::kThreads, sizeof(Storage)>("the quantized forward kernel",
                                                                                      blocks, launch, arguments);
}

}  // namespace fa::sm90
