// Normalizes a wave's rows of O and stores them with their LSE, or stores its part of them for the merge kernel.
#pragma once

#include "amd/rdna/forward/mainloop.hpp"

namespace fa::rdna {

template <class Traits>
FA_DEVICE void ForwardWave<Traits>::epilogue(auto finish) const {
  const float sum = softmax_.row_sum();
  if (Waves::first_row() + static_cast<int>(lane_column()) >= segment_.rows) return;
  const RowTarget target = finish(segment_, row_, softmax_.row_offset(), sum, lane_half() == 0 && Waves::slice() == 0);
  const OwnRow row{target.data, problem_.head_dim_v, Waves::slice() * Traits::kSliceV};
  if (target.partial) {
    row.store<DType::kFp32>(out_, 1.f, sum == 0.f);
  } else {
    row.store<kDType>(out_, target.scale, sum == 0.f);
  }
}

// Takes a block through a segment, with the keys of KV head `head_k`.
template <class Traits>
FA_DEVICE void attend(const Problem& problem, const Segment& found, int head_k, const ck_tile::mdiv& page_size,
                      typename Traits::Shared& shared, auto finish) {
  const Segment segment = uniform_record(found);
  ForwardWave<Traits> wave(problem, segment);
  const Interval keys =
      uniform(Mask(problem.window, segment.sequence)
                  .keys_of_any(segment.query(0), segment.queries())
                  .overlap({segment.tiles.begin * Traits::kBlockK, segment.tiles.end * Traits::kBlockK}));
  if (!keys.empty()) wave.mainloop({problem, segment.sequence, page_size, uniform(head_k), keys}, shared);
  wave.epilogue(finish);
}

}  // namespace fa::rdna
