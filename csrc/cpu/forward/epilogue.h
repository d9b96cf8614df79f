// Ends the forward pass for a row: into out and lse, or into a partial result that is merged later.
#pragma once

#include "core/softmax.h"
#include "cpu/staging.h"

namespace fa::cpu {
namespace {

// Returns the factor for the row's values.
FA_INLINE float write_lse(const Problem& problem, const Sequence& sequence, QueryRow place, float offset, float sum) {
  const RowResult result = RowFinisher(problem, sequence.index, place.head)(offset, sum);
  *place.in(problem.lse, sequence) = result.lse;
  return result.out_scale;
}

FA_ONE_COPY inline void write_row(const Problem& problem, const Sequence& sequence, QueryRow place, const float* values,
                                  float offset, float sum) {
  const float scale = write_lse(problem, sequence, place, offset, sum);
  char* out = place.in(problem.out, problem.dtype, sequence);
  if (sum == 0.f) {
    memset(out, 0, problem.head_dim_v * element_bytes(problem.dtype));
  } else {
    store_row(values, problem.head_dim_v, scale, problem.dtype, out);
  }
}

inline void keep_row(const Problem& problem, const float* values, float offset, float sum, PartialRow& partial) {
  memcpy(partial.values, values, round_up(problem.head_dim_v, kLanes) * sizeof(float));
  partial.offset = offset;
  partial.sum = sum;
}

inline void merge_splits(const Problem& problem, const Tile& tile, int splits, const PartialRow* partials) {
  for (int row = 0; row < tile.rows; ++row) {
    float offset = -kInfinity, sum = 0.f;
    for (int split = 0; split < splits; ++split) offset = max_of(offset, partials[split * tile.rows + row].offset);
    float values[kMaxChannels] = {};
    for (int split = 0; split < splits; ++split) {
      const PartialRow& partial = partials[split * tile.rows + row];
      if (partial.sum == 0.f) continue;
      const float weight = fast_exp2(partial.offset - offset_for(offset));
      sum += weight * partial.sum;
      add_row(partial.values, problem.head_dim_v, weight, values);
    }
    write_row(problem, tile.sequence, query_row(problem, tile, row), values, offset, sum);
  }
}

}  // namespace
}  // namespace fa::cpu
