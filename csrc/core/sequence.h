// One sequence's rows in dense, ragged or paged tensors. Whatever the index arrays hold, the rows lie inside the
// tensors.
#pragma once

#include "core/problem.h"

namespace fa {

// Query i is at (batch_q, begin_q + i) and key j at (batch_k, begin_k + j), or at locate_key() when paged.
struct Sequence {
  int index;  // for per-sequence arrays and dropout counters; always in [0, batch)
  int batch_q, begin_q, len_q;
  int batch_k, begin_k, len_k;
  int owned_k;  // at least len_k: keys from len_k on are not attended to, and the backward zeroes their gradients
};

// A ragged batch has two margins, numbered -1 and batch: the rows before the first boundary and after the last. They
// are sequences without live keys, so their rows come back as zeros with no code of their own.
FA_INLINE int first_sequence(const Geometry& geometry) { return geometry.cu_seqlens_q ? -1 : 0; }
FA_INLINE int end_sequence(const Geometry& geometry) { return geometry.batch + (geometry.cu_seqlens_q ? 1 : 0); }

FA_INLINE int boundary(const int32_t* cu_seqlens, int sequence, int batch, int rows) {
  return sequence < 0 ? 0 : sequence > batch ? rows : clamp_to<int>(cu_seqlens[sequence], 0, rows);
}

// The rows of q that belong to a sequence, used or not.
struct QuerySlot {
  int batch, begin, rows;
};

FA_INLINE QuerySlot query_slot(const Geometry& geometry, int number) {
  if (!geometry.cu_seqlens_q) return {clamp_to(number, 0, geometry.batch - 1), 0, geometry.rows_q};
  const int begin = boundary(geometry.cu_seqlens_q, number, geometry.batch, geometry.rows_q);
  return {0, begin, max_of(boundary(geometry.cu_seqlens_q, number + 1, geometry.batch, geometry.rows_q) - begin, 0)};
}

FA_INLINE Sequence locate_sequence(const Geometry& geometry, int number) {
  const int index = clamp_to(number, 0, geometry.batch - 1);
  const QuerySlot slot = query_slot(geometry, number);
  Sequence sequence{index, slot.batch, slot.begin, slot.rows, index, 0, geometry.rows_k, geometry.rows_k};
  if (geometry.seqused_q && number == index) sequence.len_q = clamp_to<int>(geometry.seqused_q[index], 0, slot.rows);
  if (geometry.cu_seqlens_k && !geometry.block_table) {
    sequence.batch_k = 0;
    sequence.begin_k = boundary(geometry.cu_seqlens_k, number, geometry.batch, geometry.rows_k);
    const int end = boundary(geometry.cu_seqlens_k, number + 1, geometry.batch, geometry.rows_k);
    sequence.owned_k = max_of(end - sequence.begin_k, 0);
  }
  if (geometry.cache_batch_idx) {
    sequence.batch_k = clamp_to<int>(geometry.cache_batch_idx[index], 0, geometry.entries_k - 1);
  }
  int64_t used = sequence.owned_k;
  if (geometry.seqused_k) {
    used = int64_t{max_of<int>(geometry.seqused_k[index], 0)} + geometry.appended_k;
  } else if (geometry.cu_seqlens_k && geometry.block_table) {
    used = int64_t{geometry.cu_seqlens_k[index + 1]} - geometry.cu_seqlens_k[index];
  }
  sequence.len_k = number == index ? static_cast<int>(clamp_to<int64_t>(used, 0, sequence.owned_k)) : 0;
  if (geometry.leftpad_k) {
    const int padding = clamp_to<int>(geometry.leftpad_k[index], 0, sequence.len_k);
    sequence.begin_k += padding;
    sequence.len_k -= padding;
    sequence.owned_k -= padding;
  }
  return sequence;
}

struct KeyPlace {
  int batch, row;
};

// Where block_table says that a position in [0, rows_k) lies. The page number is not checked.
FA_INLINE KeyPlace stated_page_place(const Geometry& geometry, int index, uint32_t position) {
  const uint32_t slot = position / static_cast<uint32_t>(geometry.page_size);
  return {geometry.block_table[index * geometry.block_table_stride + slot],
          static_cast<int>(position - slot * geometry.page_size)};
}

// For reading, a bad page number stands for some other page of the pool.
FA_INLINE KeyPlace bounded_place(const Geometry& geometry, KeyPlace place) {
  return {clamp_to(place.batch, 0, geometry.entries_k - 1), place.row};
}

// Where a paged sequence's key lies, for key in [0, len_k).
FA_INLINE KeyPlace locate_paged_key(const Geometry& geometry, const Sequence& sequence, int key) {
  return bounded_place(geometry, stated_page_place(geometry, sequence.index, sequence.begin_k + key));
}

FA_INLINE KeyPlace locate_key(const Geometry& geometry, const Sequence& sequence, int key) {
  if (geometry.block_table) return locate_paged_key(geometry, sequence, key);
  return {sequence.batch_k, sequence.begin_k + key};
}

// Margins stay with the forward kernel, which writes their zeros.
FA_INLINE bool left_to_decode(const Problem& problem, int number, const Sequence& sequence) {
  const bool long_keys = problem.decode_over_k > 0 && sequence.len_k > problem.decode_over_k;
  return number == sequence.index && (sequence.len_q <= problem.decode_len_q || long_keys);
}

}  // namespace fa
