// A panel's online softmax in the forward pass, from its first scores to its rows of out and lse.
#pragma once

#include "cpu/forward/epilogue.h"
#include "cpu/mask_patch.h"

namespace fa::cpu {
namespace {

// Scores are [key][row] and P is by row, both with a pitch of kRows.
template <class Operands, int kRows, class Quantizer = NoQuantizer>
struct ForwardPanel : Panel {
  static constexpr int kDepth = Operands::kDepth;

  alignas(64) float q[kMaxChannels / kDepth * kRows];
  float out[kMaxChannels * kRows];  // [channel][row]
  float maximum[kRows], sum[kRows];
  float shift[kRows];  // only with a quantizer
  bool attended;       // until then, `out` holds nothing
  bool finished;

  // Rounds the columns up to a multiple of `run`.
  void start(const Problem& problem, const Tile& tile, int first_row, int run) {
    describe(problem, tile, first_row, kRows, run);
    clear(sum, kRows);
    for (float& each : maximum) each = -kInfinity;
    attended = finished = false;
  }

  FA_ONE_COPY void stage_queries(const Problem& problem, const Tile& tile, float* spare) {
    gather<Operands>(problem.q, problem.dtype, tile.sequence, problem.head_dim, spare);
    transpose(spare, row_pitch(problem.head_dim), q, kRows, columns, ceil_div(problem.head_dim, kDepth));
  }

  // Whether a block that ends at `block_end` is the last of `keys` that these rows see.
  FA_INLINE bool ends_by(int block_end, Interval keys) const { return block_end >= min_of(keys_of_any.end, keys.end); }

  // Turns Q K^T into scores, raises the maxima that they pass by more than `slack`, and returns whether it did.
  // `rescales` gets the factors for the output so far. `added` is MaskPatch::by_key().
  bool find_scores(Interval keys, const float* added, float* scores, float slack, float* rescales) {
    Ints grew{};
    for (int column = 0; column < columns; column += kLanes) {
      const Floats old_maximum = load(maximum + column), peak = score_column(keys, added, column, scores + column);
      const Floats new_maximum = peak > old_maximum + slack ? peak : old_maximum;
      const Floats rescale = exp2_or_zero(old_maximum - offsets_for(new_maximum));
      grew |= new_maximum > old_maximum;
      store(rescales + column, rescale);
      store(maximum + column, new_maximum);
      store(sum + column, load(sum + column) * rescale);
    }
    return any(grew);
  }

  // Fills `p`, which may be `scores` itself. `kept` is room for dropout's factors.
  void exponentiate(const Problem& problem, const Tile& tile, Interval keys, const float* scores, float* p,
                    float* kept) {
    const bool drops = problem.dropout.rng_state;
    if (drops) draw_dropout(problem, tile.sequence.index, keys, 1.f, kept);
    for (int column = 0; column < columns; column += kLanes) {
      const Floats offset = offsets_for(load(maximum + column));
      Floats added{};
      for (int key = 0; key < keys.size(); key += kDepth) {
        Floats word[kDepth];
        FA_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          word[i] = Operands::probabilities(load(scores + (key + i) * kRows + column) - offset);
          added += word[i];
          if constexpr (Quantizer::kActive) word[i] = Quantizer::rounded(word[i]);
          if (drops) word[i] *= load(kept + (key + i) * kPanelRows + column);
        }
        store(p + key / kDepth * kRows + column, Operands::pack(word));
      }
      store(sum + column, load(sum + column) + added);
    }
  }

  // Fills `partials` if there are any, else out and lse.
  FA_ONE_COPY void finish(const Problem& problem, const Tile& tile, PartialRow* partials, float* spare) {
    finished = true;
    if constexpr (kDepth == 2) {
      if (!partials) return write_pairs(problem, tile.sequence);
    }
    const int pitch = row_pitch(problem.head_dim_v);
    transpose(out, kRows, spare, pitch, problem.head_dim_v, rows);
    for (int row = 0; row < rows; ++row) {
      const float offset = Quantizer::kActive ? maximum[row] + shift[row] : maximum[row];
      if (partials) {
        keep_row(problem, spare + row * pitch, offset, sum[row], partials[row]);
      } else {
        write_row(problem, tile.sequence, place(row), spare + row * pitch, offset, sum[row]);
      }
    }
  }

