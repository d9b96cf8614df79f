// Masks, variants and dropout on a warp's 16 rows of accumulators, which mma and wgmma lay out alike.
//
// A lane holds rows l / 4 and l / 4 + 8, its two halves, and of each block of 8 columns the two from 2 * (l % 4) on.
// Rows are queries and columns keys, or the reverse for the transposed GEMM K Q^T.
#pragma once

#include "core/dropout.h"
#include "core/mask/mask_bits.h"
#include "core/mask/tile_walk.h"
#include "core/variant/variant.h"
#include "nvidia/common/ptx.cuh"

namespace fa::nvidia {

FA_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
FA_DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
FA_DEVICE int lane_column() { return 2 * (lane_index() % 4); }

// Calls visit(block, index), where tile[block].value[index] lies in half index / 2.
template <int kBlocks, class Visit>
FA_DEVICE void for_each_value(Visit visit) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int index = 0; index < 4; ++index) visit(block, index);
  }
}

template <int kBlocks>
FA_DEVICE void scale_rows(Accumulator (&tile)[kBlocks], const float (&factor)[2]) {
  for_each_value<kBlocks>([&](int block, int index) { tile[block].value[index] *= factor[index / 2]; });
}

// One bit for each of a lane's values. The compiler turns a word of them into predicates seven at a time.
template <int kBlocks>
struct ValueBits {
  static constexpr int kWords = ceil_div(2 * kBlocks, 32);
  uint32_t word[2][kWords];

  FA_DEVICE static ValueBits all() {
    ValueBits bits;
#pragma unroll
    for (int index = 0; index < kWords; ++index) bits.word[0][index] = bits.word[1][index] = ~0u;
    return bits;
  }

  FA_DEVICE bool test(int block, int index) const {
    const int bit = 2 * block + index % 2;
    return word[index / 2][bit / 32] & (1u << bit % 32);
  }

  FA_DEVICE void set(int block, int index) {
    const int bit = 2 * block + index % 2;
    word[index / 2][bit / 32] |= 1u << bit % 32;
  }

  FA_DEVICE void keep_or_fill(Accumulator (&tile)[kBlocks], float fill) const {
    for_each_value<kBlocks>([&](int block, int index) {
      if (!test(block, index)) tile[block].value[index] = fill;
    });
  }
};

// `count` low bits, for any count.
FA_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0u, max(count, 0)); }

// The visible scores of the warp's rows from `first_row` on, and the columns from `first_column` on. The rows
// repeat if `row_bits` drops the high bits of their numbers.
template <int kBlocks, bool kTransposed = false>
FA_DEVICE ValueBits<kBlocks> visible_bits(const Mask& mask, int first_row, int first_column, int row_bits = ~0) {
  const auto lane_columns_before = [&](int column) {
    const int distance = column - first_column - lane_column();
    return 2 * (distance >> 3) + min(distance & 7, 2);
  };
  ValueBits<kBlocks> bits;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + (lane_row(half) & row_bits);
    const Interval columns = kTransposed ? mask.queries_of(row) : mask.keys_of(row);
    const int begin = lane_columns_before(columns.begin), end = lane_columns_before(columns.end);
#pragma unroll
    for (int word = 0; word < bits.kWords; ++word) {
      bits.word[half][word] = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
    }
  }
  return bits;
}

// The same from a plan's bits, for one (sequence, query head). The columns lie in one cell, or fill whole ones.
template <int kBlocks>
FA_DEVICE ValueBits<kBlocks> planned_bits(const MaskCells& cells, int sequence, int head, int first_row,
                                          int first_column) {
  static_assert(kBlocks % 8 == 0 || 8 % kBlocks == 0);
  // Gathers this lane's two bits from each byte.
  const auto own_bits = [](uint32_t word) { return (word >> lane_column() & 0x03030303) * 0x01041040 >> 24; };
  const MaskBits mask(cells, sequence, head, first_row);
  ValueBits<kBlocks> bits{};
#pragma unroll
  for (int cell = 0; cell < ceil_div(kBlocks, 8); ++cell) {
    const int slot = mask.slot(cells, first_column + cell * MaskBits::kSide);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_row(half);
      if constexpr (kBlocks < 8) {
        bits.word[half][0] = own_bits(MaskBits::word(cells, slot, row, first_column) >> (first_column & 31));
      } else {
        const uint64_t both = MaskBits::row(cells, slot, row);
        bits.word[half][cell / 2] |= (own_bits(both) | own_bits(both >> 32) << 8) << cell % 2 * 16;
      }
    }
  }
  return bits;
}

