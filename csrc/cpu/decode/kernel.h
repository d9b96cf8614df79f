// The forward pass for a sequence with too few packed rows to fill the lanes: here the lanes hold channels and keys.
#pragma once

#include "cpu/forward/epilogue.h"
#include "cpu/mask_patch.h"
#include "cpu/simd/gemm.h"

namespace fa::cpu {
namespace {

// Lives in a thread's scratch memory and needs no initialisation.
class Decode {
 public:
  static constexpr int kMaxRows = kLanes * 3 / 4;

  // This looks at the whole sequence, so that the way in which it is tiled cannot change its bits.
  static bool serves(const Problem& problem, const Sequence& sequence) {
    return int64_t{sequence.len_q} * problem.group_size() <= kMaxRows && !problem.dropout.rng_state;
  }

  void run(const Problem& problem, const Tile& tile, Interval keys, PartialRow* partials) {
    panel_.describe(problem, tile, 0);
    for (int row = 0; row < tile.rows; ++row) {
      load_row(panel_.place(row).in(problem.q, problem.dtype, tile.sequence), problem.dtype, problem.head_dim, q_[row]);
      clear(out_[row], problem.head_dim_v);
      maximum_[row] = -kInfinity;
      sum_[row] = 0.f;
    }
    const KeyWalk<kBlockKeys> walk(keys);
    for (int step = 0; step < walk.steps(); ++step) {
      if (problem.has_boolean_mask() && MaskPatch::hides(problem, panel_, block_.within(walk.tile(step), keys)))
        continue;
      block_.stage(problem, tile, walk.tile(step), keys);
      const int count = block_.keys.size(), k_pitch = row_pitch(problem.head_dim);
      clear(block_.k + count * k_pitch, (round_up(count, kLanes) - count) * k_pitch);
      for (int first = 0; first < count; first += kLanes) {
        for (int row = 0; row < tile.rows; ++row) {
          store(scores_[row] + first, dot_products(q_[row], block_.k + first * k_pitch, k_pitch, problem.head_dim));
        }
      }
      const float* added = problem.masked() ? mask_.by_row(problem, panel_, block_.keys) : nullptr;
      for (int row = 0; row < tile.rows; ++row)
        softmax(row, added ? added + row * kBlockKeys : nullptr, problem.head_dim_v);
      multiply<Fp32Operands>({scores_[0], kBlockKeys, 1}, {block_.v, row_pitch(problem.head_dim_v)},
                             {out_[0], kMaxChannels, true}, tile.rows, problem.head_dim_v, count);
    }
    for (int row = 0; row < tile.rows; ++row) {
      if (partials) {
        keep_row(problem, out_[row], maximum_[row], sum_[row], partials[row]);
      } else {
        write_row(problem, tile.sequence, panel_.place(row), out_[row], maximum_[row], sum_[row]);
      }
    }
  }

 private:
  // Of one query with kLanes keys.
  FA_INLINE static Floats dot_products(const float* q, const float* k, int64_t pitch, int channels) {
    Floats sums[kLanes] = {};
    for (int channel = 0; channel < channels; channel += kLanes) {
      const Floats query = load(q + channel);
      FA_UNROLL
      for (int key = 0; key < kLanes; ++key)
        sums[key] = multiply_add(query, load(k + key * pitch + channel), sums[key]);
    }
    return sum_each(sums);
  }

  void softmax(int row, const float* added, int channels) {
    const Interval keys = block_.keys;
    LaneRows lanes = panel_.one_row(row);
    lanes.key_end = Ints{} + min_of(panel_.key_end[row], keys.end);
    Floats maximum = splat(maximum_[row]);
    for (int first = 0; first < keys.size(); first += kLanes) {
      const Floats scores = lanes.score(load(scores_[row] + first), lane_numbers() + (keys.begin + first),
                                        added ? added + first : nullptr);
      maximum = greater_of(scores, maximum);
      store(scores_[row] + first, scores);
    }
    maximum = across_lanes(maximum, [](Floats a, Floats b) { return greater_of(a, b); });
    const Floats offset = offsets_for(maximum);
    Floats sum{};
    for (int first = 0; first < keys.size(); first += kLanes) {
      const Floats p = exp2_or_zero(load(scores_[row] + first) - offset);
      sum += p;
      store(scores_[row] + first, p);
    }
    const Floats rescale = exp2_or_zero(maximum_[row] - offset);
    for (int channel = 0; channel < channels; channel += kLanes) {
      store(out_[row] + channel, load(out_[row] + channel) * rescale);
    }
    maximum_[row] = maximum[0];
    sum_[row] = sum_[row] * rescale[0] + across_lanes(sum, [](Floats a, Floats b) { return a + b; })[0];
  }

  Panel panel_;
  MaskPatch mask_;
  KeyBlock<Fp32Operands> block_;
  alignas(64) float q_[kMaxRows][kMaxChannels];
  float out_[kMaxRows][kMaxChannels];
  float scores_[kMaxRows][kBlockKeys];
  float maximum_[kMaxRows], sum_[kMaxRows];
};

}  // namespace
}  // namespace fa::cpu
