// The forward pass for a sequence with too few packed rows to fill the lanes: here the lanes hold channels and keys.
#pragma once

#include "cpu/decode/keys.h"
#include "cpu/forward/epilogue.h"
#include "cpu/mask_patch.h"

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
    if (KeysInPlace::serves(problem, tile.rows)) {
      attend(problem, tile, keys, in_place_);
    } else {
      attend(problem, tile, keys, staged_);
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
  template <class Block>
  void attend(const Problem& problem, const Tile& tile, Interval keys, Block& block) {
    const KeyWalk<kBlockKeys> walk(keys);
    for (int step = 0; step < walk.steps(); ++step) {
      if (problem.has_boolean_mask() && MaskPatch::hides(problem, panel_, block.within(walk.tile(step), keys)))
        continue;
      block.stage(problem, tile, walk.tile(step), keys);
      block.multiply_keys(problem, q_, tile.rows, scores_);
      const float* added = problem.masked() ? mask_.by_row(problem, panel_, block.keys) : nullptr;
      for (int row = 0; row < tile.rows; ++row)
        softmax(row, block.keys, added ? added + row * kBlockKeys : nullptr, problem.head_dim_v);
      block.add_values(problem, scores_, tile.rows, out_);
    }
  }

  void softmax(int row, Interval keys, const float* added, int channels) {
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
  union {
    StagedKeys staged_;
    KeysInPlace in_place_;
  };
  alignas(64) Channels q_[kMaxRows], out_[kMaxRows];
  BlockScores scores_[kMaxRows];
  float maximum_[kMaxRows], sum_[kMaxRows];
};

}  // namespace
}  // namespace fa::cpu
