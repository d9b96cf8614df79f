// The plain records that describe one validated call. Kernels take them by value.
#pragma once

#include "core/mask/records.h"
#include "core/util/divisor.h"
#include "core/util/dtype.h"
#include "core/variant/features.h"

namespace fa {

// Lengths and window bounds stay below this, so that sums of three of them fit in 32 bits.
constexpr int kMaxLength = 1 << 29;

constexpr int kMaxHeadDim = 512;
// In MLA a key is a value followed by rotary channels. Q and K may be this wide, in the forward pass only.
constexpr int kMaxMlaHeadDim = kMaxHeadDim + 64;
constexpr int kMaxQuantizedHeadDim = 256;

// A (batch, row, head, channel) tensor with adjacent channels. Strides count elements. A ragged tensor has a batch
// stride of 0; in a paged one, "batch" is the page and "row" the slot within it.
struct Strided {
  void* data;
  int64_t batch_stride, row_stride, head_stride;

  FA_INLINE int64_t offset(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
  template <class Element>
  FA_INLINE Element* at(int batch, int row, int head) const {
    return static_cast<Element*>(data) + offset(batch, row, head);
  }
};

// One float for each query row: (batch, head, row), or (head, row) with a batch stride of 0 when ragged.
struct RowValues {
  float* data;
  int64_t batch_stride, head_stride;

  FA_INLINE float* at(int batch, int row, int head) const {
    return data + batch * batch_stride + head * head_stride + row;
  }
};

// An optional float for each (sequence, head); a stride of 0 broadcasts.
struct HeadValues {
  const float* data;
  int64_t batch_stride, head_stride;

  FA_INLINE float get(int sequence, int head, float absent) const {
    return data ? data[sequence * batch_stride + head * head_stride] : absent;
  }
};

// Where each sequence's rows lie. Kernels read it through core/sequence.h, which bounds every value in these arrays.
struct Geometry {
  int batch;                       // sequences
  int rows_q;                      // rows of q in each batch entry, or in all when ragged
  int rows_k;                      // the same for k and v; when paged, what one row of block_table can address
  int entries_k;                   // batch entries of k and v, or pages; 1 when ragged
  int max_len_q, max_len_k;        // the caller's word for the longest lengths: a hint, which nothing may rely on
  const int32_t* cu_seqlens_q;     // (batch + 1) and never decreasing, or null when dense
  const int32_t* cu_seqlens_k;     // the same; when paged it gives lengths only
  const int32_t* seqused_q;        // (batch) or null: queries in use; the host zeroes the results of the others
  const int32_t* seqused_k;        // (batch) or null: keys in use, left padding included
  int appended_k;                  // added to seqused_k: keys that this call has just appended
  const int32_t* leftpad_k;        // (batch) or null: leading keys to skip
  const int32_t* cache_batch_idx;  // (batch) or null: the entry of k and v that a sequence reads
  const int32_t* block_table;      // (batch, rows_k / page_size) or null
  int64_t block_table_stride;
  int page_size;
};

// Cuts the key positions into chunks of one size, from 0 on. By default one chunk holds every position.
struct Chunks {
  Divisor size = {1 << 30, 1, 30};
  int lift = kMaxLength;  // Added before dividing, since a query's diagonal may lie before the first key.

  // 0 means no chunks.
  static Chunks of(int64_t size) {
    if (size <= 0) return {};
    const int bounded = static_cast<int>(min_of<int64_t>(size, kMaxLength));
    return {Divisor::of(bounded), round_up(kMaxLength, bounded)};
  }

  FA_INLINE bool used() const { return size.value <= kMaxLength; }
  FA_INLINE int start_of(int position) const { return size.quotient(position + lift) * size.value - lift; }
};

// Query i of a sequence sees the keys that are within [c - left, c + right] and in c's chunk, where
// c = i + len_k - len_q. An open side is kMaxLength; causal is right = 0.
struct Window {
  int left, right;
  Chunks chunks = {};

