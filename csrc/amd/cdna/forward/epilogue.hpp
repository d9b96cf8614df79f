// Normalizes a wave's 32 rows of O, and stores them with their LSE.
#pragma once

#include "amd/cdna/forward/mainloop.hpp"

namespace fa::cdna {

template <class Traits>
FA_DEVICE void ForwardWave<Traits>::epilogue() const {
  const Sequence& sequence = item_.sequence;
  const RowResult row = RowFinisher(problem_, sequence.index, item_.head)(softmax_.row_offset(), softmax_.row_sum());
  if (query() >= sequence.len_q) return;
  if (lane_half() == 0) *problem_.lse.at(sequence.batch_q, sequence.begin_q + query(), item_.head) = row.lse;
  const GlobalTile out =
      query_rows(problem_.out, sequence, item_.head, problem_.head_dim_v).tile(first_query_, kMfmaRows);
  unrolled<2 * kOutTiles>([&](int index) FA_LAMBDA {
    // A row without keys is zero even if its neighbours saw a NaN.
    const Words<4> packed = pack_channels<kDType>(out_[index / 2], index % 2, row.out_scale);
    out.store(lane_column(), index / 2 * 32 + 16 * lane_half() + index % 2 * 8, modifier_.size ? packed : Words<4>{});
  });
}

}  // namespace fa::cdna
