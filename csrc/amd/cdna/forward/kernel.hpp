// The forward pass. A block takes one tile of queries of one head, and each of its waves takes 32 of them.
#pragma once

#include "amd/cdna/forward/epilogue.hpp"
#include "amd/cdna/forward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

struct ForwardCall {
  Problem problem;
  WorkOrder order;
  ck_tile::mdiv page_size;
};

template <class Config>
FA_DEVICE void forward_block() {
  using Traits = ForwardTraits<Config>;
  const auto& [problem, order, page_size] = first_parameter<ForwardCall>();
  static_assert(ForwardLoader<Traits>::kBytes <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[ForwardLoader<Traits>::kBytes];
  const WorkItem item = order.locate(problem, item_of_block(order.count(), problem.group_size()));
  if (!item.live) return;
  const int first_query = item.tile * Config::kBlockQ;
  ForwardWave<Traits> wave(problem, item, first_query + wave_index() * kMfmaRows);
  const Interval keys = uniform(Mask(problem.window, item.sequence).keys_of_any(first_query, Config::kBlockQ));
  if (!keys.empty())
    wave.mainloop({problem, item.sequence, page_size, item.head / problem.group_size(), keys}, (LdsBytes)lds);
  wave.epilogue();
}

template <class Config>
__global__ __launch_bounds__(ForwardTraits<Config>::kThreads, Config::kWavesPerSimd) void forward_kernel(ForwardCall) {
  if constexpr (kDevicePass) forward_block<Config>();
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const WorkOrder order = whole_rounds(query_tile_order(problem, Config::kBlockQ, kCacheBytes), problem.group_size());
  launch_blocks(forward_kernel<Config>, "the forward kernel", order.count(), ForwardTraits<Config>::kThreads, launch,
                ForwardCall{problem, order, page_divisor(problem.geometry)});
}

}  // namespace fa::cdna