  FA_INLINE bool bounded_left() const { return left < kMaxLength || chunks.used(); }
  FA_INLINE bool bounded_right() const { return right < kMaxLength || chunks.used(); }
  // The most keys that one query sees, and the most queries that see one key.
  FA_INLINE int width() const { return min_of(left + right + 1, chunks.size.value); }
};

struct Dropout {
  const int64_t* rng_state;  // two words for each run of sequences, on the device; null without dropout
  uint32_t drop_below;       // a 32-bit draw under this is dropped
  float keep_scale;          // 1 / (1 - p); 1 without dropout
  Divisor run;               // how many sequences share a seed: all, unless vmap has joined several calls
};

// A user's function of the score, and the kernels that were compiled for it.
struct ScoreFunction {
  const void* by_head;
  const struct CompiledKernels* kernels;  // null: none
};

// On a GPU, both head sizes are multiples of 8 (16 for FP8), and every row starts on a 16-byte boundary.
struct Problem {
  DType dtype;     // of q, out and the gradients
  DType kv_dtype;  // the same, or an FP8 type for a cache
  int heads, heads_k;
  int head_dim, head_dim_v;
  Geometry geometry;
  Window window;
  float scale;
  float softcap;            // 0: none
  HeadValues alibi_slopes;  // by query head
  HeadValues sink;          // by query head
  // Positive factors on the stored values, by KV head, for any dtype. Forward only.
  HeadValues q_descale, k_descale, v_descale;
  Dropout dropout;
  // The forward kernel leaves alone the sequences with 1 to this many queries: the decode kernel serves them.
  int decode_len_q;
  int decode_over_k;  // unless 0, it also leaves those with more keys than this
  Strided q, k, v, out;
  RowValues lse;
  MaskTensor mask;  // attn_mask or qq_bias
  BlockMask block_mask;
  MaskPlan mask_plan;  // a launcher fills it in, for its own tiles
  GradientSums bias_gradient, slope_gradient;
  ScoreFunction score_function;
  // MLA with absorbed weights: the product in a score is q.k + qv.v, so V is read once, as both key and value. qv has
  // head_dim_v channels. head_dim counts only those of q and k, and may be 0.
  bool latent;
  Strided qv;

  FA_INLINE bool has_boolean_mask() const { return mask.boolean() || block_mask.table; }
  FA_INLINE bool masked() const { return mask.data || block_mask.table || slope_gradient.data; }
  FA_INLINE int group_size() const { return heads / heads_k; }
  FA_INLINE Features features() const {
    return (softcap > 0.f ? kSoftCap : 0) | (alibi_slopes.data ? kAlibi : 0) | (dropout.rng_state ? kDropout : 0) |
           (scale > 0.f ? 0 : kAnyScale) | (geometry.block_table ? kPages : 0) | (mask.additive() ? kBias : 0) |
           (has_boolean_mask() ? kTileMask : 0) | (bias_gradient.data || slope_gradient.data ? kBiasGradient : 0) |
           (score_function.kernels ? kScoreFunction : 0) | (latent ? kLatent : 0);
  }
};

// The fp32 sum of dS K over key tiles, not yet multiplied by the scale: (batch, head, row, width), contiguous, with a
// batch of 1 when ragged. It has no spare rows, so a partial tile must leave the rows past its sequence alone.
struct DqAccumulator {
  float* data;  // null when a kernel of its own writes dq
  int64_t batch_stride, head_stride;
  int width;  // the kernel's head-size bucket

  FA_INLINE float* at(int batch, int row, int head) const {
    return data + batch * batch_stride + head * head_stride + int64_t{row} * width;
  }
};

// What the backward pass adds to a Problem. Unless a GPU kernel finds delta itself, delta is filled before it runs, and
// dq_accumulator is cleared; afterwards the accumulator is scaled and rounded into dq.
struct Gradients {
  Strided dout, dq, dk, dv;
  RowValues dlse;   // may be null
  RowValues delta;  // sum(dout * out) - dlse, so that dS = P * (dP - delta)
  DqAccumulator dq_accumulator;
  bool deterministic;
};

}  // namespace fa
