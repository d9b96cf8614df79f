// The forward pass for head sizes up to 512. A block takes 64 queries of one head.
#pragma once

#include "amd/cdna/wide/forward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna::wide {

struct ForwardCall {
  Problem problem;
  WorkOrder order;
};

template <class Config>
FA_DEVICE void forward_block() {
  using Traits = ForwardTraits<Config>;
  const auto& [problem, order] = first_parameter<ForwardCall>();
  __shared__ __attribute__((aligned(256))) char lds[kLdsUsed];
  const WorkItem item = order.locate(problem, item_of_block(order.count(), problem.group_size()));
  if (!item.live) return;
  const Sequence& sequence = item.sequence;
  // Its rows are packed as if each query head were a group of its own.
  const int first = item.tile * Config::kBlockQ;
  const Segment segment{sequence, {1, 0, 0}, item.head, first, min_of(sequence.len_q - first, Config::kBlockQ), {}, -1};

  ForwardWave<Traits> wave(problem, segment, (LdsBytes)lds);
  const Interval keys = uniform(Mask(problem.window, sequence).keys_of_any(first, Config::kBlockQ));
  const typename Traits::Walk walk(keys, problem.mask_plan.lists, sequence.index, item.head, item.tile);
  if (!walk.empty())
    wave.mainloop(VerbatimWidener(), {problem, sequence, {}, item.head / problem.group_size(), keys, walk});
  wave.epilogue([&](int row, float offset, float sum, bool writes_lse)
                    FA_LAMBDA { return RowEnd(problem, segment, row).finish(offset, sum, writes_lse); });
}

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void forward_kernel(ForwardCall) {
  if constexpr (kDevicePass) forward_block<Config>();
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const WorkOrder order = query_order(problem, Config::kBlockQ, launch);
  launch_blocks(forward_kernel<Config>, "the forward kernel", order.count(), kThreads, launch,
                ForwardCall{with_mask_plan<Config>(problem, Streams::kKeys, launch), order});
}

}  // namespace fa::cdna::wide
