// Scales, rounds and stores the gradients of a wave's own rows.
#pragma once

#include "amd/rdna/backward/mainloop.hpp"

namespace fa::rdna {

template <class Traits>
FA_DEVICE void store_gradients(const BackwardCall& call, const OwnRows<Traits>& own) {
  const auto& [problem, gradients, order] = call;
  const bool idle = Mask(problem.window, own.sequence).met_by<Traits::kStreams>(own.row()).empty();
  const int count = Traits::kOwnsKeys ? own.sequence.owned_k : own.sequence.len_q;
  own.row_in(Traits::kOwnsKeys ? gradients.dk : gradients.dq, count, problem.head_dim, own.channel_q())
      .template store<Traits::kDType>(own.dk_or_dq, problem.scale, idle);
  if constexpr (Traits::kOwnsKeys) {
    own.row_in(gradients.dv, count, problem.head_dim_v, own.channel_v())
        .template store<Traits::kDType>(own.dv, problem.dropout.keep_scale, idle);
  }
}

}  // namespace fa::rdna
