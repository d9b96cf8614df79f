// What the backward kernels for wide heads share: a block's item, its queries' statistics and its stores.
#pragma once

#include "core/schedule/work_order.h"
#include "core/softmax.h"
#include "nvidia/common/score_tile.cuh"

namespace fa::nvidia {

// A tile of resident rows, keys or queries, and the tiles of kStreamed rows that stream past it.
template <Features kFeatures, int kStreamed>
struct GradientItem {
  Sequence sequence;
  int head, first_row;  // of the resident rows
  int first_query_head, query_heads;
  Interval met;  // the streamed rows that some resident row meets
  // From the last tile to the first, and through the heads at each: blocks that start together then share their loads.
  // It is made from `met`, so its direction does not matter.
  WalkFor<kFeatures, Streams::kKeys, kStreamed, Order::kDescending> walk;

  FA_DEVICE static GradientItem of(const Problem& problem, const WorkItem& work, int rows, bool keys_resident) {
    const Mask mask(problem.window, work.sequence);
    const int first_row = work.tile * rows, heads = keys_resident ? problem.group_size() : 1;
    const Interval met = keys_resident ? mask.queries_of_any(first_row, rows) : mask.keys_of_any(first_row, rows);
    return {work.sequence,
            work.head,
            first_row,
            work.head * heads,
            heads,
            met,
            {met, problem.mask_plan.lists, work.sequence.index, work.head * heads, work.tile}};
  }

  // Stores one of the lane's two rows of a gradient, if the sequence owns it. A row that meets nothing becomes zeros.
  template <Streams kStreams, class Sums>
  FA_DEVICE void store(const Problem& problem, const Sums& sums, int half, int row, const Strided& gradient,
                       int channels, float scale) const {
    constexpr bool kIsKey = kStreams == Streams::kQueries;
    uint16_t* first = kIsKey ? gradient.at<uint16_t>(sequence.batch_k, sequence.begin_k + row, head)
                             : gradient.at<uint16_t>(sequence.batch_q, sequence.begin_q + row, head);
    const bool idle = Mask(problem.window, sequence).met_by<kStreams>(row).empty();
    sums.store(half, first, row < (kIsKey ? sequence.owned_k : sequence.len_q) ? channels : 0, idle ? 0.f : scale);
  }
};

// backward_offset() and delta. Past the sequence's end they make P zero.
FA_DEVICE float2 query_statistics(const Problem& problem, const Gradients& gradients, const Sequence& sequence,
                                  int query, int head) {
  if (query >= sequence.len_q) return {kInfinity, 0.f};
  const int row = sequence.begin_q + query;
  return {backward_offset(*problem.lse.at(sequence.batch_q, row, head)),
          *gradients.delta.at(sequence.batch_q, row, head)};
}

}  // namespace fa::nvidia
