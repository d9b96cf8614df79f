// The forward kernel's epilogue: a warp normalises its 16 rows, and writes their LSE and output.
#pragma once

#include "core/schedule/forward_order.h"
#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm90/forward/softmax.cuh"
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

// What the epilogue needs to know of a tile of rows. The producer works it out.
struct alignas(16) EpilogueParams {
  int64_t out_offset, lse_offset;  // of its first row
  RowFinisher finisher;
  int rows;       // live ones from the first on
  int slot = -1;  // as in ForwardItem
};

FA_DEVICE EpilogueParams epilogue_params(const Problem& problem, const WorkTile& work) {
  const Sequence& sequence = work.sequence;
  const Origin origin = query_origin(sequence, work.first_row, work.head);
  return {problem.out.offset(origin.entry, origin.row, origin.head),
          problem.lse.at(origin.entry, origin.row, origin.head) - problem.lse.data,
          RowFinisher(problem, sequence.index, work.head), sequence.len_q - work.first_row};
}

// A consumer warp's end of one item, in two halves. Usually its rows are consecutive queries of one head, and have seen
// all their keys. The other cases are off that path, and work out what they need from the item.
template <class Config>
struct Epilogue {
  const Problem& problem;
  const ForwardOrder& order;
  const EpilogueParams params;
  const int warp;
  float out_scale[2] = {};

  // Writes the LSE, and finds the factors for store(). This needs no output, so it runs under the last P V.
  template <class Softmax>
  FA_DEVICE void finish_rows(const WorkTile& work, const Softmax& softmax, float scale) {
    if (__builtin_expect(is_part() || holds_several_heads(), false)) return finish_each_row(work, softmax, scale);
    RowResult rows[2];
    softmax.finish(scale, params.finisher, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(half);
      out_scale[half] = rows[half].out_scale;
      if (lane_column() == 0 && row < params.rows) problem.lse.data[params.lse_offset + row] = rows[half].lse;
    }
  }

  template <int kBlocks>
  FA_DEVICE void store(const Accumulator (&out)[kBlocks]) const {
    if (__builtin_expect(is_part(), false)) {
      return store_float_rows(out, {1.f, 1.f}, order.parts.sums(params.slot, warp * kWarpRows), problem.head_dim_v,
                              params.rows > 0 ? kWarpRows : 0, problem.head_dim_v);
    }
    uint16_t* first_row = static_cast<uint16_t*>(problem.out.data) + params.out_offset;
    int64_t row_stride = problem.out.row_stride;
    int rows = params.rows;
    if (__builtin_expect(holds_several_heads(), false)) {
      // A lane's two rows are one query of two heads. It takes the stride and the start that lead to those.
      const PackedRow first = packed_row(0), upper = packed_row(lane_row(0)), lower = packed_row(lane_row(1));
      row_stride = (lower.head - upper.head) * (problem.out.head_stride / 8);
      first_row += problem.out.offset(0, upper.query, upper.head - first.head) - lane_row(0) * row_stride;
      rows = upper.query < rows ? 8 * (upper.live + lower.live) : 0;
    }
    store_rows<Config::kDType>(out, out_scale, first_row, row_stride, rows, problem.head_dim_v);
  }

 private:
  // The test of a constant spares most calls the wait for a shuffle.
  FA_DEVICE bool is_part() const { return Config::kSplitsKeys && order.parts.statistics && uniform(params.slot) >= 0; }
  FA_DEVICE bool holds_several_heads() const { return Config::kPacks == 1 && order.packing.queries.value < kWarpRows; }
  FA_DEVICE PackedRow packed_row(int row) const { return order.packing.row(warp * kWarpRows + row); }

  template <class Softmax>
  FA_DEVICE void finish_each_row(const WorkTile& work, const Softmax& softmax, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = softmax.row_offset(half, scale), sum = softmax.row_sum(half);
      if (is_part()) {
        if (lane_column() == 0)
          order.parts.store_statistics(params.slot, warp * kWarpRows + lane_row(half), offset, sum);
      } else {
        const PackedRow row = packed_row(lane_row(half));
        const bool writes = lane_column() == 0 && row.live && row.query < params.rows;
        const RowEnd end(problem, work.sequence, work.first_row + row.query, work.head + row.head);
        out_scale[half] = end.finish(offset, sum, writes).scale;
      }
    }
  }
};

}  // namespace fa::sm90
