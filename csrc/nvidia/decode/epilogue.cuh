// The decode kernels' epilogue: it ends a segment's rows, as output or as partial results for the merge kernel.
#pragma once

#include "nvidia/decode/gemm.cuh"

namespace fa::nvidia {

// Joins the warps that shared each row, and ends it. kLanes threads take a row.
template <class Config>
FA_DEVICE void finish_segment(const Problem& problem, const Split& split, const Segment& segment,
                              const WarpRoles& roles, const WarpResults<Config>& results) {
  constexpr int kLanes = Config::kBlockQ == kStepRows ? 16 : 8;
  const int lane = threadIdx.x % kLanes, rows_apart = roles.row_warps * kStepRows;
#pragma unroll 1
  for (int row = threadIdx.x / kLanes; row < segment.rows; row += kDecodeThreads / kLanes) {
    PartStatistics parts[kDecodeWarps];
    float top = -kInfinity, sum = 0.f, factors[kDecodeWarps];
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      parts[i] = i < roles.key_warps ? results.statistics[row + i * rows_apart] : PartStatistics{-kInfinity, 0.f};
      top = fmaxf(top, parts[i].offset);
    }
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      const float rescale = fast_exp2(parts[i].offset - offset_for(top));
      sum += rescale * parts[i].sum;
      factors[i] = rescale * DecodeGemms<Config>::kValueFactor;
    }
    const RowTarget target = finish_row(problem, split, segment, row, top, sum, lane == 0);
    Float4 totals[Config::kHeadDimV / (4 * kLanes)] = {};
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      if (i >= roles.key_warps) break;
      const Float4* sums = reinterpret_cast<const Float4*>(results.sums[row + i * rows_apart]) + lane;
#pragma unroll
      for (int j = 0; j < Config::kHeadDimV / kLanes; ++j) {
        totals[j / 4].value[j % 4] += factors[i] * sums[j / 4 * kLanes].value[j % 4];
      }
    }
#pragma unroll
    for (int j = 0; j < Config::kHeadDimV / (4 * kLanes); ++j) {
      const int channel = 4 * (lane + j * kLanes);
      if (channel < problem.head_dim_v) target.store<Config::kDType>(channel, totals[j]);
    }
  }
}

}  // namespace fa::nvidia
