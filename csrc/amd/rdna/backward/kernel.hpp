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
  const int first = uniform(item.tile * Traits::kOwnRows), own_head = uniform(item.head);
  BackwardWave<Traits> wave(sequence, own_head, first);
  const Interval range =
      uniform(Mask(call.problem.window, sequence).met_by_any<Traits::kStreams>(first, Traits::kOwnRows));
  if (!range.empty()) {
    wave.load(call);
    const int heads = Traits::kOwnsKeys ? call.problem.group_size() : 1;
    int member = 0;
    do {
      const BackwardCall& again = reread_first_parameter<BackwardCall>();
      const int head = own_head * heads + member;
      wave.mainloop(again.problem, head, streamed_rows<Traits>(again, sequence, head, range.end), range, shared);
    } while (++member < heads);
  }
  wave.epilogue(reread_first_parameter<BackwardCall>());
}

template <class Traits>
__global__ __launch_bounds__(Traits::Waves::kThreads) void backward_kernel(BackwardCall) {
  if constexpr (kDevicePass) backward_block<Traits>();
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  const auto run = [&]<class Traits>(Traits, const char* what, const WorkOrder& order) {
    launch_blocks(backward_kernel<Traits>, what, order.count(), Traits::Waves::kThreads, launch,
                  BackwardCall{problem, gradients, order});
  };
  run(BackwardTraits<Config, true>{}, "the kernel for dk and dv",
      key_tile_order(problem, Config::kBlockK, kCacheBytes));
  run(BackwardTraits<Config, false>{}, "the kernel for dq", query_tile_order(problem, Config::kDqRows, kCacheBytes));
}

}  // namespace fa::rdna
