// The steps that Forward and Backward add below 16 bits. Each leaves rounded values, times their scales, in fp32.
#pragma once

#include "cpu/panel.h"
#include "cpu/quant/rounding.h"
#include "cpu/quant/statistics.h"
#include "cpu/simd/gemm.h"

namespace fa::cpu {
namespace {

// Q and K, for the GEMM that both passes start with.
class ScoreQuantizer {
 public:
  static constexpr bool kActive = true;

  void begin(const Statistics& statistics) { statistics_ = statistics; }

  // From a panel's gathered rows to `transposed`. `shifts` gets what centering K takes from each row's scores.
  void rotate_queries(const Panel& panel, const float* rows, int dim, float* transposed, float* shifts) {
    const int pitch = row_pitch(width());
    for (int row = 0; row < panel.rows; ++row) {
      const float* q = rows + row * row_pitch(dim);
      float* to = rotated_ + row * pitch;
      shifts[row] = panel.variant.scale_log2 * dot(q, statistics_.key_mean(), dim);
      if (statistics_.centers_queries()) subtract(q, statistics_.query_mean(panel.head[row]), dim, to);
      rotate(statistics_.centers_queries() ? to : q, dim, width(), to);
      round_rotated(to, statistics_.scheme == Scheme::kSage ? rotated_scale(Scheme::kSage, kFp8, amax_of(to, width()))
                                                            : scales_of(panel, row).rotated);
    }
    clear(rotated_ + panel.rows * pitch, (panel.columns - panel.rows) * pitch);
    transpose(rotated_, pitch, transposed, kPanelRows, panel.columns, width());
  }

  // Fills products[key - keys.begin][row], for keys of the block that was rounded last.
  void multiply_keys(const Panel& panel, Interval keys, const float* transposed, float* products) const {
    const int pitch = row_pitch(width());
    multiply<Fp32Operands>({rotated_ + (keys.begin - first_key_) * pitch, pitch, 1}, {transposed, kPanelRows},
                           {products, kPanelRows}, keys.size(), panel.columns, width());
    if (statistics_.centers_queries()) add_key_bias(panel, keys, products);
  }

 protected:
  void rotate_keys(const KeyBlock<Fp32Operands>& block, int dim) {
    first_key_ = block.keys.begin;
    for (int row = 0; row < block.keys.size(); ++row) {
      float* to = rotated_ + row * row_pitch(width());
      subtract(block.k + row * row_pitch(dim), statistics_.key_mean(), dim, to);
      rotate(to, dim, width(), to);
      round_rotated(to, statistics_.of_key(block.keys.begin + row).rotated);
    }
  }

  const BlockScales& scales_of(const Panel& panel, int row) const {
    return statistics_.of_query(panel.query[row], panel.head[row]);
  }

  Statistics statistics_;

 private:
  int width() const { return statistics_.width; }

  // Gives back to the products what centering Q took from them.
  void add_key_bias(const Panel& panel, Interval keys, float* products) const {
    for (int column = 0; column < panel.columns; column += kLanes) {
      const Ints members = load<Ints>(panel.head + column) - statistics_.first_head;
      for (int key = keys.begin, at = column; key < keys.end; ++key, at += kPanelRows) {
        Floats bias{};
        FA_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) bias[lane] = statistics_.key_bias(key)[members[lane]];
        store(products + at, load(products + at) + bias);
      }
    }
  }

  void round_rotated(float* row, float scale) const {
    if (statistics_.scheme == Scheme::kSageMxfp4) return round_row_to_mxfp4(row, width());
    if (statistics_.scheme == Scheme::kSage) return round_row<round_int8>(row, width(), scale);
    round_row<round_e4m3>(row, width(), scale);
  }

  int first_key_;
  // A block of keys, or a panel of queries on its way to being transposed.
  static_assert(kBlockKeys >= kPanelRows);
  alignas(64) float rotated_[kBlockKeys * kMaxPitch];
};

class ForwardQuantizer : public ScoreQuantizer {
 public:
  // Rounds V where it lies.
  void round_keys(const Problem& problem, KeyBlock<Fp32Operands>& block) {
    rotate_keys(block, problem.head_dim);
    const int pitch = row_pitch(problem.head_dim_v);
    for (int channel = 0; channel < problem.head_dim_v; channel += kLanes) {
      const Floats scales = load(statistics_.value_scales() + channel), inverses = 1.f / scales;
      for (int at = channel; at < block.keys.size() * pitch; at += pitch) {
        store(block.v + at, round_e4m3(load(block.v + at) * inverses) * scales);
      }
    }
  }

  FA_INLINE static Floats rounded(Floats p) { return round_scaled_e4m3(p); }
};

class BackwardQuantizer : public ScoreQuantizer {
 public:
  // Rounds gathered rows where they lie, after rotate_queries() has read q.
  void round_queries(const Problem& problem, const Panel& panel, float* q, float* dout) const {
    const int dim = problem.head_dim, dim_v = problem.head_dim_v;
    for (int row = 0; row < panel.rows; ++row) {
      round_row<round_e4m3>(q + row * row_pitch(dim), dim, scales_of(panel, row).columns);
      round_row<round_e4m3>(dout + row * row_pitch(dim_v), dim_v, scales_of(panel, row).values);
    }
  }

  // Rounds V, and K for dQ, where they lie.
  void round_keys(const Problem& problem, const Gradients& gradients, KeyBlock<Fp32Operands>& block) {
    const int dim = problem.head_dim, dim_v = problem.head_dim_v;
    rotate_keys(block, dim);
    for (int row = 0; row < block.keys.size(); ++row) {
      const BlockScales& scales = statistics_.of_key(block.keys.begin + row);
      float* k = block.k + row * row_pitch(dim);
      if (centers_keys_for_dq(problem, gradients)) subtract(k, statistics_.key_mean(), dim, k);
      round_row<round_e4m3>(k, dim, scales.columns);
      round_row<round_e4m3>(block.v + row * row_pitch(dim_v), dim_v, scales.values);
    }
  }

  // P or dS, as the GEMMs for the gradients take it. The result lasts until the next call.
  const float* rounded(const Panel& panel, Interval keys, const float* scores) {
    for (int first = 0; first < keys.size() * kPanelRows; first += kPanelRows) {
      for (int at = first; at < first + panel.columns; at += kLanes)
        store(scores_ + at, round_scaled_e4m3(load(scores + at)));
    }
    return scores_;
  }

 private:
  alignas(64) float scores_[kScoreFloats];
};

}  // namespace
}  // namespace fa::cpu
