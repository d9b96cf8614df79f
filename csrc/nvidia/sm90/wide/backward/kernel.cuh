// The wide backward kernel: a block for each tile of each gradient. One launch has all three passes, so that each fills
// the multiprocessors that the one before it leaves idle.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm90/wide/backward/load.cuh"
#include "nvidia/sm90/wide/backward/mainloop.cuh"

namespace fa::sm90::wide {

template <class Config, class Visit>
FA_DEVICE void with_pass(Gradient gradient, Visit visit) {
  if (gradient == Gradient::kDk) return visit(BackwardPass<Config, Gradient::kDk>{});
  if (gradient == Gradient::kDv) return visit(BackwardPass<Config, Gradient::kDv>{});
  visit(BackwardPass<Config, Gradient::kDq>{});
}

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  auto& shared = shared_storage<BackwardStorage<Config>>();
  const uint32_t key_items = arguments.key_items, block = blockIdx.x;
  const Gradient gradient = block < key_items ? Gradient::kDk : block < 2 * key_items ? Gradient::kDv : Gradient::kDq;
  const bool by_keys = gradient != Gradient::kDq;
  const Problem& problem = by_keys ? arguments.by_keys : arguments.by_queries;
  const WorkItem work = (by_keys ? arguments.key_order : arguments.query_order)
                            .locate(problem, block - min_of(block / key_items, 2u) * key_items);
  if (!work.live) return;
  if (threadIdx.x == 0) {
    shared.signals.init();
    shared.item = BackwardItem<Config>::of(problem, work, kRows, by_keys);
  }
  run_roles(
      [&](int warp) FA_INLINE_LAMBDA {
        with_pass<Config>(
            gradient, [&](auto pass) FA_INLINE_LAMBDA { produce_backward<decltype(pass)>(arguments, shared, warp); });
      },
      [&](int warp) FA_INLINE_LAMBDA {
        with_pass<Config>(
            gradient, [&](auto pass) FA_INLINE_LAMBDA { run_score_group<decltype(pass)>(arguments, shared, warp); });
      },
      [&](int group, int warp) FA_INLINE_LAMBDA {
        with_pass<Config>(gradient, [&](auto pass) FA_INLINE_LAMBDA {
          run_sum_group<decltype(pass)>(arguments, shared, group, warp);
        });
      });
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  const int size = problem.head_dim, size_v = problem.head_dim_v;
  BackwardArguments arguments{
      {{query_map(problem, problem.q, size, kRows), query_map(problem, gradients.dout, size_v, kRows)},
       {problem.q, gradients.dout},
       {size, size_v}},
      {{key_map(problem, problem.k, size, kRows), key_map(problem, problem.v, size_v, kRows)},
       {problem.k, problem.v},
       {size, size_v}},
      with_mask_plan<Config>(problem, Streams::kQueries, launch),
      with_mask_plan<Config>(problem, Streams::kKeys, launch),
      gradients,
      key_tile_order(problem, kRows, launch.l2_bytes / 3),
      query_tile_order(problem, kRows, launch.l2_bytes / 3)};
  // Blocks that start together read the same queries together, however many those are. So the long tiles of several
  // heads should start at once, and not one by one as short tiles end.
  WorkOrder& order = arguments.key_order;
  const int tiles = ceil_div(max_of(problem.geometry.max_len_k, 1), kRows);
  order.heads_together = max_of(order.heads_together, 2 * launch.multiprocessors / tiles);
  arguments.key_items = checked_grid(order.count(), kThreads);
  launch_kernel<backward_kernel<Config>, kThreads, sizeof(BackwardStorage<Config>)>(
      "the backward kernel", 2 * order.count() + arguments.query_order.count(), launch, arguments);
}

}  // namespace fa::sm90::wide
