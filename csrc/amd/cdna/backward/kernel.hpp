// The backward pass over tiles of keys. A block sums dK and dV over every query head of its group, and adds its share
// of dQ to the fp32 accumulator unless the kernel in backward_dq/ is to compute that.
#pragma once

#include "amd/cdna/backward/epilogue.hpp"
#include "amd/cdna/backward/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

template <class Traits>
FA_DEVICE void sweep_queries(const BackwardCall& call, const WorkItem& item, LdsBytes lds) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const Sequence& sequence = item.sequence;
  const Mask mask(problem.window, sequence);
  const int first_key = item.tile * Traits::kBlockK;
  OwnRows<Traits> own;
  own.first = first_key + wave_index() * kMfmaRows;

  if (const Interval queries = mask.queries_of_any(first_key, Traits::kBlockK); !queries.empty()) {
    const Rows k = key_rows(problem.k, sequence, item.head, problem.head_dim, sequence.len_k);
    const Rows v = key_rows(problem.v, sequence, item.head, problem.head_dim_v, sequence.len_k);
    load_fragments(own.k_or_q, k.tile(own.first, kMfmaRows));
    if constexpr (Traits::kMakesDs) load_fragments(own.v_or_do, v.tile(own.first, kMfmaRows));
    if constexpr (Traits::kAddsDq) own.dq.load_keys(k.tile(first_key, Traits::kBlockK), lds);
    const int group = problem.group_size();
    int head = item.head * group;
    do {
      BackwardMainloop<Traits>(call, sequence, head, query_rows(problem.q, sequence, head, problem.head_dim),
                               query_rows(gradients.dout, sequence, head, problem.head_dim_v), in_steps(queries), own,
                               lds)
          .run();
    } while (++head < (item.head + 1) * group);
  }

  const bool idle = mask.queries_of(own.first + lane_column()).empty();
  if constexpr (Traits::kSumsDkOrDq) {
    const Rows dk = key_rows(gradients.dk, sequence, item.head, problem.head_dim, sequence.owned_k);
    store_gradient<Traits::kDType>(own.dk_or_dq, problem.scale, idle, dk, own.first);
  }
  if constexpr (Traits::kSumsDv) {
    const Rows dv = key_rows(gradients.dv, sequence, item.head, problem.head_dim_v, sequence.owned_k);
    store_gradient<Traits::kDType>(own.dv, BackwardModifier<Traits>::dv_factor(problem), idle, dv, own.first);
  }
}

// One sweep for each of kResults.
template <class Config, int... kResults>
FA_DEVICE void key_block() {
  constexpr int kBytes = std::max({BackwardMainloop<BackwardTraits<Config, kResults>>::kLdsUsed...});
  static_assert(kBytes <= kLdsBytes);
  __shared__ __attribute__((aligned(256))) char lds[kBytes];
  const BackwardCall& call = first_parameter<BackwardCall>();
  const WorkItem item = call.order.locate(call.problem, __builtin_amdgcn_workgroup_id_x());
  if (item.live) (sweep_queries<BackwardTraits<Config, kResults>>(call, item, (LdsBytes)lds), ...);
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
void launch_backward(const Problem& problem, const Gradients& gradients, const Launch& launch) {
  const WorkOrder order = whole_rounds(key_tile_order(problem, Config::kBlockK, kCacheBytes), 1);
  const auto kernel = gradients.dq_accumulator.data ? kernel_with_dq<Config>() : kernel_without_dq<Config>();
  launch_blocks(kernel, "the backward kernel", order.count(), Config::kBlockK / kMfmaRows * kWaveSize, launch,
                BackwardCall{problem, gradients, order});
}

}  // namespace fa::cdna
