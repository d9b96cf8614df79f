// Attention for few queries over many keys. core/schedule/split.h packs a KV head's queries into rows and divides the
// keys among the blocks, and a block takes its segments through the forward pass's loop, one after another.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/rdna/forward/epilogue.hpp"

namespace fa::rdna {

struct DecodeCall {
  Problem problem;
  Split split;
  ck_tile::mdiv page_size;
};

template <class Config>
FA_DEVICE void decode_block() {
  using Traits = ForwardTraits<Config>;
  __shared__ union {
    StreamKSpace<Traits::Waves::kThreads> space;
    typename Traits::Shared tiles;
  } shared;
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};

  shared.space.measure(problem, split, kShape, thread_index(), []() FA_LAMBDA { lds_barrier(); });
  StreamKRange range(problem, split, kShape, __builtin_amdgcn_workgroup_id_x(), shared.space);
  for (Segment segment; range.next(problem, split, segment);) {
    attend<Traits>(problem, segment, segment.head_k, page_size, shared.tiles,
                   [&](const Segment& segment, int row, float offset, float sum, bool writes)
                       FA_LAMBDA { return finish_row(problem, split, segment, row, offset, sum, writes); });
  }
}

template <class Config>
__global__ __launch_bounds__(ForwardTraits<Config>::Waves::kThreads) void decode_kernel(DecodeCall) {
  if constexpr (kDevicePass) decode_block<Config>();
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_blocks(decode_kernel<Config>, "the decode kernel", split.blocks(problem),
                ForwardTraits<Config>::Waves::kThreads, launch,
                DecodeCall{problem, split, page_divisor(problem.geometry)});
}

}  // namespace fa::rdna
