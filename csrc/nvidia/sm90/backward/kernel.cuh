// The backward kernel, and the passes that make up an instance.
//
// One pass does everything where dK, dV and a tile of dQ fit in registers. Otherwise dQ gets a pass of its own: more
// GEMMs, but no sums in memory.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm90/backward/mainloop.cuh"
#include "nvidia/sm90/backward/mainloop_wide.cuh"

namespace fa::sm90 {

template <template <class> class Consumer, class Pass>
FA_DEVICE void run_consumer(BackwardGroup<Pass>& own) {
  Consumer<Pass> consumer(own);
  own.run(consumer);
}

template <class Pass>
FA_DEVICE void consume_backward(const BackwardArguments& arguments, BackwardStorage<Pass>& shared, int warp) {
  BackwardGroup<Pass> own(arguments, shared, warp);
  if constexpr (Pass::kSharesRows) {
    own.group == 0 ? run_consumer<DvConsumer>(own) : run_consumer<DkConsumer>(own);
  } else if constexpr (Pass::kAddsDq) {
    run_consumer<FullConsumer>(own);
  } else {
    run_consumer<DqConsumer>(own);
  }
}

template <class Pass>
__global__ __launch_bounds__(BackwardStorage<Pass>::kThreads,
                             1) void backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  using Storage = BackwardStorage<Pass>;
  if (Pass::kSharesRows) let_next_kernel_start();
  run_roles<Storage>([&](Storage& shared, int warp) { produce_backward(arguments, shared, warp); },
                     [&](Storage& shared, int warp) { consume_backward(arguments, shared, warp); });
}

// This starts the kernels that plan a mask or copy a bias. They must come before prepare_backward(), since a pass
// starts before the kernel ahead of it has ended.
template <class Pass>
BackwardArguments arguments_for(const Problem& problem, const Gradients& gradients, const WorkParts& parts,
                                uint32_t* work_counter, const Launch& launch, const DqSums& dq_sums = {}) {
  constexpr bool kKeysResident = Pass::kKeysResident;
  constexpr int kQueries = kKeysResident ? Pass::kStreamedRows : Pass::kResidentRows;
  constexpr int kKeys = kKeysResident ? Pass::kResidentRows : Pass::kStreamedRows;
  const CUtensorMap q = query_map(problem, problem.q, problem.head_dim, kQueries);
  const CUtensorMap dout = query_map(problem, gradients.dout, problem.head_dim_v, kQueries);
  const CUtensorMap k = key_map(problem, problem.k, problem.head_dim, kKeys);
  const CUtensorMap v = key_map(problem, problem.v, problem.head_dim_v, kKeys);
  // Key tiles that add in order must start further apart, which they do when more heads run together.
  const int64_t cache_bytes = cache_share(launch) * (Pass::kAddsDq && gradients.deterministic ? 3 : 1);
  Problem by_parts = problem;
  if (parts.common_count() > 1) {
    by_parts.heads_k *= parts.count();
    by_parts.heads *= parts.of_queries;
    by_parts.geometry.max_len_q = ceil_div(problem.geometry.max_len_q, parts.of_queries);
  }
  WorkOrder order = (kKeysResident ? key_tile_order : query_tile_order)(by_parts, Pass::kResidentRows, cache_bytes);
  order.across_batch = batch_shares_bias(problem);
  if (kKeysResident && uneven_work(problem)) order.end_evenly(launch.multiprocessors);
  BackwardArguments arguments{kKeysResident ? k : q,
                              kKeysResident ? v : dout,
                              kKeysResident ? q : k,
                              kKeysResident ? dout : v,
                              problem,
                              gradients,
                              {order, work_counter},
                              parts,
                              by_parts.group_size()};
  arguments.inverse_scale_log2 = static_cast<float>(1.0 / (problem.scale * kLog2e));
  arguments.schedule.draws_first = true;
  if (parts.last_heads) arguments.schedule.end_in_parts(parts.last_heads, parts.count());
  if constexpr (Pass::kListed) {
    const MaskTiling tiling = MaskTiling::of(problem, Pass::kStreams, kQueries, kKeys);
    const MaskPlan& plan = arguments.problem.mask_plan = plan_mask(problem, tiling, launch);
    if (Pass::kAddsDq) arguments.key_lists = opposite_lists(problem, tiling, plan.cells, launch);
  }
  if constexpr (Pass::kAddsDq) {
    arguments.schedule.stagger(problem, kQueries * 11 / 5, launch);  // a little over two steps
    arguments.dq_sums = dq_sums;
    arguments.dq_sums.patience = Patience::of(problem, gradients.deterministic, kQueries, arguments.group_size);
    arguments.dq_sums.item_heads = arguments.group_size;
    if constexpr (Pass::kStagesBias) {
      arguments.bias = bias_source(problem, kQueries, launch);
      arguments.adds_whole_tiles = adds_whole_tiles(problem);
    }
    arguments.dk = key_map(problem, gradients.dk, problem.head_dim, kKeys);
    arguments.dv = key_map(problem, gradients.dv, problem.head_dim_v, kKeys);
  }
  return arguments;
}

template <class Pass>
void launch_pass(const BackwardArguments& arguments, bool starts_early, const Launch& launch) {
  using Storage = BackwardStorage<Pass>;
  launch_kernel<backward_kernel<Pass>, Storage::kThreads, sizeof(Storage)>(
      "the backward kernel", {arguments.schedule.blocks(launch), starts_early}, launch, arguments);
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  constexpr bool kSums = Config::kPasses == 1;
  using KeyPass = Pass<Config, kSums ? Outputs::kAll : Outputs::kDkDv>;
  const WorkParts parts = with_workspace(
      choose_parts(problem, Config::kBlockQ, KeyPass::kResidentRows, launch.multiprocessors), problem, launch);
  const bool divides_queries = parts.of_queries > 1 && !parts.last_heads;
  if constexpr (kSums) {
    const DqWorkspace workspace = new_dq_workspace(problem, gradients.dq, Config::kBlockQ, launch);
    const auto by_keys = arguments_for<KeyPass>(problem, gradients, parts, workspace.counters, launch, workspace.sums);
    const Opening opening{workspace.counters, workspace.counter_count, true, by_keys.key_lists};
    launch_pass<KeyPass>(by_keys, prepare_backward<Config>(problem, gradients, opening, divides_queries, launch),
                         launch);
  } else {
    using QueryPass = Pass<Config, Outputs::kDq>;
    auto* counters = static_cast<uint32_t*>(launch.workspace->allocate(Config::kPasses * sizeof(uint32_t)));
    const auto by_keys = arguments_for<KeyPass>(problem, gradients, parts, counters, launch);
    const auto by_queries = arguments_for<QueryPass>(problem, gradients, {}, counters + 1, launch);
    const Opening opening{counters, Config::kPasses, false};
    launch_pass<KeyPass>(by_keys, prepare_backward<Config>(problem, gradients, opening, divides_queries, launch),
                         launch);
    launch_pass<QueryPass>(by_queries, true, launch);
  }
  sum_parts<Config::kDType>(problem, gradients, parts, launch);
}

}  // namespace fa::sm90
