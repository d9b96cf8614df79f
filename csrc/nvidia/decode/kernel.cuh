// The decode kernels of every NVIDIA card: few queries against many keys, at the speed of memory. They divide the keys
// as core/schedule/split.h describes.
//
// With tiles of 64 packed rows, a block's four warps both load and multiply, and the blocks on a multiprocessor hide
// each other's pauses. With tiles of 16, a multiprocessor has one block, in which four producer warps do the loading.
#pragma once

#include "nvidia/common/launch.cuh"
#include "nvidia/decode/epilogue.cuh"
#include "nvidia/decode/load_multistage.cuh"
#include "nvidia/decode/load_specialized.cuh"
#include "nvidia/decode/mainloop.cuh"

namespace fa::nvidia {

template <class Config>
union DecodeMemory {
  using Loader = KeyLoader<Config, kDecodeThreads>;
  static_assert(sizeof(WarpResults<Config>) <= sizeof(Loader::Memory::stages));

  typename Loader::Memory loader;
  WarpResults<Config> results;
  StreamKSpace<kDecodeThreads> space;
};

template <class Config>
FA_DEVICE void attend_segment(const Problem& problem, const Split& split, const Segment& segment,
                              DecodeMemory<Config>& memory) {
  constexpr int kBlockK = Config::kBlockK;
  const Interval keys = keys_of(problem, segment, kBlockK);
  typename DecodeMemory<Config>::Loader loader(problem, segment, keys, memory.loader);
  // The merge's launch slows the set-up of this kernel, so it is let in only once the first keys are in flight.
  let_next_kernel_start();
  const auto walk = segment.walk<Config::kBlockK>();
  const WarpRoles roles(segment.rows);
  WarpAttention<Config> warp(problem, segment, Mask(problem.window, segment.sequence), roles.first_row);
  // Loads return in order, so the queries go between the first tile and the others.
  loader.fill();
  warp.prepare_queries();

#pragma unroll 1
  for (int step = 0; step < walk.steps(); ++step) {
    // Wait for this tile, and load into the stage of the one before.
    loader.advance(step);
    const int live = roles.first_row < segment.rows ? min_of(keys.end - walk.first_row(step), kBlockK) : 0;
#pragma unroll 1
    for (int row = roles.first_key; row < live; row += roles.key_warps * kStepKeys) {
      warp.step(loader.keys(loader.stage()), loader.values(loader.stage()), row, walk.first_row(step) + row);
    }
  }
  __syncthreads();
  warp.store(memory.results, segment.rows - roles.first_row);
  __syncthreads();
  finish_segment(problem, split, segment, roles, memory.results);
}

// Registers for three blocks, even where two fit, leave room for the merge kernel to start beside this one.
template <class Config>
constexpr int kRegisterShares = Config::kHeadDim < 256 ? 3 : 2;

template <class Config>
__global__ __launch_bounds__(kDecodeThreads,
                             kRegisterShares<Config>) void decode_kernel(const __grid_constant__ Problem problem,
                                                                         const __grid_constant__ Split split) {
  static_assert(Config::kBlockQ == kDecodeWarps * kStepRows && Config::kResidentBlocks <= kRegisterShares<Config>);
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};
  extern __shared__ __align__(128) char decode_memory[];
  auto& memory = *reinterpret_cast<DecodeMemory<Config>*>(decode_memory);
#if __CUDA_ARCH__ >= 900
  // These warps have no sequences to measure. Earlier cards may have too little L2.
  if (warp_index() > 0 && problem.geometry.batch <= kWarpSize) {
    prefetch_likely_keys<Config>(problem, split, threadIdx.x - kWarpSize);
  }
#endif
  memory.space.measure(problem, split, kShape, threadIdx.x, [] { __syncthreads(); });
  StreamKRange range(problem, split, kShape, blockIdx.x, memory.space);
  for (Segment segment; range.next(problem, split, segment);) attend_segment(problem, split, segment, memory);
}

