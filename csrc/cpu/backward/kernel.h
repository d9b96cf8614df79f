// The backward pass for one tile. It walks the keys as the forward does; dq stays in the tile, dk and dv are summed.
#pragma once

#include "core/softmax.h"
#include "cpu/backward/bias_gradient.h"
#include "cpu/mask_patch.h"

namespace fa::cpu {
namespace {

// Lives in a thread's scratch memory and needs no initialisation.
template <class Operands, class Quantizer = NoQuantizer>
class Backward {
 public:
  Quantizer quantizer;

  void run(const Problem& problem, const Gradients& gradients, const Tile& tile, Share share, KeySums sums) {
    const int panels = ceil_div(tile.rows, kPanelRows);
    for (int index = 0; index < panels; ++index) start(problem, gradients, tile, index * kPanelRows, states_[index]);
    const Interval keys = keys_of_tile(problem, tile);
    const KeyWalk<kBlockKeys> walk(keys);
    for (int step = 0; step < walk.steps(); ++step) {
      const int block = walk.tile(step);
      const bool owned = share.owns(block);
      if (!owned && !share.dq) continue;
      const uint32_t seeing = panels_that_see(problem, block_.within(block, keys), panels,
                                              [&](int index) -> const Panel& { return states_[index].panel; });
      if (!seeing) continue;
      block_.stage(problem, tile, block, keys);
      if constexpr (Quantizer::kActive) quantizer.round_keys(problem, gradients, block_);
      const LeftOperand k = Operands::transposed(block_.k, block_.keys.size(), problem.head_dim, spare_k_);
      for (State* state = states_; state < states_ + panels; ++state) {
        if (!(seeing >> (state - states_) & 1)) continue;
        const Interval seen = block_.keys.overlap(state->panel.keys_of_any);
        find_scores(problem, tile, block_.aligned(seen), *state);
        if (owned) add_to_keys(problem, block_.aligned(seen), *state, sums);
        if (share.dq) add_to_queries(problem, block_.aligned(seen), k, *state);
      }
    }
    if (!share.dq) return;
    for (int index = 0; index < panels; ++index) finish(problem, gradients, tile, states_[index]);
  }

 private:
  static constexpr int kDepth = Operands::kDepth;
  using Sums = typename ForGradients<Operands>::Type;

  // A panel's rows of q or dout, in the two forms that the GEMMs need. By row, a word holds the same lane of
  // kDepth vectors of rows, so P and dS are packed by column without moving between lanes.
  struct Input {
    alignas(64) float transposed[kTransposedFloats];
    float by_row[kStagedFloats];
  };

  struct State {
    Panel panel;
    Input q, dout;
    float dq[kTransposedFloats];  // [channel][row]
    float offset[kPanelRows], delta[kPanelRows];
    // Only with a quantizer.
    float shift[kPanelRows];
  };

  void stage(const Panel& panel, const Strided& tensor, DType dtype, const Tile& tile, int channels, Input& input) {
    float* staged = kDepth == 1 ? input.by_row : rows_;
    panel.gather<Operands>(tensor, dtype, tile.sequence, channels, staged);
    for (int plane = 0; plane < Operands::kPlanes * kPlaneFloats; plane += kPlaneFloats) {
      transpose(staged + plane, row_pitch(channels), input.transposed + plane, kPanelRows, panel.columns,
                ceil_div(channels, kDepth));
      if constexpr (kDepth > 1) Operands::by_row(staged + plane, panel.columns, channels, kLanes, input.by_row + plane);
    }
  }

  void stage_rounded(const Problem& problem, const Gradients& gradients, const Tile& tile, State& state) {
    const Panel& panel = state.panel;
    const int dim = problem.head_dim, dim_v = problem.head_dim_v;
    panel.gather<Operands>(problem.q, problem.dtype, tile.sequence, dim, state.q.by_row);
    panel.gather<Operands>(gradients.dout, problem.dtype, tile.sequence, dim_v, state.dout.by_row);
    quantizer.rotate_queries(panel, state.q.by_row, dim, state.q.transposed, state.shift);
    quantizer.round_queries(problem, panel, state.q.by_row, state.dout.by_row);
    transpose(state.dout.by_row, row_pitch(dim_v), state.dout.transposed, kPanelRows, panel.columns, dim_v);
  }

