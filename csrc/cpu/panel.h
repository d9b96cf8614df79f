// A panel: up to kPanelRows packed rows, one to a lane. Its scores are held transposed, as [key][row], so the softmax
// needs no sum across lanes, and K and V are multiplied as they lie.
#pragma once

#include "core/dropout.h"
#include "core/variant/variant.h"
#include "cpu/staging.h"

namespace fa::cpu {
namespace {

struct VectorMath {
  using Value = Floats;
  using Index = Ints;

  FA_INLINE static Floats to_value(Ints indices) { return to_floats(indices); }
  FA_INLINE static Floats tanh(Floats x) { return tanh_of(x); }
  FA_INLINE static Floats abs(Floats x) { return magnitudes(x); }
};

using VectorVariant = Variant<kVariantFeatures & ~kBias, VectorMath>;

// offset_for() in each lane.
FA_INLINE Floats offsets_for(Floats maxima) { return maxima == -kInfinity ? Floats{} : maxima; }

// A user's score function, which lies in a library of its own.
struct UserFunction {
  const CompiledKernels* kernels;  // null: none
  const void* by_head;

  static UserFunction of(const Problem& problem, int sequence) {
    const auto [by_head, kernels] = problem.score_function;
    if (!kernels) return {};
    return {kernels, static_cast<const char*>(by_head) + int64_t{sequence} * problem.heads * kernels->function_bytes};
  }

  struct Results {
    Floats scores, derivatives;
  };
  FA_ONE_COPY static Results apply(UserFunction function, Ints head, Ints query, Ints key, Floats s, bool backward) {
    const auto lanes_of = [](const Ints& values) { return reinterpret_cast<const int*>(&values); };
    Results results{s, splat(1.f)};
    function.kernels->apply({function.by_head, lanes_of(head), lanes_of(query), lanes_of(key), kLanes},
                            reinterpret_cast<float*>(&results.scores),
                            backward ? reinterpret_cast<float*>(&results.derivatives) : nullptr);
    return results;
  }
};

// The variant and the mask of one row in each lane. They take q.k to a score in log2 units.
struct LaneRows {
  VectorVariant variant;
  UserFunction function;
  int sequence, diagonal;
  Ints head, query, key_begin, key_end;

  FA_INLINE Floats masked(Floats scores, Ints keys) const {
    const Floats hidden = splat(-kInfinity);
    return keys < key_begin ? hidden : keys < key_end ? scores : hidden;
  }
  // `added` is null, or this vector of a MaskPatch. A score that it hides stays so, whatever its key holds.
  FA_INLINE Floats finished(Floats s, Ints keys, const float* added) const {
    s *= variant.exponent_scale();
    if (added) s = load(added) == -kInfinity ? load(added) : s + load(added);
    return masked(s, keys);
  }
  FA_INLINE Floats score(Floats s, Ints keys, const float* added = nullptr) const {
    if (__builtin_expect(!!function.kernels, 0)) {
      return finished(UserFunction::apply(function, head, query, keys, s, false).scores, keys, added);
    }
    variant.apply([&](auto visit) FA_INLINE_LAMBDA { visit(s, at(keys)); });
    return finished(s, keys, added);
  }
  // Also multiplies `ds` by the variant's derivative.
  FA_INLINE Floats score(Floats s, Floats& ds, Ints keys, const float* added) const {
    if (__builtin_expect(!!function.kernels, 0)) {
      const UserFunction::Results results = UserFunction::apply(function, head, query, keys, s, true);
      ds *= results.derivatives;
      return finished(results.scores, keys, added);
    }
    variant.apply_with_gradient([&](auto visit) FA_INLINE_LAMBDA { visit(s, ds, at(keys)); });
    return finished(s, keys, added);
  }
  FA_INLINE At<VectorMath> at(Ints keys) const { return At<VectorMath>::of(sequence, head, query, keys, diagonal); }
};

struct Panel {
  alignas(64) int query[kPanelRows], head[kPanelRows];
  int key_begin[kPanelRows], key_end[kPanelRows];
  float slope_log2[kPanelRows];
  int rows;
  int columns;  // rows, in whole vectors: the spare lanes repeat the last row's place, and hold zeros
  int sequence_index, diagonal;
  Interval keys_of_any, keys_of_all;
  VectorVariant variant;  // of the first row; the others differ only in their slopes
  UserFunction function;

