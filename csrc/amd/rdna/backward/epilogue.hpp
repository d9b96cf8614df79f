// Scales, rounds and stores the gradients of a wave's own rows.
#pragma once

#include "amd/rdna/backward/mainloop.hpp"

namespace fa::rdna {

template <class Traits>
FA_DEVICE void BackwardWave<Traits>::epilogue(const BackwardCall& call) {
  refresh_uniform(first_);
  const auto& [problem, gradients, order] = call;
  const bool idle = Mask(problem.window, sequence_).met_by<kStreams>(row()).empty();
  const int count = kOwnsKeys ? sequence_.owned_k : sequence_.len_q;
  own_row(kOwnsKeys ? gradients.dk : gradients.dq, count, problem.head_dim, channel_q())
      .template store<kDType>(dk_or_dq_, problem.scale, idle);
  if constexpr (kOwnsKeys) {
    own_row(gradients.dv, count, problem.head_dim_v, channel_v())
        .template store<kDType>(dv_, problem.dropout.keep_scale, idle);
  }
}

}  // namespace fa::rdna
