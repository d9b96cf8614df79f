// Normalizes a wave's rows of O and stores them with their LSE, or leaves them as a part for the merge.
#pragma once

#include "amd/rdna/forward/mainloop.hpp"
#include "core/schedule/split.h"

namespace fa::rdna {

template <class Traits>
FA_DEVICE void ForwardWave<Traits>::epilogue(auto finish) const {
  const float sum = softmax_.row_sum();
  if (!rows_.live) return;
  const RowTarget target = finish(softmax_.row_offset(), sum, lane_half() == 0 && Waves::slice() == 0);
  const OwnRow row{target.data, problem_.head_dim_v, channel_v()};
  if (target.partial) {
    row.store<DType::kFp32>(out_, 1.f, sum == 0.f);
  } else {
    row.store<kDType>(out_, target.scale, sum == 0.f);
  }
}

}  // namespace fa::rdna