template <class Config>
struct FewRowsMemory {
  enum Barrier { kAmongProducers = 1, kSpaceReady, kAmongConsumers, kFirstOfPipeline };
  using Pipeline = KeyPipeline<Config, kFirstOfPipeline>;

  alignas(128) char stages[Pipeline::kBytes];
  WarpResults<Config> results;
  StreamKSpace<kDecodeThreads> space;
};

template <class Config>
FA_DEVICE void attend_segment(const Problem& problem, const Split& split, const Segment& segment,
                              FewRowsMemory<Config>& memory, typename FewRowsMemory<Config>::Pipeline& pipeline) {
  const int end = keys_of(problem, segment, Config::kBlockK).end;
  const auto walk = segment.walk<Config::kBlockK>();
  const WarpRoles roles(kStepRows);
  WarpAttention<Config> warp(problem, segment, Mask(problem.window, segment.sequence), 0);
  warp.prepare_queries();
  let_next_kernel_start();
#pragma unroll 1
  for (int step = 0; step < walk.steps(); ++step) {
    const int key = walk.first_row(step) + roles.first_key;
    pipeline.consumer_wait();
    if (key < end) warp.step(pipeline.keys(), pipeline.values(), roles.first_key, key);
    pipeline.consumer_release();
  }
  wait_at_barrier<kDecodeThreads>(memory.kAmongConsumers);
  warp.store(memory.results, segment.rows);
  wait_at_barrier<kDecodeThreads>(memory.kAmongConsumers);
  finish_segment(problem, split, segment, roles, memory.results);
}

// The bound is for the registers, as above: it counts a third group of threads, which is never launched.
template <class Config>
__global__ __launch_bounds__(kRegisterShares<Config>* kDecodeThreads,
                             1) void decode_few_rows_kernel(const __grid_constant__ Problem problem,
                                                            const __grid_constant__ Split split) {
  static_assert(Config::kResidentBlocks == 1);
  using Memory = FewRowsMemory<Config>;
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};
  extern __shared__ __align__(128) char decode_memory[];
  auto& memory = *reinterpret_cast<Memory*>(decode_memory);
  const bool produces = warp_index() >= kDecodeWarps;
  if (produces) {
    memory.space.measure(problem, split, kShape, threadIdx.x - kDecodeThreads,
                         [] { wait_at_barrier<kDecodeThreads>(Memory::kAmongProducers); });
    arrive_at_barrier<2 * kDecodeThreads>(Memory::kSpaceReady);
  } else {
    prefetch_likely_keys<Config>(problem, split, threadIdx.x);
    wait_at_barrier<2 * kDecodeThreads>(Memory::kSpaceReady);
  }
  StreamKRange range(problem, split, kShape, blockIdx.x, memory.space);
  typename Memory::Pipeline pipeline(shared_address(memory.stages));
  if (produces) return pipeline.fill(problem, split, range, let_next_kernel_start);
  for (Segment segment; range.next(problem, split, segment);) attend_segment(problem, split, segment, memory, pipeline);
}

template <class Config>
void launch_decode_kernel(const Problem& problem, const Split& split, const Launch& launch) {
  if constexpr (Config::kBlockQ == kStepRows) {
    launch_kernel<decode_few_rows_kernel<Config>, 2 * kDecodeThreads, sizeof(FewRowsMemory<Config>)>(
        "the decode kernel", split.blocks(problem), launch, problem, split);
  } else {
    launch_kernel<decode_kernel<Config>, kDecodeThreads, sizeof(DecodeMemory<Config>)>(
        "the decode kernel", split.blocks(problem), launch, problem, split);
  }
}

template <class Config>
struct WithoutMask : Config {
  static constexpr Features kFeatures = Config::kFeatures & ~kBias;
};

// An instance has two kernels, since the mere presence of a mask's code slows a short call by up to 8%.
template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  if constexpr (has_any(Config::kFeatures, kBias)) {
    if (problem.mask.data) return launch_decode_kernel<Config>(problem, split, launch);
  }
  launch_decode_kernel<WithoutMask<Config>>(problem, split, launch);
}

}  // namespace fa::nvidia
