// The forward pass below 16 bits, on the operands of core/quant/operands.h. A block takes one tile of queries of one
// head, and each of its waves takes 32 of them.
#pragma once

#include "amd/cdna/fp8_forward/epilogue.hpp"
#include "amd/cdna/fp8_forward/mainloop.hpp"
#include "amd/common/grid.hpp"
#include "amd/common/quantized_call.hpp"

namespace fa::cdna {

template <class Config>
__global__ __launch_bounds__(QuantizedForwardTraits<Config>::kThreads,
                             Config::kWavesPerSimd) void quantized_forward_kernel(QuantizedForwardCall) {
#if defined(__HIP_DEVICE_COMPILE__)  // The host pass sees gfx942's traits, which a gfx950 tile may not suit.
  const auto& [problem, operands, order] = first_parameter<QuantizedForwardCall>();
  static_assert(Config::kDType == kNativeFp8 && QuantizedLoader<Config>::Stages::kBytes <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[QuantizedLoader<Config>::Stages::kBytes];
  const WorkItem item = order.locate(problem, item_of_block(order.count(), problem.group_size()));
  if (!item.live) return;
  const Sequence& sequence = item.sequence;
  const QuantizedSequence start = locate_quantized(problem.geometry, operands.paged_rows_k, sequence.index);
  if (start.first_row_k < 0) return;
  const int first_query = item.tile * Config::kBlockQ;
  const Interval keys = Mask(problem.window, sequence).keys_of_any(first_query, Config::kBlockQ);
  const QuantizedHead<Config> head{problem, operands, sequence, start, item.head, item.head / problem.group_size(),
                                   keys.end};
  QuantizedForwardWave<Config> wave(head, first_query + wave_index() * kMfmaRows);
  if (!keys.empty()) wave.mainloop(keys, (LdsBytes)lds);
  wave.epilogue(!keys.empty());
#endif
}

template <class Config>
void launch_quantized_forward(const Problem& problem, const ForwardOperands& operands, const Launch& launch) {
  const WorkOrder order = query_order(problem, Config::kBlockQ, launch);
  launch_blocks(quantized_forward_kernel<Config>, "the quantized forward kernel", order.count(),
                QuantizedForwardTraits<Config>::kThreads, launch, QuantizedForwardCall{problem, operands, order});
}

}  // namespace fa::cdna
