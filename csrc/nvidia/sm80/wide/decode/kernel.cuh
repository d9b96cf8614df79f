// The decode kernel for wide heads and MLA: the wide forward pass on packed rows, over a stream-K split of the keys.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/sm80/wide/forward/mainloop.cuh"

namespace fa::sm80::wide {

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void decode_kernel(const __grid_constant__ Problem problem,
                                                             const __grid_constant__ Split split) {
  using Kernel = Forward<Config>;
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};
  extern __shared__ __align__(128) char shared[];
  auto& space = *reinterpret_cast<StreamKSpace<kThreads>*>(shared);
  space.measure(problem, split, kShape, threadIdx.x, [] { __syncthreads(); });
  StreamKRange range(problem, split, kShape, blockIdx.x, space);
  for (Segment segment; range.next(problem, split, segment);) {
    __syncthreads();
    const auto& item = set_aside(Kernel::Item::of_segment(problem, segment));
    Kernel(problem, item, *reinterpret_cast<typename Kernel::Memory*>(shared)).run(split);
  }
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_kernel<decode_kernel<Config>, kThreads, sizeof(typename Forward<Config>::Memory)>(
      "the decode kernel", split.blocks(problem), launch, problem, split);
}

}  // namespace fa::sm80::wide
