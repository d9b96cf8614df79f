// Normalizes a wave's 32 rows of O and stores them with their LSE, or leaves them as a part for the merge.
#pragma once

#include "amd/cdna/forward/mainloop.hpp"

namespace fa::cdna {

template <class Traits>
FA_DEVICE void ForwardWave<Traits>::epilogue() const {
  int row = first_row() + lane_column();
  refresh(row);  // or the compiler would keep the prologue's results through the main loop
  const PackedRow packed = order_.packing.row(row);
  const int query = item_.first_query + packed.query;
  const bool live = packed.live && query < item_.sequence.len_q, writes_statistics = live && lane_half() == 0;
  const float offset = softmax_.row_offset(), sum = softmax_.row_sum();

  RowTarget target;
  if (Traits::kSplitsKeys && item_.slot >= 0) {
    if (writes_statistics) order_.parts.store_statistics(item_.slot, row, offset, sum);
    target = {order_.parts.sums(item_.slot, row), 1.f, true};
  } else {
    target = RowEnd(problem_, item_.sequence, query, item_.head + packed.head).finish(offset, sum, writes_statistics);
  }
  // A row without keys is zero even if its neighbours saw a NaN.
  store_lane_row<kDType, Traits::kHeadDimV, 16>(target, live ? problem_.head_dim_v : 0, [&](int index) FA_LAMBDA {
    return sum == 0.f ? 0.f : out_[index / 16][element_of_channel(index % 16)];
  });
}

}  // namespace fa::cdna
