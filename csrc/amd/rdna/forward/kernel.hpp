// The forward pass. A block takes one tile of queries of one head.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/rdna/forward/epilogue.hpp"

namespace fa::rdna {

struct ForwardCall {
  Problem problem;
  WorkOrder order;
  ck_tile::mdiv page_size;
};

template <class Config>
FA_DEVICE void forward_block() {
  using Traits = ForwardTraits<Config>;
  __shared__ typename Traits::Shared shared;
  const auto& [problem, order, page_size] = first_parameter<ForwardCall>();
  const WorkItem item = order.locate(problem, __builtin_amdgcn_workgroup_id_x());
  if (!item.live) return;
  const int first = item.tile * Config::kBlockQ, rows = min_of(item.sequence.len_q - first, Config::kBlockQ);
  const Segment segment{item.sequence, {1, 0, 0}, item.head, first, rows, {0, kMaxLength / Config::kBlockK}, -1};
  attend<Traits>(problem, segment, item.head / problem.group_size(), page_size, shared,
                 [&](const Segment& segment, int row, float offset, float sum, bool writes)
                     FA_LAMBDA { return RowEnd(problem, segment, row).finish(offset, sum, writes); });
}

template <class Config>
__global__ __launch_bounds__(ForwardTraits<Config>::Waves::kThreads) void forward_kernel(ForwardCall) {
  if constexpr (kDevicePass) forward_block<Config>();
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const WorkOrder order = query_tile_order(problem, Config::kBlockQ, kCacheBytes);
  launch_blocks(forward_kernel<Config>, "the forward kernel", order.count(), ForwardTraits<Config>::Waves::kThreads,
                launch, ForwardCall{problem, order, page_divisor(problem.geometry)});
}

}  // namespace fa::rdna
