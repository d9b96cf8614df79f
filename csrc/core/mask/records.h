// The plain records of a call's mask and bias, which are part of its Problem.
#pragma once

#include "core/util/divisor.h"

namespace fa {

// Which rows stream past the ones that a kernel holds.
enum class Streams { kKeys, kQueries };

enum class MaskType : int32_t { kBool, kFp16, kBf16, kFp32 };

FA_INLINE constexpr int element_bytes(MaskType type) {
  return type == MaskType::kBool ? 1 : type == MaskType::kFp32 ? 4 : 2;
}

// A (batch, head, query, column) tensor in place, with no alignment beyond its elements'. Strides count bytes, and 0
// broadcasts. A key's column is its position, left padding included, unless `from_diagonal` is set.
struct MaskTensor {
  const char* data;  // null: none
  int64_t batch_stride, head_stride;
  uint32_t query_stride, column_stride;
  int queries, columns;  // at least 1 each; a score outside them is left as it is
  MaskType type;
  bool from_diagonal;  // qq_bias: column 0 is the key on the first query's diagonal
  bool over_cache;     // the call has no backward pass

  FA_INLINE const char* origin(int sequence, int head) const {
    return data + sequence * batch_stride + head * head_stride;
  }
  FA_INLINE bool additive() const { return data && type != MaskType::kBool; }
  FA_INLINE bool boolean() const { return data && type == MaskType::kBool; }
};

// What a table says of a block or cell of the mask. A number from kFirstPartial on also says where its values are.
constexpr int kHidden = 0, kWhole = 1, kFirstPartial = 2;

// A boolean mask in blocks, which are counted from the top left.
struct BlockMask {
  const int32_t* table;               // (batch, head, row of blocks, column of blocks); null: none
  int64_t batch_stride, head_stride;  // in entries; 0 broadcasts
  int row_stride;
  MaskTensor partial;  // its batch numbers the partial blocks, and its sizes are a block's: multiples of 64
  int partial_count;

  // Bounded: a number that names no partial block hides its own.
  FA_INLINE int entry(int sequence, int head, int row, int column) const {
    const int stated = table[sequence * batch_stride + head * head_stride + int64_t{row} * row_stride + column];
    return stated < 0 || stated - kFirstPartial >= partial_count ? kHidden : stated;
  }
  FA_INLINE bool shows(int sequence, int head, int query, int key) const {
    const int block = entry(sequence, head, query / partial.queries, key / partial.columns);
    if (block < kFirstPartial) return block == kWhole;
    return partial.origin(block - kFirstPartial, 0)[int64_t{query % partial.queries} * partial.query_stride +
                                                    int64_t{key % partial.columns} * partial.column_stride];
  }
};

// A boolean mask as GPU kernels read it, in cells of 64 own rows by 64 streamed rows. See core/mask/mask_bits.h.
struct MaskCells {
  static constexpr int kSide = 64;

  const int32_t* slots;  // (batch, head, own cell, streamed cell): kHidden, kWhole, or the slot of a partial cell
  const uint64_t* bits;  // (slot, own row), with bit j for streamed row j; slots kHidden and kWhole exist too
  int64_t batch_stride, head_stride;  // of `slots`; 0 broadcasts
  int own_stride, streamed_stride;
  int last_own, last_streamed;  // cells
};

// For each own tile, the streamed tiles that a boolean mask does not wholly hide. A list is `tiles + 1` counts, of the
// listed tiles before each streamed tile, and then its entries in rising order: 2 * tile, plus 1 if it is partial.
struct TileLists {
  const int32_t* data;                            // null without a boolean mask
  int64_t batch_stride, head_stride, own_stride;  // 0 broadcasts
  int tiles;                                      // streamed ones
  Divisor heads_together;                         // so many query heads share a list, which is the union of theirs

  FA_INLINE const int32_t* of(int sequence, int head, int own_tile) const {
    return data + sequence * batch_stride + heads_together.quotient(head) * head_stride + own_tile * own_stride;
  }
};

// Made on the device for one kernel's tiles, by plan_mask() of host/launch.h. It knows nothing of windows and lengths.
struct MaskPlan {
  TileLists lists;
  MaskCells cells;
};

// The unit of sums in fixed point. Integer additions give the same total in any order.
struct FixedPoint {
  float per_unit;
  int overflowed;  // set by a term that is not finite
};

enum class SumType : int32_t {
  kFp32,   // by atomic addition
  kFixed,  // int64, by atomic addition
  kFp16,   // stored, since each element has only one term
  kBf16,
};

// Where a gradient is summed: (batch, head, query, key), zero at first. Strides count elements, and 0 sums an axis.
struct GradientSums {
  void* data;  // null when the gradient is not wanted
  FixedPoint* fixed;
  int64_t batch_stride, head_stride;
  uint32_t query_stride, key_stride;
  SumType type;
};

}  // namespace fa