  // Takes up to `height` rows, and rounds the columns up to a multiple of `run`.
  FA_ONE_COPY void describe(const Problem& problem, const Tile& tile, int first_row, int height = kPanelRows,
                            int run = kLanes) {
    const Mask mask(problem.window, tile.sequence);
    const int group = problem.group_size();
    rows = min_of(tile.rows - first_row, height);
    columns = round_up(rows, run);
    QueryRow place = query_row(problem, tile, first_row);
    for (int row = 0; row < columns; ++row) {
      query[row] = place.query;
      head[row] = place.head;
      key_begin[row] = mask.keys_of(place.query).begin;
      key_end[row] = mask.keys_of(place.query).end;
      slope_log2[row] = VectorVariant::slope_of(problem, tile.sequence.index, place.head);
      if (row + 1 < rows && ++place.head == (tile.head_k + 1) * group) place = {place.query + 1, place.head - group};
    }
    sequence_index = tile.sequence.index;
    diagonal = mask.diagonal();
    keys_of_any = mask.keys_of_any(query[0], place.query - query[0] + 1);
    keys_of_all = mask.keys_of_all(query[0], place.query - query[0] + 1);
    variant = VectorVariant(problem, tile.sequence.index, head[0]);
    function = UserFunction::of(problem, tile.sequence.index);
    if (function.kernels) variant.used = kAnyScale;  // It leaves log2 units too.
  }

  FA_INLINE QueryRow place(int row) const { return {query[row], head[row]}; }

  // Whether the scores of these keys are only q.k, scaled.
  FA_INLINE bool plain(Interval keys) const { return variant.plain() && keys_of_all.covers(keys.begin, keys.size()); }

  // The rows from `column` on, and one row in every lane.
  FA_INLINE LaneRows rows_from(int column) const {
    return lane_rows([&](const int* values) { return load<Ints>(values + column); }, load(slope_log2 + column));
  }
  FA_INLINE LaneRows one_row(int row) const {
    return lane_rows([&](const int* values) { return Ints{} + values[row]; }, splat(slope_log2[row]));
  }
  template <class Pick>
  FA_INLINE LaneRows lane_rows(Pick pick, Floats slopes_log2) const {
    LaneRows lanes{variant,    function,    sequence_index,  diagonal,
                   pick(head), pick(query), pick(key_begin), pick(key_end)};
    lanes.variant.slope_log2 = slopes_log2;
    return lanes;
  }

  // The addresses of the rows in a tensor shaped like q.
  template <class Address>
  FA_INLINE void locate(Strided tensor, DType dtype, Sequence sequence, Address* addresses) const {
    for (int row = 0, end = rows; row < end; ++row) addresses[row] = place(row).in(tensor, dtype, sequence);
  }

  // Fills `staged` with the rows of a tensor shaped like q, by column.
  template <class Operands>
  FA_ONE_COPY void gather(const Strided& tensor, DType dtype, const Sequence& sequence, int channels,
                          float* staged) const {
    const int pitch = row_pitch(channels), bytes = channels * element_bytes(dtype);
    const char* from[kPanelRows];
    locate(tensor, dtype, sequence, from);
    for (int row = 0, live = rows, end = columns; row < end; ++row) {
      if (row + kPrefetchRows < live) prefetch(from[row + kPrefetchRows], bytes);
      Operands::stage(row < live ? from[row] : nullptr, dtype, channels, staged + row * pitch);
    }
  }

  // Sets factors[key - keys.begin][row] to `kept` or, where dropout drops the score, to 0.
  FA_ONE_COPY void draw_dropout(const Problem& problem, int sequence, Interval keys, float kept, float* factors) const {
    const DropoutStream any_head(problem.dropout, sequence, 0);
    for (int run = keys.begin & ~15; run < keys.end; run += 16) {
      for (int first = run; first < run + 8; first += 2) {
        uint32_t words[kPanelRows];
        for (int row = 0; row < columns; ++row) {
          DropoutStream stream = any_head;
          stream.head = head[row];
          const PhiloxWords drawn = stream.draw(patch_of(query[row]), patch_of(first));
          const int slot = slot_of(query[row]);
          const uint32_t low = slot & 1 ? drawn.word[1] : drawn.word[0],
                         high = slot & 1 ? drawn.word[3] : drawn.word[2];
          words[row] = slot & 2 ? high : low;
        }
        for (int slot = 0; slot < 4; ++slot) {
          const int key = first + (slot & 1) + (slot & 2) * 4;
          if (!keys.contains(key)) continue;
          float* to = factors + (key - keys.begin) * kPanelRows;
          for (int row = 0; row < columns; ++row) to[row] = any_head.keeps(words[row], slot) ? kept : 0.f;
        }
      }
    }
  }
};

constexpr int kScoreFloats = kBlockKeys * kPanelRows;
constexpr int kTransposedFloats = kMaxChannels * kPanelRows;
constexpr int kStagedFloats = kPanelRows * kMaxPitch;

}  // namespace
}  // namespace fa::cpu
