// The forward kernel's epilogue: a warp normalises its 16 rows, and writes their LSE and output.
#pragma once

#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm90/forward/softmax.cuh"
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

// What the epilogue needs to know of a tile of rows. The producer works it out.
struct alignas(16) EpilogueParams {
  int64_t out_offset, lse_offset;  // of its first row
  RowFinisher finisher;
  int rows;  // live ones from the first on
};

FA_DEVICE EpilogueParams epilogue_params(const Problem& problem, const WorkTile& work) {
  const Sequence& sequence = work.sequence;
  const Origin origin = query_origin(sequence, work.first_row, work.head);
  return {problem.out.offset(origin.entry, origin.row, origin.head),
          problem.lse.at(origin.entry, origin.row, origin.head) - problem.lse.data,
          RowFinisher(problem, sequence.index, work.head), sequence.len_q - work.first_row};
}

// Writes the LSE, and finds the factors for store_out(). This needs no output, so it runs under the last P V.
template <class Softmax>
FA_DEVICE void finish_rows(const Problem& problem, const EpilogueParams& epilogue, const Softmax& softmax, float scale,
                           float (&out_scale)[2]) {
  RowResult rows[2];
  softmax.finish(scale, epilogue.finisher, rows);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row(half);
    out_scale[half] = rows[half].out_scale;
    if (lane_column() == 0 && row < epilogue.rows) problem.lse.data[epilogue.lse_offset + row] = rows[half].lse;
  }
}

template <DType kDType, int kBlocks>
FA_DEVICE void store_out(const Problem& problem, const EpilogueParams& epilogue, const Accumulator (&out)[kBlocks],
                         const float (&out_scale)[2]) {
  uint16_t* first_row = static_cast<uint16_t*>(problem.out.data) + epilogue.out_offset;
  store_rows<kDType>(out, out_scale, first_row, problem.out.row_stride, epilogue.rows, problem.head_dim_v);
}

}  // namespace fa::sm90
