// The four warps that multiply in a decode block.
//
// As many warps as a segment's rows need take 16 each, and the others repeat those rows on other keys of each tile;
// their sums meet in shared memory when the segment ends.
#pragma once

#include "core/variant/score.h"
#include "nvidia/decode/gemm.cuh"

namespace fa::nvidia {

constexpr int kDecodeWarps = 4, kDecodeThreads = kDecodeWarps * kWarpSize;

struct WarpRoles {
  int row_warps, key_warps;
  int first_row, first_key;  // of this warp

  FA_DEVICE explicit WarpRoles(int rows) {
    const int shift = (rows > kStepRows) + (rows > 2 * kStepRows), warp = threadIdx.x / kWarpSize;
    row_warps = 1 << shift;
    key_warps = kDecodeWarps >> shift;
    first_row = (warp & (row_warps - 1)) * kStepRows;
    first_key = (warp >> shift) * kStepKeys;
  }
};

template <class Config>
struct WarpResults {
  static constexpr int kRows = kDecodeWarps * kStepRows;
  PartStatistics statistics[kRows];
  alignas(16) float sums[kRows][Config::kHeadDimV + 8];  // padded against bank conflicts
};

// The online softmax of one warp's rows. A lane holds two of them, 8 apart.
template <class Config>
class WarpAttention {
 public:
  // Rows past the segment's last repeat it.
  FA_DEVICE WarpAttention(const Problem& problem, const Segment& segment, const Mask& mask, int first_row)
      : unmasked_(mask.keys_of_all(segment.query(0), segment.queries())), has_alibi_(problem.alibi_slopes.data) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = min_of<int>(first_row + 8 * half + threadIdx.x % kWarpSize / 4, segment.rows - 1);
      Row& row = rows_[half];
      row.transform = ScoreTransform(problem, segment.sequence.index, segment.head(index));
      products_.load_query(half, segment.row_in<const uint16_t>(problem.q, index), problem.head_dim);
      row.keys = mask.keys_of(segment.query(index));
      row.diagonal = segment.query(index) + mask.diagonal();
    }
  }

  // Waits for the queries, if they must be converted.
  FA_DEVICE void prepare_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half].transform.product_scale *= products_.prepare_query(half);
  }

  // Takes in the 16 keys from `key`, which start at row `tile_row` of the tiles.
  template <class Tile>
  FA_DEVICE void step(const Tile& keys, const Tile& values, int tile_row, int key) {
    Accumulator scores[2];
    products_.multiply_keys(keys, tile_row, scores);
    if (rows_[0].transform.capped()) {
      for_each(scores, key,
               [](Row& row, float& score, int) { score = row.transform.cap(row.transform.squash(score)); });
    } else {
      for_each(scores, key, [](Row& row, float& score, int) { score = row.transform.scale(score); });
    }
    if (has_alibi_) {
      for_each(scores, key, [](Row& row, float& score, int at) { score += row.transform.bias(at - row.diagonal); });
    }
    if (!unmasked_.covers(key, kStepKeys)) {
      for_each(scores, key, [](Row& row, float& score, int at) { score = row.keys.contains(at) ? score : -kInfinity; });
    }
    raise_maxima(scores);
    for_each(scores, key, [](Row& row, float& score, int) {
      score = fast_exp2(score - offset_for(row.maximum));
      row.sum += score;
    });
    products_.add_values(values, tile_row, scores);
  }

  FA_DEVICE void store(WarpResults<Config>& results, int live_rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + threadIdx.x % kWarpSize / 4, place = threadIdx.x / kWarpSize * kStepRows + row;
      const float sum = quad_sum(rows_[half].sum);
      if (row >= live_rows) continue;
      if (threadIdx.x % 4 == 0) results.statistics[place] = {rows_[half].maximum, sum};
      products_.store_sums(half, results.sums[place]);
    }
  }

 private:
  struct Row {
    ScoreTransform transform;
    Interval keys;
    int diagonal;
    float maximum = -kInfinity;  // may be stale
    float sum = 0.f;             // over this lane's keys
  };

  template <class Action>
  FA_DEVICE void for_each(Accumulator (&scores)[2], int key, Action action) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      action(rows_[i / 2 % 2], scores[i / 4].value[i % 4], key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
    }
  }

  FA_DEVICE void raise_maxima(const Accumulator (&scores)[2]) {
    float highest[2];
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = fmaxf(fmaxf(scores[0].value[2 * half], scores[0].value[2 * half + 1]),
                            fmaxf(scores[1].value[2 * half], scores[1].value[2 * half + 1]));
      outgrown |= highest[half] > rows_[half].maximum + kStaleMaximumLimit;
    }
    if (!__any_sync(kAllLanes, outgrown)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float maximum = fmaxf(row.maximum, quad_maximum(highest[half]));
      const float shrink = fast_exp2(row.maximum - offset_for(maximum));
      row.maximum = maximum;
      row.sum *= shrink;
      products_.rescale(half, shrink);
    }
  }

  DecodeProducts<Config> products_;
  Row rows_[2];
  const Interval unmasked_;
  const bool has_alibi_;
};

// Joins the warps that shared each row, and ends it. kLanes threads take a row.
template <class Config>
FA_DEVICE void finish_segment(const Problem& problem, const Split& split, const Segment& segment,
                              const WarpRoles& roles, const WarpResults<Config>& results) {
  constexpr int kLanes = Config::kBlockQ == kStepRows ? 16 : 8;
  const int lane = threadIdx.x % kLanes, rows_apart = roles.row_warps * kStepRows;
#pragma unroll 1
  for (int row = threadIdx.x / kLanes; row < segment.rows; row += kDecodeThreads / kLanes) {
    PartStatistics parts[kDecodeWarps];
    float top = -kInfinity, sum = 0.f, weights[kDecodeWarps];
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      parts[i] = i < roles.key_warps ? results.statistics[row + i * rows_apart] : PartStatistics{-kInfinity, 0.f};
      top = fmaxf(top, parts[i].offset);
    }
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      const float shrink = fast_exp2(parts[i].offset - offset_for(top));
      sum += shrink * parts[i].sum;
      weights[i] = shrink * DecodeProducts<Config>::kValueFactor;
    }
    const RowTarget target = finish_row(problem, split, segment, row, top, sum, lane == 0);
    Float4 totals[Config::kHeadDimV / (4 * kLanes)] = {};
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      if (i >= roles.key_warps) break;
      const Float4* sums = reinterpret_cast<const Float4*>(results.sums[row + i * rows_apart]) + lane;
#pragma unroll
      for (int j = 0; j < Config::kHeadDimV / kLanes; ++j) {
        totals[j / 4].value[j % 4] += weights[i] * sums[j / 4 * kLanes].value[j % 4];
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
