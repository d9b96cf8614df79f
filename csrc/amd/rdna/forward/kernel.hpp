// The forward pass. A block takes one tile of rows, which may pack several heads, and some or all of their keys.
#pragma once

#include "amd/common/forward_call.hpp"
#include "amd/common/grid.hpp"
#include "amd/rdna/forward/epilogue.hpp"

namespace fa::rdna {

template <class Config>
FA_DEVICE void forward_block() {
  using Traits = ForwardTraits<Config>;
  __shared__ typename Traits::Shared shared;
  const auto& [problem, order, page_size] = first_parameter<ForwardCall>();
  const ForwardItem item = order.locate(problem, __builtin_amdgcn_workgroup_id_x());
  if (!item.live) return;
  const Sequence sequence = uniform_record(item.sequence);
  const Interval keys = uniform(item.keys);
  const int slot = uniform(item.slot), first_row = Traits::Waves::first_row();

  // A wave's rows are queries of one head.
  const PackedRow packed = order.packing.row(first_row);
  const int head = uniform(item.head + packed.head),
            first = uniform(packed.live ? item.first_query + packed.query : sequence.len_q);
  const int query = first + lane_column();
  ForwardWave<Traits> wave(problem, sequence,
                           {head, min_of(query, sequence.len_q - 1), query < sequence.len_q, first, kWmmaRows});

  const typename Traits::Walk walk(keys, problem.mask_plan.lists, sequence.index, head, uniform(item.tile));
  if (!walk.empty()) wave.mainloop({problem, sequence, page_size, head / problem.group_size(), keys}, walk, shared);
  wave.epilogue([&](float offset, float sum, bool writes_statistics) FA_LAMBDA -> RowTarget {
    if (!Config::kSplitsKeys || slot < 0)
      return RowEnd(problem, sequence, query, head).finish(offset, sum, writes_statistics);
    const int row = first_row + lane_column();
    if (writes_statistics) order.parts.store_statistics(slot, row, offset, sum);
    return {order.parts.sums(slot, row), 1.f, true};
  });
}

template <class Config>
__global__ __launch_bounds__(ForwardTraits<Config>::Waves::kThreads) void forward_kernel(ForwardCall) {
  if constexpr (kDevicePass) forward_block<Config>();
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const ForwardOrder order =
      forward_order(problem, ForwardTile::of<Config>(), Config::kResidentBlocks, kCacheBytes, launch);
  launch_blocks(
      forward_kernel<Config>, "the forward kernel", order.count(), ForwardTraits<Config>::Waves::kThreads, launch,
      ForwardCall{with_mask_plan<Config>(problem, Streams::kKeys, launch), order, page_divisor(problem.geometry)});
  merge_split_items(problem, order, launch);
}

}  // namespace fa::rdna
