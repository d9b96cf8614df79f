// Normalizes a wave's 32 rows of O, applies V's scales, and stores the rows with their LSE.
#pragma once

#include "amd/cdna/fp8_forward/mainloop.hpp"
#include "amd/cdna/result_rows.hpp"

namespace fa::cdna {

template <class Config>
FA_DEVICE void QuantizedForwardWave<Config>::epilogue(bool attended) {
  const Problem& problem = head_.problem;
  const Sequence& sequence = head_.sequence;
  const float shift = attended ? head_.terms(live_query()).shift * modifier_.variant.scale_log2 : 0.f;
  const RowResult row =
      RowFinisher(problem, sequence.index, head_.head)(softmax_.row_offset() + shift, softmax_.row_sum());
  if (query() >= sequence.len_q) return;
  if (lane_half() == 0) *problem.lse.at(sequence.batch_q, sequence.begin_q + query(), head_.head) = row.lse;
  const Buffer scales(head_.value_scales(), attended ? Traits::kWidth * 4 : 0);
  unrolled<kOutTiles * kAccumulatorSize / 4>([&](int quad) FA_LAMBDA {
    const int tile = quad / 4, element = quad % 4 * 4;
    const auto four = scales.load<Vector<float, 4>>((32 * tile + 16 * lane_half() + element) * 4);
    // A row without keys is zero even if its neighbours saw a NaN.
    unrolled<4>([&](int index) FA_LAMBDA {
      out_[tile][element + index] =
          modifier_.layout.meets_any() ? out_[tile][element + index] * row.out_scale * four[index] : 0.f;
    });
    // Left to itself, the compiler would hold all the scales at once, in as many registers as O.
    if (quad % 4 == 3) refresh(out_[tile]);
    if (quad % 16 == 15) pin_order();
  });
  ResultRows(problem.out, problem.dtype, sequence.batch_q, sequence.begin_q + first_query_, head_.head,
             sequence.len_q - first_query_, problem.head_dim_v)
      .store(out_);
}

}  // namespace fa::cdna
