// The FP8 backward on gfx12, as two kernels. In one a block owns a tile of keys, and sums dK and dV over every query
// head of its group. In the other it owns a tile of queries, and sums dQ. Neither takes atomics.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/rdna/fp8_backward/mainloop.hpp"

namespace fa::rdna {

template <class Sweep>
FA_DEVICE void run_sweep(const Sequence& sequence, int own_head, int first, int first_channel,
                         typename Sweep::Shared& shared) {
  const auto call = []() FA_LAMBDA -> auto& { return reread_first_parameter<QuantizedBackwardCall>(); };
  const Problem& problem = call().problem;
  QuantizedBackwardWave<Sweep> wave(sequence, own_head, first, first_channel);
  const Interval range = uniform(Mask(problem.window, sequence).met_by_any<Sweep::kStreams>(first, Sweep::kOwnRows));
  if (!range.empty()) {
    const QuantizedSequence start = uniform_record(locate_quantized(problem.geometry, nullptr, sequence.index));
    wave.load(call().operands, start);
    const int heads = Sweep::kOwnsKeys ? uniform(problem.group_size()) : 1;
    int member = 0;
    do {
      wave.mainloop(call(), start, own_head * heads + member, range, shared);
    } while (++member < heads);
  }
  wave.epilogue(call());
}

template <class Traits>
FA_DEVICE void quantized_backward_block() {
  __shared__ typename Traits::Shared shared;
  const QuantizedBackwardCall& call = first_parameter<QuantizedBackwardCall>();
  const WorkItem item = call.order.locate(call.problem, __builtin_amdgcn_workgroup_id_x());
  if (!item.live) return;
  const Sequence sequence = uniform_record(item.sequence);
  const int first = uniform(item.tile * Traits::kOwnRows), head = uniform(item.head);
  if constexpr (Traits::kDvApart) run_sweep<Sweep<Traits, false, true>>(sequence, head, first, 0, shared);
#pragma nounroll
  for (int channel = 0; channel < Traits::kWidth; channel += Traits::kDsChannels) {
    run_sweep<Sweep<Traits, true, Traits::kOwnsKeys && !Traits::kDvApart>>(sequence, head, first, channel, shared);
  }
}

template <class Traits>
__global__ __launch_bounds__(Traits::kThreads) void quantized_backward_kernel(QuantizedBackwardCall) {
  if constexpr (kDevicePass) quantized_backward_block<Traits>();
}

template <class Config>
void launch_quantized_backward(const Problem& problem, const Gradients& gradients, const BackwardOperands& operands,
                               const Launch& launch) {
  const auto run = [&]<class Traits>(Traits, const char* what, const WorkOrder& tiles) {
    const WorkOrder order = listed(tiles, problem, launch);
    launch_blocks(quantized_backward_kernel<Traits>, what, order.count(), Traits::kThreads, launch,
                  QuantizedBackwardCall{problem, gradients, operands, order});
  };
  run(QuantizedBackwardTraits<Config, true>{}, "the FP8 kernel for dk and dv",
      key_tile_order(problem, Config::kBlockK, kCacheBytes));
  run(QuantizedBackwardTraits<Config, false>{}, "the FP8 kernel for dq",
      query_tile_order(problem, Config::kBlockK, kCacheBytes));
}

}  // namespace fa::rdna