 private:
  // For one vector of rows. Returns their largest scores.
  FA_INLINE Floats score_column(Interval keys, const float* added, int column, float* at) const {
    if (added) return score_masked_column(keys, added + column, rows_from(column), at);
    const float scale = variant.exponent_scale();
    if (plain(keys)) return score_each(keys, at, [&](Floats s, int) { return s * scale; });
    const LaneRows lanes = rows_from(column);
    if (!variant.plain()) return score_each(keys, at, [&](Floats s, int key) { return lanes.score(s, Ints{} + key); });
    return score_each(keys, at, [&](Floats s, int key) { return lanes.masked(s * scale, Ints{} + key); });
  }

  FA_ONE_COPY static Floats score_masked_column(Interval keys, const float* added, const LaneRows& lanes, float* at) {
    return score_each(keys, at, [&](Floats s, int key) {
      return lanes.score(s, Ints{} + key, added + (key - keys.begin) * kPanelRows);
    });
  }

  template <class Score>
  FA_INLINE static Floats score_each(Interval keys, float* at, const Score& score_of) {
    constexpr int kChains = min_of(Operands::kKeyStep, 4);
    Floats peaks[kChains];
    for (Floats& peak : peaks) peak = splat(-kInfinity);
    for (int key = keys.begin; key < keys.end; key += kChains) {
      FA_UNROLL
      for (int i = 0; i < kChains; ++i, at += kRows) {
        const Floats scores = score_of(load(at), key + i);
        peaks[i] = greater_of(scores, peaks[i]);
        store(at, scores);
      }
    }
    for (int i = 1; i < kChains; ++i) peaks[0] = greater_of(peaks[i], peaks[0]);
    return peaks[0];
  }

  // write_lse() for the vector of rows from `first` on.
  FA_INLINE Floats write_lses(const Problem& problem, const Sequence& sequence, int first) const {
    const int end = min_of(first + kLanes, rows);
    if (problem.sink.data) {
      Floats scales{};
      for (int row = first; row < end; ++row) {
        scales[row - first] = write_lse(problem, sequence, place(row), maximum[row], sum[row]);
      }
      return scales;
    }
    const Floats sums = load(sum + first);
    const Floats lses = sums == 0.f ? splat(-kInfinity) : (load(maximum + first) + log2_of(sums)) * kLn2;
    for (int row = first; row < end; ++row) *place(row).in(problem.lse, sequence) = lses[row - first];
    return RowFinisher(problem, sequence.index, head[0]).value_scale / sums;
  }

  // Rounds before it transposes, which leaves half as many words to move, and those go straight to the tensor.
  void write_pairs(const Problem& problem, const Sequence& sequence) const {
    char* to[kRows];
    locate(problem.out, DType::kBf16, sequence, to);
    const int channels = problem.head_dim_v, live = rows;
    for (int row = 0; row < live; row += kLanes) {
      const Floats scale = write_lses(problem, sequence, row);
      const Ints idle = load(sum + row) == 0.f;
      const auto result = [&](int channel) { return load(out + min_of(channel, channels - 1) * kRows + row) * scale; };
      for (int channel = 0; channel < channels; channel += 2 * kLanes) {
        Floats square[kLanes];
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = idle ? Floats{} : Operands::pack_results(result(channel + 2 * i), result(channel + 2 * i + 1));
        }
        transpose(square);
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (row + i < live) Operands::store_leading(to[row + i] + 2 * channel, channels - channel, square[i]);
        }
      }
    }
  }
};

}  // namespace
}  // namespace fa::cpu
