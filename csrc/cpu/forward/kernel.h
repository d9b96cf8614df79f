// The forward pass for one tile: each block of keys is staged once and then serves every panel.
#pragma once

#include "cpu/forward/softmax.h"

namespace fa::cpu {
namespace {

// Lives in a thread's scratch memory and needs no initialisation.
template <class Operands, class Quantizer = NoQuantizer>
class Forward {
 public:
  Quantizer quantizer;

  void run(const Problem& problem, const Tile& tile, Interval keys, PartialRow* partials) {
    const int panels = ceil_div(tile.rows, kPanelRows);
    const auto finish = [&](int index) {
      panels_[index].finish(problem, tile, partials ? partials + index * kPanelRows : nullptr, rows_);
    };
    for (int index = 0; index < panels; ++index) start(problem, tile, index * kPanelRows, panels_[index]);
    const KeyWalk<kBlockKeys> walk(keys);
    for (int step = 0; step < walk.steps(); ++step) {
      const uint32_t seeing = panels_that_see(problem, block_.within(walk.tile(step), keys), panels,
                                              [&](int index) -> const Panel& { return panels_[index]; });
      if (!seeing) continue;
      block_.stage(problem, tile, walk.tile(step), keys);
      if constexpr (Quantizer::kActive) quantizer.round_keys(problem, block_);
      const LeftOperand v = Operands::transposed(block_.v, block_.keys.size(), problem.head_dim_v, spare_v_);
      for (int index = 0; index < panels; ++index) {
        if (!(seeing >> index & 1)) continue;
        const Interval seen = block_.keys.overlap(panels_[index].keys_of_any);
        attend(problem, tile, block_.aligned(seen), v, panels_[index]);
        if (panels_[index].ends_by(block_.keys.end, keys)) finish(index);
      }
    }
    for (int index = 0; index < panels; ++index) {
      if (!panels_[index].finished) finish(index);
    }
  }

 private:
  using State = ForwardPanel<Operands, kPanelRows, Quantizer>;

  void start(const Problem& problem, const Tile& tile, int first_row, State& panel) {
    panel.start(problem, tile, first_row, kLanes);
    if constexpr (Quantizer::kActive) {
      panel.template gather<Operands>(problem.q, problem.dtype, tile.sequence, problem.head_dim, rows_);
      quantizer.rotate_queries(panel, rows_, problem.head_dim, panel.q, panel.shift);
    } else {
      panel.stage_queries(problem, tile, rows_);
    }
  }

  void attend(const Problem& problem, const Tile& tile, Interval keys, const LeftOperand& v, State& panel) {
    const int skipped = keys.begin - block_.keys.begin, pitch = row_pitch(problem.head_dim);
    if constexpr (Quantizer::kActive) {
      quantizer.multiply_keys(panel, keys, panel.q, scores_);
    } else {
      multiply<Operands>({block_.k + skipped * pitch, pitch, 1}, {panel.q, kPanelRows}, {scores_, kPanelRows},
                         keys.size(), panel.columns, problem.head_dim);
    }
    panel.find_scores(keys, mask_.by_key(problem, panel, keys), scores_, 0.f, rescales_);
    panel.exponentiate(problem, tile, keys, scores_, scores_, kept_);
    multiply<Operands>(v.from_step(skipped / Operands::kDepth), {scores_, kPanelRows},
                       {panel.out, kPanelRows, panel.attended, rescales_}, problem.head_dim_v, panel.columns,
                       keys.size());
    panel.attended = true;
  }

  State panels_[Operands::kTileRows / kPanelRows];
  KeyBlock<Operands> block_;
  MaskPatch mask_;
  alignas(64) float scores_[kScoreFloats];
  float kept_[kScoreFloats];
  float spare_v_[kBlockKeys / 2 * kMaxPitch];
  float rows_[kStagedFloats];
  float rescales_[kPanelRows];
};

}  // namespace
}  // namespace fa::cpu