  void start(const Problem& problem, const Gradients& gradients, const Tile& tile, int first_row, State& state) {
    Panel& panel = state.panel;
    panel.describe(problem, tile, first_row, kPanelRows, kDepth * kLanes);
    if constexpr (Quantizer::kActive) {
      stage_rounded(problem, gradients, tile, state);
    } else {
      stage(panel, problem.q, problem.dtype, tile, problem.head_dim, state.q);
      stage(panel, gradients.dout, problem.dtype, tile, problem.head_dim_v, state.dout);
    }
    clear(state.dq, round_up(problem.head_dim, kLanes) * kPanelRows);
    for (int row = 0; row < panel.rows; ++row) {
      state.offset[row] = packable(backward_offset(*panel.place(row).in(problem.lse, tile.sequence)));
      if constexpr (Quantizer::kActive) state.offset[row] -= state.shift[row];
      state.delta[row] = packable(delta_of(problem, gradients, tile.sequence, state, row));
    }
    for (int row = panel.rows; row < panel.columns; ++row) {
      state.offset[row] = kInfinity;
      state.delta[row] = 0.f;
    }
  }

  // A NaN from the caller may have any bits.
  FA_INLINE static float packable(float value) { return value == value ? value : __builtin_nanf(""); }

  // From the same dout as dP, rounded or not: the two must cancel on a peaked row.
  static float delta_of(const Problem& problem, const Gradients& gradients, const Sequence& sequence,
                        const State& state, int row) {
    const QueryRow place = state.panel.place(row);
    const int dim_v = problem.head_dim_v;
    float out[kMaxChannels], widened[kMaxChannels];
    load_row(place.in(problem.out, problem.dtype, sequence), problem.dtype, dim_v, out);
    if (kDepth > 1) load_row(place.in(gradients.dout, problem.dtype, sequence), problem.dtype, dim_v, widened);
    const float* dout = kDepth > 1 ? widened : state.dout.by_row + row * row_pitch(dim_v);
    return dot(out, dout, dim_v) - (gradients.dlse.data ? *place.in(gradients.dlse, sequence) : 0.f);
  }

  // Leaves P and dS by column in p_ and ds_, and dS in ds_by_row().
  void find_scores(const Problem& problem, const Tile& tile, Interval keys, const State& state) {
    const Panel& panel = state.panel;
    const int skipped = keys.begin - block_.keys.begin;
    const int64_t k_pitch = row_pitch(problem.head_dim), v_pitch = row_pitch(problem.head_dim_v);
    if constexpr (Quantizer::kActive) {
      quantizer.multiply_keys(panel, keys, state.q.transposed, p_);
    } else {
      multiply<Operands>({block_.k + skipped * k_pitch, k_pitch, 1}, {state.q.transposed, kPanelRows}, {p_, kPanelRows},
                         keys.size(), panel.columns, problem.head_dim);
    }
    multiply<Operands>({block_.v + skipped * v_pitch, v_pitch, 1}, {state.dout.transposed, kPanelRows},
                       {ds_, kPanelRows}, keys.size(), panel.columns, problem.head_dim_v);
    const bool drops = problem.dropout.rng_state;
    if (drops) panel.draw_dropout(problem, tile.sequence.index, keys, problem.dropout.keep_scale, kept_);
    const float* added = mask_.by_key(problem, panel, keys);
    if (wants_bias_gradients<kBiasGradient>(problem) || (panel.function.kernels && panel.function.kernels->learns)) {
      add_bias_gradients(problem, panel, keys, {p_, ds_, added, drops ? kept_ : nullptr, state.offset, state.delta},
                         rows_);
    }
    if (panel.plain(keys) && !drops && !added) {
      differentiate<true>(keys, state, false, nullptr);
    } else {
      differentiate<false>(keys, state, drops, added);
    }
  }

  void add_to_keys(const Problem& problem, Interval keys, const State& state, KeySums sums) {
    const Panel& panel = state.panel;
    const auto add = [&](const float* scores, const Input& input, int channels, float* to) {
      const int64_t pitch = row_pitch(channels);
      multiply<Sums>({scores, kPanelRows, 1}, {input.by_row, pitch}, {to + keys.begin * pitch, pitch, true},
                     keys.size(), channels, kDepth == 1 ? panel.rows : panel.columns);
    };
    if constexpr (Quantizer::kActive) {
      add(quantizer.rounded(panel, keys, p_), state.dout, problem.head_dim_v, sums.dv);
      add(quantizer.rounded(panel, keys, ds_), state.q, problem.head_dim, sums.dk);
    } else {
      add(p_, state.dout, problem.head_dim_v, sums.dv);
      add(ds_, state.q, problem.head_dim, sums.dk);
    }
  }

  void add_to_queries(const Problem& problem, Interval keys, const LeftOperand& k, State& state) {
    const int skipped = keys.begin - block_.keys.begin, columns = state.panel.columns;
    const float* ds = ds_by_row();
    if constexpr (Quantizer::kActive) ds = quantizer.rounded(state.panel, keys, ds_);
    multiply<Sums>(k.from_step(skipped / kDepth), {ds, kPanelRows}, {state.dq, kPanelRows, true}, problem.head_dim,
                   columns, keys.size());
  }

