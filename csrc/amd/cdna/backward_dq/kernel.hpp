// dQ for deterministic calls: a block owns a tile of queries and sums over their keys in order, with no atomics.
// Its traits, loader, main loop and epilogue are those in backward/, with the sides swapped.
#pragma once

#include "amd/cdna/backward/epilogue.hpp"
#include "amd/cdna/backward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Config>
FA_DEVICE void query_block() {
  using Traits = BackwardTraits<Config, kDq>;
  using Mainloop = BackwardMainloop<Traits>;
  static_assert(Mainloop::kLdsUsed <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[Mainloop::kLdsUsed];
  const BackwardCall& call = first_parameter<BackwardCall>();
  const Problem& problem = call.problem;
  const WorkItem item = call.order.locate(problem, item_of_block(call.order.count(), problem.group_size()));
  if (!item.live) return;
  const Sequence& sequence = item.sequence;
  const Mask mask(problem.window, sequence);
  OwnRows<Traits> own(item.tile * Config::kBlockQ);
  const auto rows = [&](const Strided& tensor, int width)
                        FA_LAMBDA { return query_rows(tensor, sequence, item.head, width); };

  const Interval keys = uniform(mask.keys_of_any(own.block_first, Config::kBlockQ));
  const typename Traits::Walk walk(keys, problem.mask_plan.lists, sequence.index, item.head, item.tile);
  if (!walk.empty()) {
    own.load(rows(problem.q, problem.head_dim), rows(call.gradients.dout, problem.head_dim_v), (LdsBytes)lds);
    const int head_k = item.head / problem.group_size();
    const auto k = [&](int) FA_LAMBDA { return key_rows(problem.k, sequence, head_k, problem.head_dim, keys.end); };
    const auto v = [&](int) FA_LAMBDA { return key_rows(problem.v, sequence, head_k, problem.head_dim_v, keys.end); };
    own.measure_streamed(walk, 1, k, v, (LdsBytes)lds);
    Mainloop(reread_first_parameter<BackwardCall>(), sequence, item.head, k(0), v(0), walk, keys.end, own,
             (LdsBytes)lds)
        .run();
  }
  store_gradients(reread_first_parameter<BackwardCall>(), sequence, item.head, own);
}

template <class Config>
__global__ __launch_bounds__(Config::kBlockQ / kMfmaRows * kWaveSize,
                             Config::kWavesPerSimd) void backward_dq_kernel(const BackwardCall) {
  if constexpr (kDevicePass) query_block<Config>();
}

template <class Config>
void launch_query_blocks(void (*kernel)(BackwardCall), const Problem& problem, const Gradients& gradients,
                         const Launch& launch) {
  const WorkOrder order = query_order(problem, Config::kBlockQ, launch);
  launch_blocks(kernel, "the kernel for dq", order.count(), Config::kBlockQ / kMfmaRows * kWaveSize, launch,
                BackwardCall{with_mask_plan<Config>(problem, Streams::kKeys, launch), gradients, order});
}

template <class Config>
void launch_backward_dq(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  launch_query_blocks<Config>(backward_dq_kernel<Config>, problem, gradients, launch);
}

}  // namespace fa::cdna
