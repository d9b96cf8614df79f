// The backward pass for head sizes up to 512. Neither of its kernels takes atomics for dQ, dK or dV.
#pragma once

#include "amd/cdna/wide/backward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna::wide {

// This wave's slice of one head's rows, of the queries or of the first `keys` keys.
template <bool kOfKeys>
FA_DEVICE Rows slice_rows(const Strided& tensor, const Sequence& sequence, int head, int head_size, int keys) {
  const Slice slice = Slice::of_wave(head_size);
  const Strided sliced = slice.of<DType::kFp16>(tensor);
  const int width = scalar(slice.width);
  return kOfKeys ? key_rows(sliced, sequence, head, width, keys) : query_rows(sliced, sequence, head, width);
}

template <class Traits>
FA_DEVICE void store_gradients(const BackwardCall& call, const WorkItem& item, const OwnRows<Traits>& own) {
  const Problem& problem = call.problem;
  const Sequence& sequence = item.sequence;
  const int row = own.first + lane_column();
  const bool idle = Mask(problem.window, sequence).met_by<Traits::kStreams>(row).empty();
  const auto store = [&](const auto& sums, const Strided& tensor, int head_size, float factor) FA_LAMBDA {
    const Rows rows = Traits::kOwnsKeys ? key_rows(tensor, sequence, item.head, head_size, sequence.owned_k)
                                        : query_rows(tensor, sequence, item.head, head_size);
    store_slices<Traits::kDType>(sums, {const_cast<char*>(rows.at(row)), factor, false},
                                 Slice::of_wave(row < rows.count ? head_size : 0), idle);
  };
  store(own.dk_or_dq, Traits::kOwnsKeys ? call.gradients.dk : call.gradients.dq, problem.head_dim,
        problem.scale * own.dk_or_dq_unit());
  if constexpr (Traits::kOwnsKeys) {
    store(own.dv, call.gradients.dv, problem.head_dim_v, BackwardModifier<Traits>::dv_factor(problem) * own.dv_unit());
  }
}

template <class Traits>
FA_DEVICE void backward_block() {
  constexpr bool kOwnsKeys = Traits::kOwnsKeys;
  __shared__ __attribute__((aligned(256))) char lds[kLdsUsed];
  const BackwardCall& call = first_parameter<BackwardCall>();
  const Problem& problem = call.problem;
  const int group = problem.group_size();
  const WorkItem item = call.order.locate(problem, item_of_block(call.order.count(), kOwnsKeys ? 1 : group));
  if (!item.live) return;
  const Sequence& sequence = item.sequence;
  OwnRows<Traits> own(item.tile * kMfmaRows);

  const int first_head = kOwnsKeys ? item.head * group : item.head, heads = kOwnsKeys ? group : 1;
  const Interval streamed = uniform(Mask(problem.window, sequence).met_by_any<Traits::kStreams>(own.first, kMfmaRows));
  const typename Traits::Walk walk(streamed, problem.mask_plan.lists, sequence.index, first_head, item.tile);
  if (!walk.empty()) {
    const Strided& dout = call.gradients.dout;
    own.load(
        slice_rows<kOwnsKeys>(kOwnsKeys ? problem.k : problem.q, sequence, item.head, problem.head_dim, sequence.len_k),
        slice_rows<kOwnsKeys>(kOwnsKeys ? problem.v : dout, sequence, item.head, problem.head_dim_v, sequence.len_k),
        nullptr);
    unrolled<kSliceDepth>([&](int index) FA_LAMBDA {
      keep_in_agprs(own.k_or_q[index]);
      keep_in_agprs(own.v_or_do[index]);
    });
    const auto heads_of = [&](Strided tensor, int head_size) FA_LAMBDA {
      const int first = kOwnsKeys ? first_head : first_head / group;
      return [=, &sequence](int member) FA_LAMBDA {
        return slice_rows<!kOwnsKeys>(tensor, sequence, first + member, head_size, streamed.end);
      };
    };
    const auto q_or_k = heads_of(kOwnsKeys ? problem.q : problem.k, problem.head_dim);
    const auto do_or_v = heads_of(kOwnsKeys ? dout : problem.v, problem.head_dim_v);
    own.measure_streamed(walk, heads, q_or_k, do_or_v, nullptr);
    for (int member = 0; member < heads; ++member) {
      add_head(reread_first_parameter<BackwardCall>(), sequence, first_head + member, q_or_k(member), do_or_v(member),
               walk, streamed.end, own, Patches((LdsBytes)lds));
    }
  }
  store_gradients(reread_first_parameter<BackwardCall>(), item, own);
}

template <class Config, bool kOwnsKeys>
__global__ __launch_bounds__(kThreads, 1) void backward_kernel(const BackwardCall) {
  if constexpr (kDevicePass) backward_block<BackwardTraits<Config, kOwnsKeys>>();
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  const auto run = [&](auto kernel, const char* what, const WorkOrder& order, Streams streams) {
    launch_blocks(kernel, what, order.count(), kThreads, launch,
                  BackwardCall{with_mask_plan<Config>(problem, streams, launch), gradients, order});
  };
  run(backward_kernel<Config, true>, "the kernel for dk and dv", key_order(problem, kMfmaRows, launch),
      Streams::kQueries);
  run(backward_kernel<Config, false>, "the kernel for dq", query_order(problem, kMfmaRows, launch), Streams::kKeys);
}

}  // namespace fa::cdna::wide
