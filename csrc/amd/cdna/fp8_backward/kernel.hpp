// The FP8 backward. One pass owns tiles of keys, and sums dK and dV over every query head of the group. Another owns
// tiles of queries, and sums dQ. Neither takes atomics, so the gradients are the same in every run.
#pragma once

#include "amd/cdna/fp8_backward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Traits>
FA_DEVICE void add_query_head(const Sequence& sequence, int head, int first_row, Interval queries,
                              OwnQuantizedRows<Traits>& own, LdsBytes lds) {
  const QuantizedBackwardCall& call = reread_first_parameter<QuantizedBackwardCall>();
  const BackwardOperands& operands = call.operands;
  const StreamedOperands streamed{operands.q, operands.dout, operands.q_transposed, operands.dout_transposed, head,
                                  first_row,  queries};
  QuantizedHeadSteps<Traits>(call, sequence, head, first_row, streamed, own, lds).run();
}

template <class Traits>
FA_DEVICE void sum_key_gradients(const WorkItem& item, int sweep, LdsBytes lds) {
  const QuantizedBackwardCall& call = reread_first_parameter<QuantizedBackwardCall>();
  const Problem& problem = call.problem;
  const BackwardOperands& operands = call.operands;
  const Sequence& sequence = item.sequence;
  const Mask mask(problem.window, sequence);
  const int first_key = item.tile * Traits::kOwnRows;
  OwnQuantizedRows<Traits> own;
  own.first = first_key + wave_index() * kMfmaRows;
  own.first_channel = sweep * Traits::kSumWidth;

  if (const Interval queries = mask.queries_of_any(first_key, Traits::kOwnRows); !queries.empty()) {
    const QuantizedSequence start = locate_quantized(problem.geometry, nullptr, sequence.index);
    own.k_or_q.load(operands.k, item.head, start.first_row_k + own.first);
    own.v_or_do.load(operands.v, item.head, start.first_row_k + own.first);
    const int group = problem.group_size();
    int head = item.head * group;
    do {
      add_query_head(sequence, head, start.first_row_q, queries, own, lds);
    } while (++head < (item.head + 1) * group);
  }

  const bool idle = mask.queries_of(own.first + lane_column()).empty();
  const auto rows = [&](const Strided& tensor, int width) FA_LAMBDA {
    return ResultRows(tensor, problem.dtype, sequence.batch_k, sequence.begin_k + own.first, item.head,
                      sequence.owned_k - own.first, width);
  };
  const float dv_factor = own.met_nan ? __builtin_nanf("") : BackwardModifier<Traits>::dv_factor(problem);
  own.dk_or_dq.store(rows(call.gradients.dk, problem.head_dim), own.first_channel, problem.scale, idle);
  own.dv.store(rows(call.gradients.dv, problem.head_dim_v), own.first_channel, dv_factor, idle);
}

template <class Traits>
FA_DEVICE void sum_query_gradient(const QuantizedBackwardCall& call, const WorkItem& item, LdsBytes lds) {
  const Problem& problem = call.problem;
  const BackwardOperands& operands = call.operands;
  const Sequence& sequence = item.sequence;
  const Mask mask(problem.window, sequence);
  const int first_query = item.tile * Traits::kOwnRows;
  OwnQuantizedRows<Traits> own;
  own.first = first_query + wave_index() * kMfmaRows;
  own.first_channel = 0;

  if (const Interval keys = mask.keys_of_any(first_query, Traits::kOwnRows); !keys.empty()) {
    const QuantizedSequence start = locate_quantized(problem.geometry, nullptr, sequence.index);
    own.k_or_q.load(operands.q, item.head, start.first_row_q + own.first);
    own.v_or_do.load(operands.dout, item.head, start.first_row_q + own.first);
    const int head_k = item.head / problem.group_size(), first_row = start.first_row_k;
    const StreamedOperands streamed{operands.k, operands.v, operands.k_transposed, operands.k_transposed, head_k,
                                    first_row,  keys};
    QuantizedHeadSteps<Traits>(call, sequence, item.head, start.first_row_q, streamed, own, lds).run();
  }

  const ResultRows dq(call.gradients.dq, problem.dtype, sequence.batch_q, sequence.begin_q + own.first, item.head,
                      sequence.len_q - own.first, problem.head_dim);
  own.dk_or_dq.store(dq, 0, problem.scale, mask.keys_of(own.first + lane_column()).empty());
}

template <class Traits>
FA_DEVICE void quantized_backward_block() {
  static_assert(QuantizedHeadSteps<Traits>::kLdsUsed * Traits::kWavesPerSimd <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[QuantizedHeadSteps<Traits>::kLdsUsed];
  const QuantizedBackwardCall& call = first_parameter<QuantizedBackwardCall>();
  const uint32_t index = Traits::kOwnsKeys ? __builtin_amdgcn_workgroup_id_x()
                                           : item_of_block(call.order.count(), call.problem.group_size());
  const WorkItem item = call.order.locate(call.problem, index);
  if (!item.live) return;
  if constexpr (Traits::kOwnsKeys) {
#pragma nounroll
    for (int sweep = 0; sweep < Traits::kSweeps; ++sweep) sum_key_gradients<Traits>(item, sweep, (LdsBytes)lds);
  } else {
    sum_query_gradient<Traits>(call, item, (LdsBytes)lds);
  }
}

template <class Traits>
__global__ __launch_bounds__(Traits::kThreads,
                             Traits::kWavesPerSimd) void quantized_backward_kernel(const QuantizedBackwardCall) {
  if constexpr (kDevicePass) quantized_backward_block<Traits>();
}

template <class Config>
void launch_quantized_backward(const Problem& problem, const Gradients& gradients, const BackwardOperands& operands,
                               const Launch& launch) {
  const auto run = [&]<class Traits>(Traits, const WorkOrder& order, const char* what) {
    launch_blocks(quantized_backward_kernel<Traits>, what, order.count(), Traits::kThreads, launch,
                  QuantizedBackwardCall{problem, gradients, operands, order});
  };
  run(QuantizedBackwardTraits<Config, true>{}, key_order(problem, kOperandRows, launch),
      "the FP8 kernel for dk and dv");
  run(QuantizedBackwardTraits<Config, false>{}, query_order(problem, kOperandRows, launch), "the FP8 kernel for dq");
}

}  // namespace fa::cdna
