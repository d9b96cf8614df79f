// The FP8 backward kernel, and the passes that make up an instance. The results are always deterministic.
//
// At width 128 one pass does everything, and its key tiles add to dQ in order. Otherwise there is one for dK and dV, or
// one each where they do not fit in registers together, and one for dQ. None of those reads what another writes, so
// each starts on the multiprocessors that the one before it has left.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm90/backward/preprocess.cuh"
#include "nvidia/sm90/fp8_backward/load.cuh"
#include "nvidia/sm90/fp8_backward/mainloop.cuh"

namespace fa::sm90 {

template <class Pass>
__global__ __launch_bounds__(QuantizedBackwardStorage<Pass>::kThreads, 1) void quantized_backward_kernel(
    const __grid_constant__ QuantizedBackwardArguments arguments) {
  using Storage = QuantizedBackwardStorage<Pass>;
  if (Pass::kKeysResident && !Pass::kAddsDq) let_next_kernel_start();
  run_roles<Storage>(
      [&](Storage& shared, int warp) { QuantizedBackwardProducer<Pass>(arguments, shared).run(warp); },
      [&](Storage& shared, int warp) { QuantizedBackwardConsumer<Pass>(arguments, shared, warp).run(); });
}

template <class Pass>
void launch_quantized_pass(const Problem& problem, const Gradients& gradients, const BackwardOperands& operands,
                           uint32_t* work_counter, const Launch& launch, const DqSums& dq_sums = {}) {
  using Storage = QuantizedBackwardStorage<Pass>;
  constexpr bool kKeysResident = Pass::kKeysResident;
  const int resident_heads = kKeysResident ? problem.heads_k : problem.heads;
  const int streamed_heads = kKeysResident ? problem.heads : problem.heads_k;
  const auto resident = [&](const QuantizedOperand& operand) {
    return MappedOperand{row_major_map(operand, resident_heads, Pass::kResidentRows), operand};
  };
  const auto streamed = [&](const QuantizedOperand& operand) {
    return MappedOperand{row_major_map(operand, streamed_heads, kStepRows), operand};
  };
  const auto transposed = [&](const QuantizedOperand& operand) {
    return MappedOperand{transposed_map(operand, streamed_heads), operand};
  };
  const MappedOperand qk_transposed = transposed(kKeysResident ? operands.q_transposed : operands.k_transposed);
  // As in backward/kernel.cuh, key tiles that add in order want more heads together.
  const int64_t cache_bytes = cache_share(launch) * (Pass::kAddsDq ? 3 : 1);
  WorkOrder order =
      (kKeysResident ? key_tile_order : query_tile_order)(in_bytes(problem), Pass::kResidentRows, cache_bytes);
  if (order.count() == 0) return;
  if (uneven_work(problem) && (Pass::kAddsDq || !kKeysResident)) order.end_evenly(launch.multiprocessors);
  QuantizedBackwardArguments arguments{resident(kKeysResident ? operands.k : operands.q),
                                       resident(kKeysResident ? operands.v : operands.dout),
                                       streamed(kKeysResident ? operands.q : operands.k),
                                       streamed(kKeysResident ? operands.dout : operands.v),
                                       qk_transposed,
                                       kKeysResident ? transposed(operands.dout_transposed) : qk_transposed,
                                       operands.offset,
                                       operands.delta,
                                       problem,
                                       gradients,
                                       {order, work_counter}};
  arguments.schedule.draws_first = true;
  if constexpr (Pass::kAddsDq) {
    arguments.k_bf16 = row_major_map(operands.k_bf16, problem.heads_k, Pass::kResidentRows);
    arguments.schedule.stagger(problem, kStepRows * 25 / 8, launch);  // a little over three steps
    arguments.dq_sums = dq_sums;
    arguments.gradients.deterministic = true;
  }
  constexpr bool kFollowsAPass = !Pass::kWritesDv;
  launch_kernel<quantized_backward_kernel<Pass>, Storage::kThreads, sizeof(Storage)>(
      "the FP8 backward kernel", {arguments.schedule.blocks(launch), kFollowsAPass}, launch, arguments);
}

template <class Config>
void launch_quantized_backward(const Problem& problem, const Gradients& gradients, const BackwardOperands& operands,
                               const Launch& launch) {
  if constexpr (Config::kPasses == 1) {
    const DqWorkspace workspace = new_dq_workspace(problem, gradients.dq, kOperandRows, launch);
    open_backward<kOperandRows>(problem, gradients, {workspace.counters, workspace.counter_count, true}, launch);
    launch_quantized_pass<QuantizedPass<Config, Outputs::kAll>>(problem, gradients, operands, workspace.counters,
                                                                launch, workspace.sums);
  } else {
    uint32_t* counters = new_counters(Config::kPasses, launch);
    if constexpr (Config::kPasses == 2) {
      launch_quantized_pass<QuantizedPass<Config, Outputs::kDkDv>>(problem, gradients, operands, counters + 1, launch);
    } else {
      launch_quantized_pass<QuantizedPass<Config, Outputs::kDv>>(problem, gradients, operands, counters + 2, launch);
      launch_quantized_pass<QuantizedPass<Config, Outputs::kDk>>(problem, gradients, operands, counters + 1, launch);
    }
    launch_quantized_pass<QuantizedPass<Config, Outputs::kDq>>(problem, gradients, operands, counters, launch);
  }
}

}  // namespace fa::sm90
