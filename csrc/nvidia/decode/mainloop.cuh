// The step of a decode block's consumer warps: 16 packed rows against 16 keys.
#pragma once

#include "core/mask/unchanged_keys.h"
#include "core/variant/variant.h"
#include "nvidia/decode/gemm.cuh"

namespace fa::nvidia {

// The online softmax of one warp's rows. A lane holds two of them, 8 apart.
template <class Config>
class WarpAttention {
 public:
  // Rows past the segment's last repeat it.
  FA_DEVICE WarpAttention(const Problem& problem, const Segment& segment, const Mask& mask, int first_row)
      : problem_(problem),
        masking_(plain_keys(problem, segment, mask, first_row)),
        sequence_(segment.sequence.index),
        diagonal_(mask.diagonal()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = min_of<int>(first_row + 8 * half + threadIdx.x % kWarpSize / 4, segment.rows - 1);
      Row& row = rows_[half];
      row.head = segment.head(index);
      row.query = segment.query(index);
      row.variant = {problem, sequence_, row.head};
      gemms_.load_query(half, segment.row_in<const uint16_t>(problem.q, index), problem.head_dim);
      row.keys = mask.keys_of(row.query);
    }
  }

  // Waits for the queries, if they must be converted.
  FA_DEVICE void prepare_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half].variant.scale_products(gemms_.prepare_query(half));
  }

  // Takes in the 16 keys from `key`, which start at row `tile_row` of the tiles.
  template <class Tile>
  FA_DEVICE void step(const Tile& keys, const Tile& values, int tile_row, int key) {
    // S = Q K^T, through the variant to log2 units, and masked.
    Accumulator scores[2];
    gemms_.gemm_qk(keys, tile_row, scores);
    rows_[0].variant.for_each_stage([&](auto stage_of) {
      for_each_score(scores, key, [&](Row& row, float& score, int at) {
        score = row.variant.score_or_hide(stage_of(row.variant), score,
                                          At<>::of(sequence_, row.head, row.query, at, diagonal_));
      });
    });
    for_each_score(scores, key, [](Row& row, float& score, int) { score *= row.variant.exponent_scale(); });
    if (masking_.needed(key)) {
      if (problem_.mask.data) add_bias(scores, key);
      for_each_score(scores, key,
                     [](Row& row, float& score, int at) { score = row.keys.contains(at) ? score : -kInfinity; });
    }
    // Lazy rescaling, and P.
    update_maxima(scores);
    for_each_score(scores, key, [](Row& row, float& score, int) {
      score = fast_exp2(score - offset_for(row.maximum));
      row.sum += score;
    });
    // O += P V.
    gemms_.gemm_pv(values, tile_row, scores);
  }

  FA_DEVICE void store(WarpResults<Config>& results, int live_rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + threadIdx.x % kWarpSize / 4, place = threadIdx.x / kWarpSize * kStepRows + row;
      const float sum = quad_sum(rows_[half].sum);
      if (row >= live_rows) continue;
      if (threadIdx.x % 4 == 0) results.statistics[place] = {rows_[half].maximum, sum};
      gemms_.store_sums(half, results.sums[place]);
    }
  }

 private:
  struct Row {
    Variant<Config::kFeatures & ~kBias> variant;  // the bias would cost every call its registers
    Interval keys;
    int head, query;
    float maximum = -kInfinity;  // may be stale
    float sum = 0.f;             // over this lane's keys
  };

  // Calls action(its row, score, its key) for each of this lane's scores.
  template <class Action>
  FA_DEVICE void for_each_score(Accumulator (&scores)[2], int key, Action action) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      action(rows_[i / 2 % 2], scores[i / 4].value[i % 4], key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
    }
  }

  // The keys that all the warp's rows see, and to which the call's mask adds nothing.
  FA_DEVICE static Interval plain_keys(const Problem& problem, const Segment& segment, const Mask& mask,
                                       int first_row) {
    const Interval seen = mask.keys_of_all(segment.query(0), segment.queries());
    if (!problem.mask.data) return seen;
    struct Place {
      int head, query;
    };
    Interval unchanged = unchanged_keys(
        problem.mask, segment.sequence, {segment.tiles.begin * Config::kBlockK, segment.tiles.end * Config::kBlockK},
        {first_row, min_of(first_row + kStepRows, segment.rows)},
        [&](int row) { return Place{segment.head(row), segment.query(row)}; }, threadIdx.x % kWarpSize, kWarpSize);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      unchanged = unchanged.overlap(
          {__shfl_xor_sync(kAllLanes, unchanged.begin, distance), __shfl_xor_sync(kAllLanes, unchanged.end, distance)});
    }
    return seen.overlap(unchanged);
  }

  FA_DEVICE void add_bias(Accumulator (&scores)[2], int key) {
    const auto add = [&](auto element) {
      for_each_score(scores, key, [&](Row& row, float& score, int at) {
        const float bias = BiasRows(problem_, sequence_, row.head).template at<decltype(element)>(row.query, at);
        score = bias == -kInfinity ? bias : score + bias_log2(bias);
      });
    };
    if (problem_.mask.type == MaskType::kBool) return add(uint8_t{});
    if (problem_.mask.type == MaskType::kFp32) return add(float{});
    add(uint16_t{});
  }

  FA_DEVICE void update_maxima(const Accumulator (&scores)[2]) {
    float highest[2];
    bool stale = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = fmaxf(fmaxf(scores[0].value[2 * half], scores[0].value[2 * half + 1]),
                            fmaxf(scores[1].value[2 * half], scores[1].value[2 * half + 1]));
      stale |= highest[half] > rows_[half].maximum + kStaleMaximumLimit;
    }
    if (!__any_sync(kAllLanes, stale)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float maximum = fmaxf(row.maximum, quad_maximum(highest[half]));
      const float rescale = fast_exp2(row.maximum - offset_for(maximum));
      row.maximum = maximum;
      row.sum *= rescale;
      gemms_.rescale(half, rescale);
    }
  }

  const Problem& problem_;
  DecodeGemms<Config> gemms_;
  Row rows_[2];
  const TileMasking<Streams::kKeys, kStepKeys> masking_;
  const int sequence_, diagonal_;
};

}  // namespace fa::nvidia
