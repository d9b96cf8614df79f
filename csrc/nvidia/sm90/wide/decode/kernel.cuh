// The decode kernel for wide heads and MLA: the wide forward kernel on packed rows, over a stream-K split of the keys.
#pragma once

#include "nvidia/sm90/wide/forward/kernel.cuh"

namespace fa::sm90::wide {

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void decode_kernel(const __grid_constant__ ForwardArguments arguments) {
  constexpr TileShape kShape{kRows, kRows};
  const Problem& problem = arguments.problem;
  const Split& split = arguments.split;
  auto& shared = shared_storage<ForwardStorage<Config>>();
  // The ring is free until the first load.
  auto& space = *reinterpret_cast<StreamKSpace<kThreads>*>(&shared.ring);
  if (threadIdx.x == kThreads - 1) {
    shared.init();
    if (arguments.box_rows) prefetch_map(arguments.v);
  }
  space.measure(problem, split, kShape, threadIdx.x, [] { __syncthreads(); });
  if (threadIdx.x == 0) shared.range = StreamKRange(problem, split, kShape, blockIdx.x, space);
  let_next_kernel_start();
  run_forward(arguments, shared, [&](WideItem<Config>& item) {
    StreamKRange range = shared.range;
    Segment segment;
    const bool found = range.next(problem, split, segment);
    __syncwarp();
    shared.range = range;
    item.segment.rows = 0;
    if (found) item = WideItem<Config>::of_segment(problem, segment);
  });
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_kernel<decode_kernel<Config>, kThreads, sizeof(ForwardStorage<Config>)>(
      "the decode kernel", split.blocks(problem), launch, forward_arguments<Config>(problem, split));
}

}  // namespace fa::sm90::wide
