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
        segment_(segment),
        first_row_(first_row),
        masking_(mask, segment.query(0), segment.queries()),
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

  // Waits for the queries, if they must be converted, and looks through the mask.
  FA_DEVICE void prepare_queries() {
    if constexpr (kMasked) {
      const Interval seen = Mask(problem_.window, segment_.sequence).keys_of_all(segment_.query(0), segment_.queries());
      masking_ = decltype(masking_)(seen.overlap(keys_without_bias()));
    }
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
      if constexpr (kMasked) add_bias(scores, key);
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
  static constexpr bool kMasked = has_any(Config::kFeatures, kBias);  // the call then has a mask

  struct Row {
    Variant<Config::kFeatures & ~kBias> variant;  // with a bias of its own, a row would spill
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

  // Those to which the call's mask adds nothing in any of the warp's rows. Eight lanes search each row of the mask.
  FA_DEVICE Interval keys_without_bias() const {
    struct Place {
      int head, query;
    };
    const MaskTensor& mask = problem_.mask;
    const int lane = threadIdx.x % kWarpSize, last = min_of(first_row_ + kStepRows, segment_.rows) - 1;
    const Interval keys{segment_.tiles.begin * Config::kBlockK, segment_.tiles.end * Config::kBlockK};
    // qq_bias needs no search, but its first use should not wait for memory.
    if (mask.from_diagonal) {
      if (segment_.query(first_row_) >= mask.queries) return keys;
      prefetch_into_l2(mask.data + int64_t{min_of(segment_.query(min_of(first_row_ + lane, last)), mask.queries - 1)} *
                                       mask.query_stride);
    }
    // Heads that share the mask are searched once.
    const Interval rows = mask.head_stride ? Interval{first_row_, last + 1}
                                           : Interval{segment_.query(first_row_), segment_.query(last) + 1};
    const auto place = [&](int row) {
      return mask.head_stride ? Place{segment_.head(row), segment_.query(row)} : Place{0, row};
    };
    Interval found = keys;
#pragma unroll 1
    for (int row = rows.begin + lane / 8; row < rows.end; row += kWarpSize / 8) {
      found = found.overlap(unchanged_keys(mask, segment_.sequence, keys, {row, row + 1}, place, lane % 8, 8));
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      found = found.overlap(
          {__shfl_xor_sync(kAllLanes, found.begin, distance), __shfl_xor_sync(kAllLanes, found.end, distance)});
    }
    return found;
  }

  // The kernel has no register to spare, and this runs seldom. So it keeps nothing between steps, and its loop is not
  // unrolled: the scores rotate past it.
  FA_DEVICE void add_bias(Accumulator (&scores)[2], int key) const {
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int row = min_of<int>(first_row_ + i / 2 % 2 * 8 + threadIdx.x % kWarpSize / 4, segment_.rows - 1);
      const float bias = BiasRows(problem_.mask, segment_.sequence, segment_.head(row))
                             .of_any_type(segment_.query(row), key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      const float biased = bias == -kInfinity ? bias : scores[0].value[0] + bias_log2(bias);
#pragma unroll
      for (int j = 0; j < 7; ++j) scores[j / 4].value[j % 4] = scores[(j + 1) / 4].value[(j + 1) % 4];
      scores[1].value[3] = biased;
    }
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
  const Segment& segment_;
  const int first_row_;
  DecodeGemms<Config> gemms_;
  Row rows_[2];
  TileMasking<Streams::kKeys, kStepKeys> masking_;
  const int sequence_, diagonal_;
};

}  // namespace fa::nvidia
