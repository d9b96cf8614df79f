// The operands of attention below 16 bits, as the quantizer leaves them for a GPU's kernels.
//
// A pack holds every sequence's rows for one head after another. Each sequence starts at a multiple of kPackRows, and
// is filled up to the next with zeros whose scales are positive and finite. Rows outside those stretches are never
// written. A stored value times its scale is the operand.
//
//   by rows      [head][row][width]                       for products that sum over channels
//   by columns   [head][row / kPackRows][width][place]    for products that sum over rows; see place_in_column()
#pragma once

#include "core/schedule/work_order.h"

namespace fa {

// What Q K' multiplies: E4M3, INT8, or E2M1 with an exponent for every 32 channels. All other products take E4M3.
enum class Scheme : int32_t { kExact, kFp8, kSage, kSageMxfp4 };

constexpr int kPackRows = 128;
constexpr int kScaleRows = 64;
constexpr int kMxChannels = 32;

// Both head sizes are filled up with zeros to this power of two, over which Q and K are rotated.
FA_INLINE constexpr int pack_width(int head_dim, int head_dim_v) {
  const int larger = max_of(head_dim, head_dim_v);
  return larger <= 64 ? 64 : larger <= 128 ? 128 : 256;
}

// Of a row of Q or K. MXFP4 has the even channel in a byte's low half.
FA_INLINE constexpr int rotated_row_bytes(Scheme scheme, int width) {
  return scheme == Scheme::kSageMxfp4 ? width / 2 : width;
}

enum class ColumnOrder : int32_t { kWgmma, kMfma };

// Rows are dealt so that the scores in a lane's accumulator are, as they lie, its operand for the next product.
FA_INLINE constexpr int place_in_column(ColumnOrder order, int row) {
  return order == ColumnOrder::kWgmma ? (row & 0x71) | (row & 6) << 1 | (row & 8) >> 2
                                      : (row & 0x63) | (row & 4) << 2 | (row & 24) >> 1;
}

// place_in_column() moves three bits round in a circle, so twice is its inverse.
FA_INLINE constexpr int row_in_column(ColumnOrder order, int place) {
  return place_in_column(order, place_in_column(order, place));
}

static_assert(place_in_column(ColumnOrder::kWgmma, row_in_column(ColumnOrder::kWgmma, 0x32)) == 0x32 &&
              place_in_column(ColumnOrder::kMfma, row_in_column(ColumnOrder::kMfma, 0x27)) == 0x27);

// The forward's V has its channels dealt too, so that a lane's results of a wgmma are runs of 8 channels.
FA_INLINE constexpr int row_of_channel(ColumnOrder order, int channel) {
  return order == ColumnOrder::kWgmma ? (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2 : channel;
}

// `rows` is the same for every array of one side, queries or keys, and a multiple of kPackRows.
template <class Element>
struct PerRow {
  Element* data;
  int rows;

  FA_INLINE Element* at(int head, int row) const { return data + int64_t{head} * rows + row; }
};

struct Pack {
  uint8_t* data;
  float* scales;  // [head][row / kScaleRows]; powers of two under Scheme::kFp8
  int rows, row_bytes;

  // In a pack by columns, `row` must be a multiple of kPackRows.
  FA_INLINE uint8_t* at(int head, int row) const { return data + (int64_t{head} * rows + row) * row_bytes; }
  FA_INLINE float* scale_at(int head, int row) const { return scales + (int64_t{head} * rows + row) / kScaleRows; }
};

struct PackFormat {
  Scheme scheme;
  DType fp8;  // the encoding that the card multiplies
  ColumnOrder order;
  int width;
};

// Where a sequence with live keys starts in the packs. first_row_k is negative if another launch serves it.
struct PackedSequence {
  int first_row_q, first_row_k;
};

// `paged_rows_k` is (batch), and null unless the keys come from pages.
FA_INLINE PackedSequence locate_packed(const Geometry& geometry, const int32_t* paged_rows_k, int index) {
  const auto first_row = [index](const TileSlots& slots) {
    return static_cast<int>(slots.first_slot(index)) * kPackRows;
  };
  return {first_row(query_slots(geometry, kPackRows)),
          paged_rows_k ? paged_rows_k[index] : first_row(key_slots(geometry, kPackRows))};
}

struct QueryTerms {
  float scale;  // of this row of the pack, in place of the pack's own scales
  float shift;  // q . mean(K), which centring took from each of the row's products; 0 under a soft cap
};

// The product of query i and key j is  dot(q[i], k[j]) * terms[i].scale * k.scale(j) + terms[i].shift.
// Under MXFP4 both scales are 1, the exponents apply inside the dot product, and key_bias[j] is added to it.
// The shift does not change a row's weights, so it joins the row's offset only as the row is finished.
struct ForwardPacks {
  PackFormat format;
  const int32_t* paged_rows_k;
  // The caller's q and k already are format.fp8, and are read where they lie, with whatever follows a sequence's end.
  // q.data and k.data are then null; all scales are still there.
  bool in_place;
  // With in_place, for dense batches on wgmma: nothing has been written. All scales are 1, and the kernel packs V.
  bool left_empty;
  Pack q, k;  // by rows
  PerRow<QueryTerms> terms;
  Pack v;            // by columns, with row_of_channel() and no scales of its own
  float* v_scales;   // [sequence][KV head][width]
  Pack q_exponents;  // MXFP4 only: by rows of width / kMxChannels bytes, in E8M0
  Pack k_exponents;
  PerRow<float> key_bias;  // MXFP4 only, by query head: mean(Q) . k[j], which centring took from Q's products
};

// In E4M3. q and k by rows have the forward's bytes. By columns they are not rotated, so neither are dq and dk.
struct BackwardPacks {
  PackFormat format;
  Pack q, k, v, dout;                       // by rows
  Pack q_columns, k_columns, dout_columns;  // dout's two packs share their values and scales
  Pack k_wide;  // by rows, in bf16 and with no scales, in place of k_columns; null unless KernelInfo::wide_dq
  // For each packed query: backward_offset() of its LSE less its shift, and its delta. Filling has +inf and 0.
  PerRow<float> offset, delta;
};

}  // namespace fa
