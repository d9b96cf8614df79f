// The quantized operands of attention below 16 bits, as the quantizer leaves them for a GPU's kernels.
//
// An operand holds every sequence's rows for one head after another. Each sequence starts at a multiple of
// kOperandRows, and is padded to the next with zeros whose scales are positive and finite. Rows outside those stretches
// are never written. A stored value times its scale is the true value.
//
// 8-bit MMAs cannot transpose, so an operand comes in the layout that makes its GEMM K-major:
//
//   row-major    [head][row][width]                                   for GEMMs that sum over channels
//   transposed   [head][row / kOperandRows][width][permuted_row()]    for GEMMs that sum over rows
#pragma once

#include "core/schedule/work_order.h"

namespace fa {

// What Q K' multiplies: E4M3, INT8, or E2M1 with an exponent for every 32 channels. All other GEMMs take E4M3.
enum class Scheme : int32_t { kExact, kFp8, kSage, kSageMxfp4 };

constexpr int kOperandRows = 128;
constexpr int kScaleRows = 64;
constexpr int kMxChannels = 32;

// Both head sizes are padded with zeros to this power of two, over which Q and K are rotated.
FA_INLINE constexpr int operand_width(int head_dim, int head_dim_v) {
  const int larger = max_of(head_dim, head_dim_v);
  return larger <= 64 ? 64 : larger <= 128 ? 128 : 256;
}

// Of a row of Q or K. MXFP4 has the even channel in a byte's low half.
FA_INLINE constexpr int rotated_row_bytes(Scheme scheme, int width) {
  return scheme == Scheme::kSageMxfp4 ? width / 2 : width;
}

// Of NVIDIA, CDNA and RDNA.
enum class RowOrder : int32_t { kWgmma, kMfma, kWmma };

// Rows are permuted so that the scores in a lane's accumulator are, with no shuffle, its fragment for the next GEMM.
FA_INLINE constexpr int permuted_row(RowOrder order, int row) {
  if (order == RowOrder::kWmma) return (row & 0x67) | (row & 8) << 1 | (row & 16) >> 1;
  return order == RowOrder::kWgmma ? (row & 0x71) | (row & 6) << 1 | (row & 8) >> 2
                                   : (row & 0x63) | (row & 4) << 2 | (row & 24) >> 1;
}

// permuted_row() swaps two bits, and is its own inverse; or moves three round in a circle, so twice is its inverse.
FA_INLINE constexpr int unpermuted_row(RowOrder order, int place) {
  return permuted_row(order, order == RowOrder::kWmma ? place : permuted_row(order, place));
}

static_assert(permuted_row(RowOrder::kWgmma, unpermuted_row(RowOrder::kWgmma, 0x32)) == 0x32 &&
              permuted_row(RowOrder::kMfma, unpermuted_row(RowOrder::kMfma, 0x27)) == 0x27);

// The forward's V has its channels permuted too, so that a lane's results of a wgmma are runs of 8 channels.
FA_INLINE constexpr int permuted_channel(RowOrder order, int channel) {
  return order == RowOrder::kWgmma ? (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2 : channel;
}

// `rows` is the same for every array of one side, queries or keys, and a multiple of kOperandRows.
template <class Element>
struct PerRow {
  Element* data;
  int rows;

  FA_INLINE Element* at(int head, int row) const { return data + int64_t{head} * rows + row; }
};

struct QuantizedOperand {
  uint8_t* data;
  float* scales;  // [head][row / kScaleRows]; powers of two, except for rotated Q and K
  int rows, row_bytes;

  // In a transposed operand, `row` must be a multiple of kOperandRows.
  FA_INLINE uint8_t* at(int head, int row) const { return data + (int64_t{head} * rows + row) * row_bytes; }
  FA_INLINE float* scale_at(int head, int row) const { return scales + (int64_t{head} * rows + row) / kScaleRows; }
};

struct OperandFormat {
  Scheme scheme;
  DType fp8;  // the encoding that the card multiplies
  int width;
};

// Where a sequence with live keys starts in the operands. first_row_k is negative if another launch serves it.
struct QuantizedSequence {
  int first_row_q, first_row_k;
};

// `paged_rows_k` is (batch), and null unless the keys come from pages.
FA_INLINE QuantizedSequence locate_quantized(const Geometry& geometry, const int32_t* paged_rows_k, int index) {
  const auto first_row = [index](const TileSlots& slots) {
    return static_cast<int>(slots.first_slot(index)) * kOperandRows;
  };
  return {first_row(query_slots(geometry, kOperandRows)),
          paged_rows_k ? paged_rows_k[index] : first_row(key_slots(geometry, kOperandRows))};
}

struct QueryTerms {
  float scale;  // of this query, in place of the operand's own scales
  float shift;  // q . mean(K), which centering took from each of the row's q . k; 0 under a soft cap
};

// The dot product of query i and key j is  dot(q[i], k[j]) * terms[i].scale * k.scale(j) + terms[i].shift.
// Under MXFP4 both scales are 1, the exponents apply inside the dot product, and key_bias[j] is added to it.
// The shift does not change a row's P, so it joins the row's offset only as the row is finished.
struct ForwardOperands {
  OperandFormat format;
  const int32_t* paged_rows_k;
  // The caller's q and k already are format.fp8, and are read where they lie, with whatever follows a sequence's end.
  // q.data and k.data are then null; all scales are still there.
  bool in_place;
  // With in_place, for dense batches on wgmma: nothing has been written. All scales are 1, and the kernel writes v.
  bool kernel_transposes_v;
  QuantizedOperand q, k;  // row-major
  PerRow<QueryTerms> terms;
  QuantizedOperand v;            // transposed, with permuted_channel() and no scales of its own
  float* v_scales;               // [sequence][KV head][width]
  QuantizedOperand q_exponents;  // MXFP4 only: rows of width / kMxChannels bytes, in E8M0
  QuantizedOperand k_exponents;
  PerRow<float> key_bias;  // MXFP4 only, by query head: mean(Q) . k[j], which centering took from q . k
};

// In E4M3. Row-major q and k have the forward's bytes. Transposed, they are not rotated, so neither are dq and dk.
struct BackwardOperands {
  OperandFormat format;
  QuantizedOperand q, k, v, dout;                                // row-major
  QuantizedOperand q_transposed, k_transposed, dout_transposed;  // dout's two layouts share their values and scales
  QuantizedOperand k_bf16;  // row-major and with no scales, in place of k_transposed; null unless KernelInfo::wide_dq
  // For each query: backward_offset() of its LSE less its shift, and its delta. Padding has +inf and 0.
  PerRow<float> offset, delta;
};

}  // namespace fa
