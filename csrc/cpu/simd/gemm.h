// The one GEMM: words of the left operand are broadcast against vectors of the right one's rows.
#pragma once

#include "cpu/simd/vector.h"

namespace fa::cpu {
namespace {

// Word (row, step) is at words[row * row_pitch + step * step_pitch], so a transposed matrix needs no copy.
struct LeftOperand {
  const float* words;
  int64_t row_pitch, step_pitch;

  FA_INLINE LeftOperand from_step(int step) const { return {words + step * step_pitch, row_pitch, step_pitch}; }
};

struct RightOperand {
  const float* words;
  int64_t pitch;
};

// A product is summed from zero and then added to `floats`, which keeps a long sum's rounding error small.
struct Destination {
  float* floats;
  int64_t pitch;
  bool accumulate = false;
  const float* column_factors = nullptr;  // if given, these first scale what has accumulated
};

constexpr int kPatchVectors = kRegisters / 8;

// One register-sized patch of the result.
template <class Operands, int kRows, int kVectors>
FA_INLINE void multiply_patch(const LeftOperand& left, const RightOperand& right, const Destination& to, int row,
                              int column, int steps) {
  Floats sums[kRows][kVectors] = {};
  const float* left_words = left.words + row * left.row_pitch;
  const float* right_words = right.words + column;
  do {
    Floats vectors[kVectors];
    FA_UNROLL
    for (int j = 0; j < kVectors; ++j) vectors[j] = load(right_words + j * kLanes);
    FA_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Floats word = Floats(Words{} + load<uint32_t>(left_words + i * left.row_pitch));
      FA_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Operands::dot(word, vectors[j], sums[i][j]);
    }
    left_words += left.step_pitch;
    right_words += right.pitch;
  } while (--steps);

  const int64_t pitch = to.pitch;
  float* floats = to.floats + row * pitch + column;
  if (to.accumulate) {
    FA_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Floats factors = to.column_factors ? load(to.column_factors + column + j * kLanes) : splat(1.f);
      FA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = multiply_add(load(floats + i * pitch + j * kLanes), factors, sums[i][j]);
      }
    }
  }
  FA_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FA_UNROLL
    for (int j = 0; j < kVectors; ++j) store(floats + i * pitch + j * kLanes, sums[i][j]);
  }
}

template <class Operands, int kVectors>
FA_ONE_COPY void multiply_strip(const LeftOperand& left, const RightOperand& right, const Destination& to, int rows,
                                int column, int steps) {
  int row = 0;
  // Two patches of four rows keep the multipliers busier than one of six and one of two.
  for (; rows - row >= 6 && rows - row != 8; row += 6) {
    multiply_patch<Operands, 6, kVectors>(left, right, to, row, column, steps);
  }
  for (; rows - row >= 4; row += 4) multiply_patch<Operands, 4, kVectors>(left, right, to, row, column, steps);
  for (; row < rows; ++row) multiply_patch<Operands, 1, kVectors>(left, right, to, row, column, steps);
}

template <class Operands>
void multiply_strips(const LeftOperand& left, const RightOperand& right, const Destination& to, int rows, int columns,
                     int depth) {
  const int steps = ceil_div(depth, Operands::kDepth);
  for (int column = 0; column < columns;) {
    const int remaining = ceil_div(columns - column, kLanes);
    // A strip of one vector has too few sums to hide the multipliers' latency.
    const int vectors = remaining == 5 && kPatchVectors == 4 ? 3 : min_of(remaining, kPatchVectors);
    if (vectors == 1) multiply_strip<Operands, 1>(left, right, to, rows, column, steps);
    if (vectors == 2) multiply_strip<Operands, 2>(left, right, to, rows, column, steps);
    if constexpr (kPatchVectors == 4) {
      if (vectors == 3) multiply_strip<Operands, 3>(left, right, to, rows, column, steps);
      if (vectors == 4) multiply_strip<Operands, 4>(left, right, to, rows, column, steps);
    }
    column += vectors * kLanes;
  }
}

// In cpu/amx/tiles.h.
template <class Operands>
void multiply_on_tiles(const LeftOperand&, const RightOperand&, const Destination&, int rows, int columns, int depth);

// A rows x columns result, columns rounded up to whole vectors, summed over `depth` elements: at least one.
template <class Operands>
FA_INLINE void multiply(const LeftOperand& left, const RightOperand& right, const Destination& to, int rows,
                        int columns, int depth) {
  if constexpr (Operands::kOnTiles) {
    multiply_on_tiles<Operands>(left, right, to, rows, columns, depth);
  } else {
    multiply_strips<Operands>(left, right, to, rows, columns, depth);
  }
}

}  // namespace
}  // namespace fa::cpu
