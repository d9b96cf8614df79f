// Scales, rounds and stores the gradients of a wave's 32 own rows.
#pragma once

#include "amd/cdna/backward/own_rows.hpp"
#include "amd/cdna/backward/scores.hpp"

namespace fa::cdna {

// `head` is the own rows': a KV head, or a query head.
template <class Traits>
FA_DEVICE void store_gradients(const BackwardCall& call, const Sequence& sequence, int head,
                               const OwnRows<Traits>& own) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const bool idle = Mask(problem.window, sequence).met_by<Traits::kStreams>(own.first + lane_column()).empty();
  if constexpr (Traits::kSumsDkOrDq) {
    const Rows rows = Traits::kOwnsKeys ? key_rows(gradients.dk, sequence, head, problem.head_dim, sequence.owned_k)
                                        : query_rows(gradients.dq, sequence, head, problem.head_dim);
    store_wave_rows<Traits::kDType>(own.dk_or_dq, problem.scale * own.dk_or_dq_unit(), idle, rows, own.first);
  }
  if constexpr (Traits::kSumsDv) {
    const Rows rows = key_rows(gradients.dv, sequence, head, problem.head_dim_v, sequence.owned_k);
    const float factor = BackwardModifier<Traits>::dv_factor(problem) * own.dv_unit();
    store_wave_rows<Traits::kDType>(own.dv, factor, idle, rows, own.first);
  }
}

}  // namespace fa::cdna
