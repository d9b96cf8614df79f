// dQ for deterministic calls: a block owns a tile of queries and sums over their keys in order, with no atomics.
// Its traits, loader, main loop and epilogue are those in backward/, with the sides swapped.
#pragma once

#include "amd/cdna/backward/epilogue.hpp"
#include "amd/cdna/backward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Config>
FA_DEVICE void query_block() {
  using Mainloop = BackwardMainloop<BackwardTraits<Config, kDq>>;
  static_assert(Mainloop::kLdsUsed <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[Mainloop::kLdsUsed];
  const BackwardCall& call = first_parameter<BackwardCall>();
  const Problem& problem = call.problem;
  const WorkItem item = call.order.locate(problem, item_of_block(call.order.count(), problem.group_size()));
  if (!item.live) return;
  const Sequence& sequence = item.sequence;
  const Mask mask(problem.window, sequence);
  const int first_query = item.tile * Config::kBlockQ;
  OwnRows<BackwardTraits<Config, kDq>> own;
  own.first = first_query + wave_index() * kMfmaRows;
  const auto rows = [&](const Strided& tensor, int width)
                        FA_LAMBDA { return query_rows(tensor, sequence, item.head, width); };

  if (const Interval keys = mask.keys_of_any(first_query, Config::kBlockQ); !keys.empty()) {
    load_fragments(own.k_or_q, rows(problem.q, problem.head_dim).tile(own.first, kMfmaRows));
    load_fragments(own.v_or_do, rows(call.gradients.dout, problem.head_dim_v).tile(own.first, kMfmaRows));
    const int head_k = item.head / problem.group_size();
    Mainloop(call, sequence, item.head, key_rows(problem.k, sequence, head_k, problem.head_dim, keys.end),
             key_rows(problem.v, sequence, head_k, problem.head_dim_v, keys.end), in_steps(keys), own, (LdsBytes)lds)
        .run();
  }
  store_gradient<Config::kDType>(own.dk_or_dq, problem.scale, mask.keys_of(own.first + lane_column()).empty(),
                                 rows(call.gradients.dq, problem.head_dim), own.first);
}

template <class Config>
__global__ __launch_bounds__(Config::kBlockQ / kMfmaRows * kWaveSize,
                             Config::kWavesPerSimd) void backward_dq_kernel(const BackwardCall) {
  if constexpr (kDevicePass) query_block<Config>();
}

template <class Config>
void launch_backward_dq(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  const WorkOrder order = whole_rounds(query_tile_order(problem, Config::kBlockQ, kCacheBytes), problem.group_size());
  launch_blocks(backward_dq_kernel<Config>, "the kernel for dq", order.count(), Config::kBlockQ / kMfmaRows * kWaveSize,
                launch, BackwardCall{problem, gradients, order});
}

}  // namespace fa::cdna
