// The decode kernel's two ways to multiply by a block of keys and values. Both sum in the same order.
#pragma once

#include "cpu/staging.h"

namespace fa::cpu {
namespace {

using BlockScores = float[kBlockKeys];
using Channels = float[kMaxChannels];

// Of one query with kLanes keys, of which k(key, channel) gives a vector.
template <class Keys>
FA_INLINE Floats dot_products(const float* q, int channels, Keys k) {
  Floats sums[kLanes] = {};
  for (int channel = 0; channel < channels; channel += kLanes) {
    const Floats query = load(q + channel);
    FA_UNROLL
    for (int key = 0; key < kLanes; ++key) sums[key] = multiply_add(query, k(key, channel), sums[key]);
  }
  return sum_each(sums);
}

// Widens the block once, for all the rows.
struct StagedKeys : KeyBlock<Fp32Operands> {
  void multiply_keys(const Problem& problem, const Channels* q, int rows, BlockScores* scores) {
    const int count = keys.size(), pitch = row_pitch(problem.head_dim);
    clear(k + count * pitch, (round_up(count, kLanes) - count) * pitch);
    for (int first = 0; first < count; first += kLanes) {
      const float* group = k + first * pitch;
      const auto vector_of = [&](int64_t key, int channel)
                                 FA_INLINE_LAMBDA { return load(group + key * pitch + channel); };
      for (int row = 0; row < rows; ++row)
        store(scores[row] + first, dot_products(q[row], problem.head_dim, vector_of));
    }
  }

  void add_values(const Problem& problem, const BlockScores* p, int rows, Channels* out) const {
    multiply<Fp32Operands>({p[0], kBlockKeys, 1}, {v, row_pitch(problem.head_dim_v)}, {out[0], kMaxChannels, true},
                           rows, problem.head_dim_v, keys.size());
  }
};

// A single row uses each element once, so a copy would cost more than the GEMMs. This reads the tensors themselves.
class KeysInPlace : public BlockOfKeys<Fp32Operands, kBlockKeys> {
 public:
  // FP8 is bound by its widening either way.
  static bool serves(const Problem& problem, int rows) {
    const bool whole_vectors = problem.head_dim % kLanes == 0 && problem.head_dim_v % kLanes == 0;
    return rows == 1 && whole_vectors && !problem.latent && !is_fp8(problem.kv_dtype);
  }

  void stage(const Problem& problem, const Tile& tile, int block, Interval wanted) {
    locate(problem, tile, block, wanted, kRowsAhead, kZeros, rows_);
  }

  void multiply_keys(const Problem& problem, const Channels* q, int, BlockScores* scores) const {
    with_dtype(problem.kv_dtype, [&](auto dtype) {
      for (int first = 0; first < keys.size(); first += kLanes) {
        const KeyRows* rows = rows_ + first;
        store(*scores + first, dot_products(*q, problem.head_dim, [&](int key, int channel) FA_INLINE_LAMBDA {
          return vector_at(dtype, rows[key].k, rows[key + kLanes].k, channel);
        }));
      }
    });
  }

  void add_values(const Problem& problem, const BlockScores* p, int, Channels* out) const {
    with_dtype(problem.kv_dtype, [&](auto dtype) {
      int channel = 0;
      for (; problem.head_dim_v - channel >= 8 * kLanes; channel += 8 * kLanes) add_strip<8>(dtype, *p, channel, *out);
      for (; problem.head_dim_v - channel >= 4 * kLanes; channel += 4 * kLanes) add_strip<4>(dtype, *p, channel, *out);
      for (; channel < problem.head_dim_v; channel += kLanes) add_strip<1>(dtype, *p, channel, *out);
    });
  }

 private:
  // To the end of the last vector of keys, whose spare scores are masked, and then those that it prefetches.
  static constexpr int kRowsAhead = 2 * kLanes;
  static constexpr char kZeros[kMaxChannels * sizeof(float)] = {};

  // Also prefetches the same channels of a later row, into the first cache.
  template <DType kDType>
  FA_INLINE static Floats vector_at(DTypeTag<kDType>, const char* row, const char* later_row, int channel) {
    __builtin_prefetch(later_row + channel * element_bytes(kDType));
    return widen_lanes<kDType>(row + channel * element_bytes(kDType));
  }

  template <int kVectors, class Tag>
  FA_INLINE void add_strip(Tag dtype, const float* p, int channel, float* out) const {
    Floats sums[kVectors] = {};
    for (int key = 0; key < keys.size(); ++key) {
      FA_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Floats values = vector_at(dtype, rows_[key].v, rows_[key + kLanes].v, channel + j * kLanes);
        sums[j] = multiply_add(splat(p[key]), values, sums[j]);
      }
    }
    FA_UNROLL
    for (int j = 0; j < kVectors; ++j) store(out + channel + j * kLanes, load(out + channel + j * kLanes) + sums[j]);
  }

  KeyRows rows_[kBlockKeys + kRowsAhead];
};

}  // namespace
}  // namespace fa::cpu