  FA_INLINE float* ds_by_row() { return kDepth == 1 ? ds_ : packed_ds_; }

  // Turns Q K^T in p_ into P, and dP in ds_ into dS, in squares of kDepth keys and vectors of rows.
  template <bool kPlain>
  void differentiate(Interval keys, const State& state, bool drops, const float* added) {
    const float scale = state.panel.variant.exponent_scale();
    for (int column = 0; column < state.panel.columns; column += kDepth * kLanes) {
      Floats offsets[kDepth], deltas[kDepth];
      for (int j = 0; j < kDepth; ++j) offsets[j] = load(state.offset + column + j * kLanes);
      for (int j = 0; j < kDepth; ++j) deltas[j] = load(state.delta + column + j * kLanes);
      LaneRows lanes[kDepth];
      for (int j = 0; !kPlain && j < kDepth; ++j) lanes[j] = state.panel.rows_from(column + j * kLanes);
      for (int step = 0; step < keys.size() / kDepth; ++step) {
        Floats ds_of_rows[kDepth][kDepth];
        FA_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          const int row = step * kDepth + i;
          Floats p[kDepth], ds[kDepth];
          FA_UNROLL
          for (int j = 0; j < kDepth; ++j) {
            const int at = row * kPanelRows + column + j * kLanes;
            const Floats kept = !kPlain && drops ? load(kept_ + at) : splat(1.f);
            Floats gradient = load(ds_ + at) * kept - deltas[j];
            const Floats scores = kPlain ? load(p_ + at) * scale
                                         : lanes[j].score(load(p_ + at), gradient, Ints{} + (keys.begin + row),
                                                          added ? added + at : nullptr);
            const Floats undropped = Operands::probabilities(lesser_of(Floats{}, scores - offsets[j]));
            p[j] = undropped * kept;
            ds_of_rows[j][i] = ds[j] = undropped * gradient;
          }
          Operands::store_packed(p_ + row * kPanelRows + column / kDepth, p);
          Operands::store_packed(ds_ + row * kPanelRows + column / kDepth, ds);
        }
        if constexpr (kDepth > 1) {
          FA_UNROLL
          for (int j = 0; j < kDepth; ++j) {
            Operands::store_packed(packed_ds_ + step * kPanelRows + column + j * kLanes, ds_of_rows[j]);
          }
        }
      }
    }
  }

  void finish(const Problem& problem, const Gradients& gradients, const Tile& tile, const State& state) {
    const int pitch = row_pitch(problem.head_dim);
    transpose(state.dq, kPanelRows, rows_, pitch, problem.head_dim, state.panel.rows);
    for (int row = 0; row < state.panel.rows; ++row) {
      const QueryRow place = state.panel.place(row);
      *place.in(gradients.delta, tile.sequence) = state.delta[row];
      store_row(rows_ + row * pitch, problem.head_dim, problem.scale, problem.dtype,
                place.in(gradients.dq, problem.dtype, tile.sequence));
    }
  }

  State states_[Operands::kTileRows / kPanelRows];
  KeyBlock<Operands> block_;
  MaskPatch mask_;
  alignas(64) float p_[kScoreFloats];
  float ds_[kScoreFloats];
  float packed_ds_[kScoreFloats / 2];
  float kept_[kScoreFloats];  // dropout's factors
  float spare_k_[kBlockKeys / 2 * kMaxPitch];
  float rows_[kStagedFloats];
};

inline void store_key_sums(const Problem& problem, const Gradients& gradients, const Sequence& sequence, int head_k,
                           KeySums sums, int parts, int64_t part_floats) {
  const auto write = [&](float* floats, int channels, float factor, const Strided& tensor) {
    for (int key = 0; key < sequence.owned_k; ++key) {
      char* to = row_at(tensor, problem.dtype, sequence.batch_k, sequence.begin_k + key, head_k);
      if (key >= sequence.len_k) {
        memset(to, 0, channels * element_bytes(problem.dtype));
        continue;
      }
      float* row = floats + int64_t{key} * row_pitch(channels);
      for (int part = 1; part < parts; ++part) add_row(row + part * part_floats, channels, 1.f, row);
      store_row(row, channels, factor, problem.dtype, to);
    }
  };
  write(sums.dk, problem.head_dim, problem.scale, gradients.dk);
  write(sums.dv, problem.head_dim_v, 1.f, gradients.dv);
}

}  // namespace
}  // namespace fa::cpu
