// Variants, masks and the online softmax on a warp's scores, when its rows are a Segment's and so may each belong to
// another head. Kernels for wide heads use it. They have no registers to spare, so it keeps nothing of the variant or
// the mask from one tile to the next.
#pragma once

#include "core/schedule/split.h"
#include "core/schedule/work_order.h"
#include "nvidia/common/score_tile.cuh"

namespace fa::nvidia {

// A tile of query rows, and the tiles of keys that stream past it.
template <Features kFeatures, int kBlockK>
struct PackedItem {
  Segment segment;
  int head_k;
  Interval seen;  // the keys that some row sees
  WalkFor<kFeatures, Streams::kKeys, kBlockK> walk;

  // For a decode kernel.
  FA_DEVICE static PackedItem of_segment(const Problem& problem, const Segment& segment) {
    const Interval seen = Mask(problem.window, segment.sequence).keys_of_any(segment.query(0), segment.queries());
    return {segment, segment.head_k, seen, segment.walk<kBlockK>()};
  }

  // For a forward kernel. In its segment, every query head is a group of its own.
  FA_DEVICE static PackedItem of_one_head(const Problem& problem, const WorkItem& work, int block_q) {
    const Sequence& sequence = work.sequence;
    const int first_row = work.tile * block_q, rows = min_of(sequence.len_q - first_row, block_q);
    const Interval seen = Mask(problem.window, sequence).keys_of_any(first_row, rows);
    return {{sequence, {1, 1, 0}, work.head, first_row, rows, {}, -1},
            work.head / problem.group_size(),
            seen,
            {seen, problem.mask_plan.lists, sequence.index, work.head, work.tile}};
  }
};

template <Features kFeatures, int kBlocks>
class PackedSoftmax {
  using Tile = Accumulator[kBlocks];

 public:
  // The warp holds the segment's 16 rows from `first_row` on. Rows past its last repeat that one.
  FA_DEVICE PackedSoftmax(const Problem& problem, const Segment& segment, int first_row)
      : problem_(problem),
        segment_(segment),
        first_row_(first_row),
        masking_(Mask(problem.window, segment.sequence), segment.query(0), segment.queries()) {
    const Variant<kFeatures> variant(problem, segment.sequence.index, segment.head(0));
    plain_ = variant.plain();
    scale_ = variant.exponent_scale();
  }

  // Turns Q K^T into P. The output so far must then be multiplied by `rescale`, which is seldom other than 1.
  FA_DEVICE void step(Tile& tile, int first_key, bool partial, float (&rescale)[2]) {
    if (!plain_) apply_variant(tile, first_key);
    if (masking_.needed(first_key)) hide(tile, first_key);
    // Only the rows of one head come with a plan, or with dropout.
    const int sequence = segment_.sequence.index, first_query = segment_.first_row + first_row_;
    if (partial) {
      planned_bits<kBlocks>(problem_.mask_plan.cells, sequence, segment_.head(0), first_query, first_key)
          .keep_or_fill(tile, -kInfinity);
    }
    float top[2], offset[2];
    bool stale = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[2] = {-kInfinity, -kInfinity};
      for_each_of_row(tile, half, [&](float& s, int column) { tops[column % 2] = fmaxf(tops[column % 2], s); });
      top[half] = fmaxf(tops[0], tops[1]);
      offset[half] = maximum_[half] * scale_;
      rescale[half] = 1.f;
      stale |= outgrows(top[half], half) || !(fabsf(offset[half]) <= kFusedOffsetLimit);
    }
    if (__any_sync(kAllLanes, stale)) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        update_maximum(tile, half, quad_maximum(top[half]), offset[half], rescale[half]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = 0.f;
      for_each_of_row(tile, half, [&](float& s, int) { sum += s = fast_exp2(fmaf(s, scale_, -offset[half])); });
      sum_[half] = sum_[half] * rescale[half] + sum;
    }
    if (has_any(kFeatures, kDropout) && problem_.dropout.rng_state) {
      const DropoutStream stream(problem_.dropout, sequence, segment_.head(0));
      for_each_draw<kBlocks>(stream, first_query, first_key, [&](int block, int index, bool keep) {
        if (!keep) tile[block].value[index] = 0.f;
      });
    }
  }

  // Ends one of the lane's rows. The whole warp calls this. The target of a dead row has no data.
  FA_DEVICE RowTarget finish(const Split& split, int half, bool writes_statistics) const {
    const int row = first_row_ + lane_row(half);
    const float sum = quad_sum(sum_[half]);
    if (row >= segment_.rows) return {};
    return finish_row(problem_, split, segment_, row, maximum_[half] * scale_, sum, writes_statistics);
  }

 private:
  // Calls visit(score, its column less lane_column()).
  template <class Visit>
  FA_DEVICE static void for_each_of_row(Tile& tile, int half, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) visit(tile[i / 2].value[2 * half + i % 2], i / 2 * 8 + i % 2);
  }

  FA_DEVICE bool outgrows(float top, int half) const { return (top - maximum_[half]) * scale_ > kStaleMaximumLimit; }

  // A row comes out the same whether or not it was the one that needed this.
  FA_DEVICE void update_maximum(Tile& tile, int half, float top, float& offset, float& rescale) {
    if (outgrows(top, half)) {
      rescale = fast_exp2((maximum_[half] - top) * scale_);
      maximum_[half] = top;
    }
    offset = offset_for(maximum_[half]) * scale_;
    const bool huge = fabsf(offset) > kFusedOffsetLimit;
    for_each_of_row(tile, half, [&](float& s, int) { s -= huge ? maximum_[half] : 0.f; });
    if (huge) offset = 0.f;
  }

  FA_DEVICE int live_row(int half) const { return min_of(first_row_ + lane_row(half), segment_.rows - 1); }

  FA_DEVICE void apply_variant(Tile& tile, int first_key) const {
    const Sequence& sequence = segment_.sequence;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = segment_.head(live_row(half));
      const auto first = At<>::of(sequence.index, head, segment_.query(live_row(half)), first_key + lane_column(),
                                  sequence.len_k - sequence.len_q);
      Variant<kFeatures>(problem_, sequence.index, head).apply([&](auto visit) {
        for_each_of_row(tile, half, [&](float& s, int column) { visit(s, first.moved(0, column)); });
      });
    }
  }

  FA_DEVICE void hide(Tile& tile, int first_key) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Interval keys = Mask(problem_.window, segment_.sequence).keys_of(segment_.query(live_row(half)));
      for_each_of_row(tile, half, [&](float& s, int column) {
        if (!keys.contains(first_key + lane_column() + column)) s = -kInfinity;
      });
    }
  }

  const Problem& problem_;
  const Segment& segment_;
  const int first_row_;
  const TileMasking<Streams::kKeys, 8 * kBlocks> masking_;
  bool plain_;
  float scale_;
  float maximum_[2] = {-kInfinity, -kInfinity};  // before the scale, and perhaps stale
  float sum_[2] = {};                            // over this lane's keys
};

}  // namespace fa::nvidia
