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
void launch_quantized_pass(const Problem& problem, const Gradients& gradients, const BackwardPacks& packs,
                           uint32_t* work_counter, const Launch& launch, const DqSums& dq_sums = {}) {
  using Storage = QuantizedBackwardStorage<Pass>;
  constexpr bool kKeysResident = Pass::kKeysResident;
  const int resident_heads = kKeysResident ? problem.heads_k : problem.heads;
  const int streamed_heads = kKeysResident ? problem.heads : problem.heads_k;
  const auto resident = [&](const Pack& pack) {
    return MappedPack{map_by_rows(pack, resident_heads, Pass::kResidentRows), pack};
  };
  const auto streamed = [&](const Pack& pack) {
    return MappedPack{map_by_rows(pack, streamed_heads, kStepRows), pack};
  };
  const auto columns = [&](const Pack& pack) { return MappedPack{map_by_columns(pack, streamed_heads), pack}; };
  const MappedPack left_columns = columns(kKeysResident ? packs.q_columns : packs.k_columns);
  // As in backward.cuh, key tiles that add in order want more heads together.
  const int64_t cache_bytes = cache_share(launch) * (Pass::kAddsDq ? 3 : 1);
  WorkOrder order =
      (kKeysResident ? key_tile_order : query_tile_order)(in_bytes(problem), Pass::kResidentRows, cache_bytes);
  if (order.count() == 0) return;
  if (uneven_work(problem) && (Pass::kAddsDq || !kKeysResident)) order.end_evenly(launch.multiprocessors);
  QuantizedBackwardArguments arguments{resident(kKeysResident ? packs.k : packs.q),
                                       resident(kKeysResident ? packs.v : packs.dout),
                                       streamed(kKeysResident ? packs.q : packs.k),
                                       streamed(kKeysResident ? packs.dout : packs.v),
                                       left_columns,
                                       kKeysResident ? columns(packs.dout_columns) : left_columns,
                                       packs.offset,
                                       packs.delta,
                                       problem,
                                       gradients,
                                       {order, work_counter}};
  arguments.schedule.draws_first = true;
  if constexpr (Pass::kAddsDq) {
    arguments.wide_keys = map_by_rows(packs.k_wide, problem.heads_k, Pass::kResidentRows);
    arguments.schedule.stagger(problem, kStepRows * 25 / 8, launch);  // a little over three steps
    arguments.dq_sums = dq_sums;
    arguments.gradients.deterministic = true;
  }
  constexpr bool kFollowsAPass = !Pass::kWritesDv;
  launch_kernel<quantized_backward_kernel<Pass>, Storage::kThreads, sizeof(Storage), kFollowsAPass>(
      "the FP8 backward kernel", arguments.schedule.blocks(launch), launch, arguments);
}

template <class Config>
void launch_quantized_backward(const Problem& problem, const Gradients& gradients, const BackwardPacks& packs,
                               const Launch& launch) {
  if constexpr (Config::kPasses == 1) {
    const DqWorkspace workspace = new_dq_workspace(problem, gradients.dq, kPackRows, launch);
    open_backward<kPackRows>(problem, gradients, workspace.counters, workspace.counter_count, 0, true, launch);
    launch_quantized_pass<QuantizedPass<Config, Outputs::kAll>>(problem, gradients, packs, workspace.counters, launch,
                                                                workspace.sums);
  } else {
    uint32_t* counters = new_counters(Config::kPasses, launch);
    if constexpr (Config::kPasses == 2) {
      launch_quantized_pass<QuantizedPass<Config, Outputs::kDkDv>>(problem, gradients, packs, counters + 1, launch);
    } else {
      launch_quantized_pass<QuantizedPass<Config, Outputs::kDv>>(problem, gradients, packs, counters + 2, launch);
      launch_quantized_pass<QuantizedPass<Config, Outputs::kDk>>(problem, gradients, packs, counters + 1, launch);
    }
    launch_quantized_pass<QuantizedPass<Config, Outputs::kDq>>(problem, gradients, packs, counters, launch);
  }
}

}  // namespace fa::sm90
