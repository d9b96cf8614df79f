// The forward kernel's epilogue: a warp normalises its 16 rows, and writes their LSE and output.
#pragma once

#include "core/schedule/forward_order.h"
#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm90/forward/softmax.cuh"
#include "nvidia/sm90/store_staged.cuh"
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
  const Origin origin;  // of the warp's first row
  const int warp;
  float out_scale[2] = {};

  // Writes the LSE, and finds the factors for store(). This needs no output, so it need not wait for the last P V.
  FA_DEVICE void finish_rows(const WorkTile& work, const RowTotals& totals) {
    if (__builtin_expect(is_part() || holds_several_heads(), false)) return finish_each_row(work, totals);
    RowResult rows[2];
    finish_two_rows(params.finisher, totals.offsets, {totals.sums[0].sum(), totals.sums[1].sum()}, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(half);
      out_scale[half] = rows[half].out_scale;
      if (lane_column() == 0 && row < params.rows) problem.lse.data[params.lse_offset + row] = rows[half].lse;
    }
  }

  FA_DEVICE bool is_part() const { return Config::kSplitsKeys && uniform(params.slot) >= 0; }

  template <int kBlocks>
  FA_DEVICE void store_part(const Accumulator (&out)[kBlocks]) const {
    store_float_rows(out, {1.f, 1.f}, order.parts.sums(params.slot, warp * kWarpRows), problem.head_dim_v,
                     params.rows > 0 ? kWarpRows : 0, problem.head_dim_v);
  }

  // `staging` is the warp's own. The warp must wait for its boxes to be read before it ends.
  template <int kBlocks, class Staging>
  FA_DEVICE void store_staged(const Accumulator (&out)[kBlocks], Staging& staging, const CUtensorMap& map) const {
    wait_until_boxes_are_read();
    __syncwarp();
    stage_rows<Config::kDType>(out, out_scale, staging, 0);
    // TMA drops the rows past the tensor's end, but not those past a sequence's.
    const bool by_tma = params.rows >= kWarpRows || origin.row + params.rows == problem.geometry.rows_q;
    if (__builtin_expect(__any_sync(kAllLanes, !by_tma || out_scale[0] == 0.f || out_scale[1] == 0.f), false)) {
      if (uniform(params.rows) <= 0) return;
      // A row that sees no key gets zeros, whatever it holds.
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (out_scale[half] == 0.f) staging.zero_rows(lane_row(half), lane_row(half) + 1, lane_index() % 4, 4);
      }
      __syncwarp();
      if (!uniform(by_tma)) {
#pragma unroll 1
        for (int panel = 0; panel < Staging::kPanels; ++panel) {
          copy_rows<uint16_t>(staging, panel, 0, params.rows, problem.out, origin, panel * kPanelChannels,
                              problem.head_dim_v);
        }
        return;
      }
    }
    fence_for_async_readers();
    __syncwarp();
    if (elected()) start_storing(staging, map, origin);
  }

  template <int kBlocks>
  FA_DEVICE void store_directly(const Accumulator (&out)[kBlocks]) const {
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
  FA_DEVICE bool holds_several_heads() const { return Config::kPacks == 1 && order.packing.queries.value < kWarpRows; }
  FA_DEVICE PackedRow packed_row(int row) const { return order.packing.row(warp * kWarpRows + row); }

  FA_DEVICE void finish_each_row(const WorkTile& work, const RowTotals& totals) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = totals.offsets[half], sum = totals.sums[half].sum();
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
