// The backward pass over tiles of keys. A block sums dK and dV over every query head of its group, and adds its share
// of dQ to the fp32 accumulator unless the kernel in backward_dq/ is to compute that.
#pragma once

#include "amd/cdna/backward/epilogue.hpp"
#include "amd/cdna/backward/mainloop.hpp"
#include "amd/cdna/backward_dq/kernel.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Traits>
FA_DEVICE void sweep_queries(const WorkItem& item, LdsBytes lds) {
  const auto& call = reread_first_parameter<BackwardCall>();
  const Problem& problem = call.problem;
  const Sequence& sequence = item.sequence;
  OwnRows<Traits> own(item.tile * Traits::kBlockK);

  const Interval queries = uniform(Mask(problem.window, sequence).queries_of_any(own.block_first, Traits::kBlockK));
  const int group = problem.group_size(), first_head = item.head * group;
  const typename Traits::Walk walk(queries, problem.mask_plan.lists, sequence.index, first_head, item.tile);
  if (!walk.empty()) {
    own.load(key_rows(problem.k, sequence, item.head, problem.head_dim, sequence.len_k),
             key_rows(problem.v, sequence, item.head, problem.head_dim_v, sequence.len_k), lds);
    // These copy what they read, so that the lanes' offsets are computed once and not for each head.
    const auto heads_of = [&](Strided tensor, int width) FA_LAMBDA {
      return [=, &sequence](int member) FA_LAMBDA { return query_rows(tensor, sequence, first_head + member, width); };
    };
    const auto q = heads_of(problem.q, problem.head_dim), dout = heads_of(call.gradients.dout, problem.head_dim_v);
    own.measure_streamed(walk, group, q, dout, lds);
    int member = 0;
    do {
      BackwardMainloop<Traits>(reread_first_parameter<BackwardCall>(), sequence, first_head + member, q(member),
                               dout(member), walk, queries.end, own, lds)
          .run();
    } while (++member < group);
  }
  store_gradients(reread_first_parameter<BackwardCall>(), sequence, item.head, own);
}

// One sweep for each of kResults.
template <class Config, int... kResults>
FA_DEVICE void key_block() {
  constexpr int kBytes = std::max({BackwardMainloop<BackwardTraits<Config, kResults>>::kLdsUsed...});
  static_assert(kBytes <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[kBytes];
  const BackwardCall& call = first_parameter<BackwardCall>();
  const WorkItem item = call.order.locate(call.problem, __builtin_amdgcn_workgroup_id_x());
  if (item.live) (sweep_queries<BackwardTraits<Config, kResults>>(item, (LdsBytes)lds), ...);
}

template <class Config, int... kResults>
__global__ __launch_bounds__(Config::kBlockK / kMfmaRows * kWaveSize,
                             Config::kWavesPerSimd) void backward_kernel(const BackwardCall) {
  if constexpr (kDevicePass) key_block<Config, kResults...>();
}

// At large head sizes the registers, or LDS, do not hold what all three gradients need, and a block makes two sweeps.
template <class Config>
auto kernel_with_dq() {
  if constexpr (Config::kHalvesDq) {
    return backward_kernel<Config, kDk | kLowerDq, kDv | kUpperDq>;
  } else if constexpr (Config::kTwoSweeps) {
    return backward_kernel<Config, kDk | kDq, kDv>;
  } else {
    return backward_kernel<Config, kDk | kDv | kDq>;
  }
}

template <class Config>
auto kernel_without_dq() {
  if constexpr (Config::kHeadDimV > 128) {
    return backward_kernel<Config, kDk, kDv>;
  } else {
    return backward_kernel<Config, kDk | kDv>;
  }
}

template <class Config>
struct OwningQueries : Config {
  static constexpr int kBlockQ = Config::kBlockK, kBlockK = Config::kBlockQ;
};

// An instance that has no registers for its share of dQ holds the kernel for dQ too.
template <class Config, bool kOwnsKeys>
__global__ __launch_bounds__(Config::kBlockK / kMfmaRows * kWaveSize,
                             Config::kWavesPerSimd) void backward_pair_kernel(const BackwardCall) {
  if constexpr (kDevicePass && kOwnsKeys) key_block<Config, kDk, kDv>();
  if constexpr (kDevicePass && !kOwnsKeys) query_block<OwningQueries<Config>>();
}

template <class Config>
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  constexpr int kRows = Config::kBlockK, kThreads = kRows / kMfmaRows * kWaveSize;
  const BackwardCall call{with_mask_plan<Config>(problem, Streams::kQueries, launch), gradients,
                          key_order(problem, kRows, launch)};
  if constexpr (Config::kWritesDq) {
    launch_blocks(backward_pair_kernel<Config, true>, "the kernel for dk and dv", call.order.count(), kThreads, launch,
                  call);
    launch_query_blocks<OwningQueries<Config>>(backward_pair_kernel<Config, false>, problem, gradients, launch);
  } else {
    const auto kernel = gradients.dq_accumulator.data ? kernel_with_dq<Config>() : kernel_without_dq<Config>();
    launch_blocks(kernel, "the backward kernel", call.order.count(), kThreads, launch, call);
  }
}

}  // namespace fa::cdna
