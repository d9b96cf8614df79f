// The epilogue of any backward pass: gradients go from registers to global memory.
#pragma once

#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm90/backward/config.cuh"

namespace fa::sm90 {

// Stores a warp's rows of one gradient. A row that sees nothing becomes zeros.
template <class Pass, bool kAsFloats = false, int kBlocks>
FA_DEVICE void store_gradient(const Problem& problem, const WorkTile& work, int warp_row,
                              const Accumulator (&tile)[kBlocks], float factor, const Strided& tensor, int channels) {
  constexpr DType kDType = Pass::Config::kDType;
  constexpr bool kKeysResident = Pass::kKeysResident;
  const Sequence& sequence = work.sequence;
  const int first_row = work.first_row + warp_row;
  const Origin origin = (kKeysResident ? key_origin : query_origin)(sequence, first_row, work.head);
  const Mask mask(problem.window, sequence);
  float scale[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane_row(half);
    scale[half] = mask.met_by<kKeysResident ? Streams::kQueries : Streams::kKeys>(row).empty() ? 0.f : factor;
  }
  const int rows = (kKeysResident ? sequence.owned_k : sequence.len_q) - first_row;
  if constexpr (kAsFloats) {
    store_float_rows(tile, scale, tensor.at<float>(origin.entry, origin.row, origin.head), tensor.row_stride, rows,
                     channels);
  } else if constexpr (is_fp8(kDType)) {  // a kernel that multiplies FP8 writes any dtype
    store_rows_as(problem.dtype, tile, scale, tensor, tensor.offset(origin.entry, origin.row, origin.head), rows,
                  channels);
  } else {
    store_rows<kDType>(tile, scale, tensor.at<uint16_t>(origin.entry, origin.row, origin.head), tensor.row_stride, rows,
                       channels);
  }
}

// Stores dV and dK, or dQ.
template <class Pass, class DkOrDq, class Dv>
FA_DEVICE void store_gradients(const Problem& problem, const Gradients& gradients, const WorkTile& work, int warp_row,
                               const DkOrDq& dk_or_dq, const Dv& dv) {
  if constexpr (Pass::kWritesDv)
    store_gradient<Pass>(problem, work, warp_row, dv, problem.dropout.keep_scale, gradients.dv, problem.head_dim_v);
  if constexpr (Pass::kNeedsDs)
    store_gradient<Pass>(problem, work, warp_row, dk_or_dq, problem.scale,
                         Pass::kKeysResident ? gradients.dk : gradients.dq, problem.head_dim);
}

}  // namespace fa::sm90
