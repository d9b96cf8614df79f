// The backward pass, as two kernels. In one a block owns a tile of keys, and sums dK and dV over every query head of
// its group. In the other it owns a tile of queries, and sums dQ. Each sums in a fixed order, so the pass is
// deterministic.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/rdna/backward/epilogue.hpp"

namespace fa::rdna {

template <class Traits>
FA_DEVICE StreamedRows streamed_rows(const BackwardCall& call, const Sequence& sequence, int query_head, int end) {
  const auto& [problem, gradients, order] = call;
  const auto rows = [&](const Strided& of_queries, const Strided& of_keys, int width) FA_LAMBDA {
    return Traits::kOwnsKeys ? query_rows(of_queries, sequence, query_head, width)
                             : key_rows(of_keys, sequence, query_head / problem.group_size(), width, end);
  };
  return {rows(problem.q, problem.k, problem.head_dim), rows(gradients.dout, problem.v, problem.head_dim_v),
          problem.lse.at(sequence.batch_q, sequence.begin_q, query_head),
          gradients.delta.at(sequence.batch_q, sequence.begin_q, query_head), sequence.len_q};
}

template <class Traits>
FA_DEVICE void backward_block() {
  __shared__ typename Traits::Shared shared;
  const BackwardCall& call = first_parameter<BackwardCall>();
  const WorkItem item = call.order.locate(call.problem, __builtin_amdgcn_workgroup_id_x());
  if (!item.live) return;
  const Sequence sequence = uniform_record(item.sequence);
  const int tile = uniform(item.tile), first = tile * Traits::kOwnRows;
  OwnRows<Traits> own(sequence, uniform(item.head), first);
  const Interval range =
      uniform(Mask(call.problem.window, sequence).met_by_any<Traits::kStreams>(first, Traits::kOwnRows));
  if (!range.empty()) {
    own.load(call);
    const int heads = Traits::kOwnsKeys ? call.problem.group_size() : 1;
    StreamedRows rows = streamed_rows<Traits>(call, sequence, own.head * heads, range.end);
    int member = 0;
    do {
      // Apart from the loads' offsets, each head starts afresh, or what they share would fill the main loop's
      // registers.
      const BackwardCall& again = reread_first_parameter<BackwardCall>();
      refresh_uniform(own.first);
      const int head = own.head * heads + member;
      const typename Traits::Walk walk(range, again.problem.mask_plan.lists, sequence.index, head, tile);
      BackwardMainloop<Traits>(again.problem, head, rows, walk, own, shared).run();
      rows.next_head(reread_first_parameter<BackwardCall>());
    } while (++member < heads);
  }
  refresh_uniform(own.first);
  store_gradients(reread_first_parameter<BackwardCall>(), own);
}

template <class Traits>
__global__ __launch_bounds__(Traits::Waves::kThreads) void backward_kernel(BackwardCall) {
  if constexpr (kDevicePass) backward_block<Traits>();
}

template <class Traits>
void launch_over(const WorkOrder& order, const char* what, Problem problem, const Gradients& gradients,
                 const Launch& launch) {
  if constexpr (has_any(Traits::kFeatures, kTileMask)) {
    const int heads = Traits::kOwnsKeys ? problem.group_size() : 1;
    problem.mask_plan = plan_mask(problem, {Traits::kStreams, Traits::kOwnRows, Traits::kTileRows, heads}, launch);
  }
  const BackwardCall call{problem, gradients, listed(order, problem, launch)};
  launch_blocks(backward_kernel<Traits>, what, call.order.count(), Traits::Waves::kThreads, launch, call);
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  launch_over<BackwardTraits<Config, true>>(key_tile_order(problem, Config::kBlockK, kCacheBytes),
                                            "the kernel for dk and dv", problem, gradients, launch);
  launch_over<BackwardTraits<Config, false>>(query_tile_order(problem, Config::kDqRows, kCacheBytes),
                                             "the kernel for dq", problem, gradients, launch);
}

}  // namespace fa::rdna
