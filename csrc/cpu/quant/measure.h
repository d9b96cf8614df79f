// Fills the statistics of one (sequence, KV head), in an order that depends on nothing else.
#pragma once

#include "cpu/quant/rounding.h"
#include "cpu/quant/statistics.h"
#include "cpu/staging.h"

namespace fa::cpu {
namespace {

// Lives in a thread's scratch memory and needs no initialisation. A scale's place holds its amax until the end.
class Measure {
 public:
  // `gradients` is null in the forward pass.
  void run(const Problem& problem, const Gradients* gradients, const Tile& tile, const Statistics& statistics) {
    memset(statistics.memory, 0, statistics.floats * sizeof(float));
    if (statistics.centers_queries()) average_queries(problem, tile, statistics);
    if (statistics.scheme == Scheme::kFp8) scale_queries(problem, gradients, tile, statistics);
    measure_channels(problem, tile, statistics);
    scale_keys(problem, gradients, tile, statistics);
  }

 private:
  FA_ONE_COPY void read_query(const Strided& tensor, DType dtype, const Sequence& sequence, QueryRow place, int ahead,
                              int channels) {
    const QueryRow later{min_of(place.query + ahead, sequence.len_q - 1), place.head};
    prefetch(later.in(tensor, dtype, sequence), channels * element_bytes(dtype));
    load_row(place.in(tensor, dtype, sequence), dtype, channels, row_);
  }

  // Calls visit(place) with each of the sequence's rows of a tensor shaped like q in row_.
  template <class Visit>
  void each_query(const Problem& problem, const Tile& tile, const Strided& tensor, int channels, const Visit& visit) {
    const int group = problem.group_size(), ahead = ceil_div(kPrefetchRows, group);
    for (int query = 0; query < tile.sequence.len_q; ++query) {
      for (int head = tile.head_k * group; head < (tile.head_k + 1) * group; ++head) {
        read_query(tensor, problem.dtype, tile.sequence, {query, head}, ahead, channels);
        visit(QueryRow{query, head});
      }
    }
  }

  // Calls visit(key, k, v) for each visible key.
  template <class Visit>
  void each_key(const Problem& problem, const Tile& tile, Interval keys, const Visit& visit) {
    const Interval blocks = keys.tiles(kBlockKeys);
    for (int block = blocks.begin; block < blocks.end; ++block) {
      block_.stage(problem, tile, block, keys);
      for (int row = 0; row < block_.keys.size(); ++row) {
        visit(block_.keys.begin + row, block_.k + row * row_pitch(problem.head_dim),
              block_.v + row * row_pitch(problem.head_dim_v));
      }
    }
  }

  static void include(float& amax, const float* row, int count) { amax = larger_magnitude(amax, amax_of(row, count)); }

  static void turn_into_scales(BlockScales& block, Scheme scheme) {
    block = {rotated_scale(scheme, kFp8, block.rotated), fp8_scale(kFp8, block.columns), fp8_scale(kFp8, block.values)};
  }

  void average_queries(const Problem& problem, const Tile& tile, const Statistics& statistics) {
    const float share = 1.f / static_cast<float>(tile.sequence.len_q);
    each_query(problem, tile, problem.q, problem.head_dim,
               [&](QueryRow place) { add_row(row_, problem.head_dim, share, statistics.query_mean(place.head)); });
  }

  void scale_queries(const Problem& problem, const Gradients* gradients, const Tile& tile,
                     const Statistics& statistics) {
    each_query(problem, tile, problem.q, problem.head_dim, [&](QueryRow place) {
      BlockScales& block = statistics.of_query(place.query, place.head);
      if (gradients) include(block.columns, row_, problem.head_dim);
      rotate(row_, problem.head_dim, statistics.width, row_);
      include(block.rotated, row_, statistics.width);
    });
    if (gradients) {
      each_query(problem, tile, gradients->dout, problem.head_dim_v, [&](QueryRow place) {
        include(statistics.of_query(place.query, place.head).values, row_, problem.head_dim_v);
      });
    }
    for (int query = 0; query < tile.sequence.len_q; query += kScaleRows) {
      for (int member = 0; member < statistics.group; ++member) {
        turn_into_scales(statistics.of_query(query, statistics.first_head + member), statistics.scheme);
      }
    }
  }

  // K's mean and V's scales. The mean need not be exact: whatever is subtracted comes back through the shift.
  void measure_channels(const Problem& problem, const Tile& tile, const Statistics& statistics) {
    const float share = 1.f / static_cast<float>(statistics.keys.size());
    float* scales = statistics.value_scales();
    each_key(problem, tile, statistics.keys, [&](int, const float* k, const float* v) {
      if (centers_keys(problem)) add_row(k, problem.head_dim, share, statistics.key_mean());
      for (int i = 0; i < problem.head_dim_v; i += kLanes) {
        store(scales + i, larger_magnitudes(load(scales + i), load(v + i)));
      }
    });
    for (int i = 0; i < statistics.width; ++i) scales[i] = fp8_scale(kFp8, scales[i]);
  }

  void scale_keys(const Problem& problem, const Gradients* gradients, const Tile& tile, const Statistics& statistics) {
    const int dim = problem.head_dim;
    each_key(problem, tile, statistics.keys, [&](int key, const float* k, const float* v) {
      subtract(k, statistics.key_mean(), dim, row_);
      if (statistics.centers_queries()) {
        for (int member = 0; member < statistics.group; ++member) {
          statistics.key_bias(key)[member] = dot(statistics.query_mean(statistics.first_head + member), row_, dim);
        }
        return;
      }
      BlockScales& block = statistics.of_key(key);
      if (gradients) {
        include(block.columns, centers_keys_for_dq(problem, *gradients) ? row_ : k, dim);
        include(block.values, v, problem.head_dim_v);
      }
      rotate(row_, dim, statistics.width, row_);
      include(block.rotated, row_, statistics.width);
    });
    const Interval blocks = statistics.keys.tiles(kScaleRows);
    for (int block = blocks.begin; block < blocks.end; ++block) {
      turn_into_scales(statistics.of_key(block * kScaleRows), statistics.scheme);
    }
  }

  KeyBlock<Fp32Operands> block_;
  alignas(64) float row_[kMaxChannels];
};

}  // namespace
}  // namespace fa::cpu