// Calls visit(block, index, whether that score survives dropout). `first_row` and `first_column` are multiples of 16.
template <int kBlocks, bool kTransposed = false, class Visit>
FA_DEVICE void for_each_draw(const DropoutStream& stream, int first_row, int first_column, Visit visit) {
  static_assert(kBlocks % 2 == 0);
  const uint32_t row_patch = patch_of(first_row + lane_row(0));
  const uint32_t first_patch = patch_of(first_column + lane_column());
  const int row_slot = slot_of(lane_row(0));
#pragma unroll
  for (int run = 0; run < kBlocks / 2; ++run) {
    const uint32_t column_patch = first_patch + 4 * run;
    const PhiloxWords draw = kTransposed ? stream.draw(column_patch, row_patch) : stream.draw(row_patch, column_patch);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row_word = row_slot ? draw.word[2 * half + 1] : draw.word[2 * half];
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        const bool keep =
            kTransposed ? stream.keeps(draw.word[slot], row_slot + 2 * half) : stream.keeps(row_word, slot);
        visit(2 * run + slot / 2, 2 * half + slot % 2, keep);
      }
    }
  }
}

template <int kBlocks, bool kTransposed = false>
FA_DEVICE ValueBits<kBlocks> surviving_bits(const DropoutStream& stream, int first_row, int first_column) {
  ValueBits<kBlocks> bits{};
  for_each_draw<kBlocks, kTransposed>(stream, first_row, first_column, [&](int block, int index, bool keep) {
    if (keep) bits.set(block, index);
  });
  return bits;
}

// Where this lane's first score lies, in a warp's tile from (first_row, first_column) on.
template <bool kTransposed = false>
FA_DEVICE At<> lane_position(const Sequence& sequence, int head, int first_row, int first_column) {
  const int row = first_row + lane_row(0), column = first_column + lane_column();
  return At<>::of(sequence.index, head, kTransposed ? column : row, kTransposed ? row : column,
                  sequence.len_k - sequence.len_q);
}

// Calls visit(block, index, where that score lies). `first` is lane_position().
template <int kBlocks, bool kTransposed, class Visit>
FA_DEVICE void for_each_score(const At<>& first, Visit visit) {
  for_each_value<kBlocks>([&](int block, int index) {
    const int down = 8 * (index / 2), across = 8 * block + index % 2;
    visit(block, index, kTransposed ? first.moved(across, down) : first.moved(down, across));
  });
}

// Takes Q K^T through a variant's stages.
template <bool kTransposed = false, class Variant, int kBlocks>
FA_DEVICE void apply_variant(const Variant& variant, Accumulator (&tile)[kBlocks], const At<>& first) {
  variant.apply([&](auto visit) {
    for_each_score<kBlocks, kTransposed>(
        first, [&](int block, int index, const At<>& at) { visit(tile[block].value[index], at); });
  });
}

// The same in the backward pass: `ds` takes the stages' derivatives.
template <bool kTransposed = false, class Variant, int kBlocks>
FA_DEVICE void apply_variant(const Variant& variant, Accumulator (&tile)[kBlocks], Accumulator (&ds)[kBlocks],
                             const At<>& first) {
  variant.apply_with_gradient([&](auto visit) {
    for_each_score<kBlocks, kTransposed>(first, [&](int block, int index, const At<>& at) {
      visit(tile[block].value[index], ds[block].value[index], at);
    });
  });
}

// Rounds a tile into the A operands of the next GEMM.
template <DType kDType, int kBlocks>
FA_DEVICE void pack_tile(Fragment (&operands)[kBlocks / 2], const Accumulator (&tile)[kBlocks]) {
#pragma unroll
  for (int step = 0; step < kBlocks / 2; ++step) operands[step] = pack<kDType>(tile[2 * step], tile[2 * step + 1]);
}

}  // namespace fa::nvidia
