// Normalizes a wave's 32 rows of O, and stores them with their LSE.
#pragma once

#include "amd/cdna/forward/mainloop.hpp"

namespace fa::cdna {

template <class Traits>
FA_DEVICE void ForwardWave<Traits>::epilogue() const {
  const Sequence& sequence = item_.sequence;
  const RowResult row = RowFinisher(problem_, sequence.index, item_.head)(softmax_.row_offset(), softmax_.row_sum());
  if (query() < sequence.len_q && lane_half() == 0)
    *problem_.lse.at(sequence.batch_q, sequence.begin_q + query(), item_.head) = row.lse;
  store_wave_rows<kDType>(out_, row.out_scale, !modifier_.layout.meets_any(),
                          query_rows(problem_.out, sequence, item_.head, problem_.head_dim_v), first_query_);
}

}  // namespace fa::cdna
