// The forward pass. A block takes one tile of rows and some or all of their keys, and each of its waves takes 32 rows.
#pragma once

#include "amd/cdna/forward/epilogue.hpp"
#include "amd/cdna/forward/mainloop.hpp"
#include "amd/common/forward_call.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Config>
FA_DEVICE void forward_block() {
  using Traits = ForwardTraits<Config>;
  const auto& [problem, order, page_size] = first_parameter<ForwardCall>();
  static_assert(ForwardLoader<Traits>::kBytes <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[ForwardLoader<Traits>::kBytes];
  const ForwardItem item =
      order.locate(problem, item_of_block(order.count(), problem.group_size() / order.packing.heads));
  if (!item.live) return;
  ForwardWave<Traits> wave(problem, order, item);
  const Interval keys = uniform(item.keys);
  const typename Traits::Walk walk(keys, problem.mask_plan.lists, item.sequence.index, item.head, item.tile);
  if (!walk.empty())
    wave.mainloop({problem, item.sequence, page_size, item.head / problem.group_size(), keys, walk}, (LdsBytes)lds);
  wave.epilogue();
}

template <class Config>
__global__ __launch_bounds__(ForwardTraits<Config>::kThreads, Config::kWavesPerSimd) void forward_kernel(ForwardCall) {
  if constexpr (kDevicePass) forward_block<Config>();
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const ForwardOrder order =
      forward_order(problem, ForwardTile::of<Config>(), Config::kResidentBlocks, kCacheBytes, launch, kMostChiplets);
  launch_blocks(
      forward_kernel<Config>, "the forward kernel", order.count(), ForwardTraits<Config>::kThreads, launch,
      ForwardCall{with_mask_plan<Config>(problem, Streams::kKeys, launch), order, page_divisor(problem.geometry)});
  merge_split_items(problem, order, launch);
}

}  // namespace fa::cdna
