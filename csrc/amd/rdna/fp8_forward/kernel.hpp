// The forward pass below 16 bits on gfx12: Q K' in E4M3 or INT8, and P V in E4M3. A block takes one tile of queries of
// one head.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/rdna/fp8_forward/mainloop.hpp"

namespace fa::rdna {

template <class Traits>
FA_DEVICE void quantized_forward_block() {
  __shared__ typename Traits::Shared shared;
  const QuantizedForwardCall& call = first_parameter<QuantizedForwardCall>();
  const Problem& problem = call.problem;
  const WorkItem item = call.order.locate(problem, __builtin_amdgcn_workgroup_id_x());
  if (!item.live) return;
  const Sequence sequence = uniform_record(item.sequence);
  const auto start = uniform_record(locate_quantized(problem.geometry, call.operands.paged_rows_k, sequence.index));
  if (start.first_row_k < 0) return;
  const int first = uniform(item.tile * Traits::kBlockQ);
  QuantizedForwardWave<Traits> wave(problem, sequence, start, uniform(item.head), first);
  const Interval keys = uniform(Mask(problem.window, sequence).keys_of_any(first, Traits::kBlockQ));
  if (!keys.empty()) wave.mainloop(call, keys, shared);
  wave.epilogue(reread_first_parameter<QuantizedForwardCall>(), !keys.empty());
}

template <class Config>
__global__ __launch_bounds__(QuantizedForwardTraits<Config>::kThreads) void quantized_forward_kernel(
    QuantizedForwardCall) {
  if constexpr (kDevicePass) quantized_forward_block<QuantizedForwardTraits<Config>>();
}

template <class Config>
void launch_quantized_forward(const Problem& problem, const ForwardOperands& operands, const Launch& launch) {
  const WorkOrder order = listed(query_tile_order(problem, Config::kBlockQ, kCacheBytes), problem, launch);
  launch_blocks(quantized_forward_kernel<Config>, "the quantized forward kernel", order.count(),
                QuantizedForwardTraits<Config>::kThreads, launch, QuantizedForwardCall{problem, operands, order});
}

}  // namespace fa::rdna
