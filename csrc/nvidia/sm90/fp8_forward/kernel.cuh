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
      [&](Storage& shared, int warp) { QuantizedForwardConsumer<Config>(arguments, shared, warp).run(); });
}

// A short tile ends early, so even dense work is worth drawing if it has one.
inline bool draws_items(const Problem& problem, int block) {
  const int rows = problem.geometry.rows_q;
  return uneven_work(problem) || (rows > block && round_up(rows, block) - rows >= kGroupRows);
}

template <class Config>
void launch_quantized_forward(const Problem& problem, const ForwardOperands& operands, const Launch& launch) {
  using Storage = QuantizedForwardStorage<Config>;
  WorkOrder order = query_tile_order(in_bytes(problem), Config::kBlockQ, cache_share(launch));
  if (uneven_work(problem)) order.end_with_shortest_items(launch.multiprocessors);
  const bool draws = draws_items(problem, Config::kBlockQ) && order.count() > launch.multiprocessors;
  VTransposeArguments transpose = v_transpose_arguments(problem, operands, order);
  // One clearing serves both.
  const int64_t counters = draws + (operands.kernel_transposes_v ? transpose.counters() : 0);
  uint32_t* first_counter = counters ? new_counters(counters, launch) : nullptr;
  const Schedule schedule{order, draws ? first_counter : nullptr};
  transpose.counter = first_counter + draws;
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
