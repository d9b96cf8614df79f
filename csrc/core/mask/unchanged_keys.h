// Finds the keys whose scores a dense mask leaves as they are, for decode kernels, which have no plan.
//
// A mask over a cache mostly hides a few keys at the start, for padding, and a few at the end, for a tree of draft
// tokens. So one interval describes the rest well: the run of unchanged keys around the middle.
#pragma once

#include "core/mask/mask.h"

namespace fa {

// One of `lanes` threads' share of the search, in the row of the mask at `row`, whose key 0 is its first element. The
// overlap of all the threads' results holds only unchanged keys. It reads 16 bytes at a time, so it may lose a few.
FA_INLINE Interval unchanged_keys(const MaskTensor& mask, const char* row, Interval keys, int lane, int lanes) {
  constexpr int kBytes = 16, kAtOnce = 4;
  struct alignas(kBytes) Run {
    uint32_t word[kBytes / 4];
  };
  const int size = element_bytes(mask.type), shift = size / 2, run_keys = kBytes >> shift;
  if (mask.column_stride != static_cast<uint32_t>(size)) return {0, 0};
  const uint32_t neutral = mask.type == MaskType::kBool ? 0x01010101 : 0;
  const char* start = row + (int64_t{keys.begin} << shift);
  const int misaligned = -reinterpret_cast<uintptr_t>(start) % kBytes, first = keys.begin + (misaligned >> shift);
  const int runs = max_of(keys.end - first, 0) / run_keys, middle = runs / 2;
  const Run* data = reinterpret_cast<const Run*>(start + misaligned);
  Interval clean{0, runs};
  for (int next = lane; next < runs; next += kAtOnce * lanes) {
    Run loaded[kAtOnce];
    for (int index = 0; index < kAtOnce; ++index) loaded[index] = data[min_of(next + index * lanes, runs - 1)];
    for (int index = 0; index < kAtOnce; ++index) {
      const int run = min_of(next + index * lanes, runs - 1);
      uint32_t changed = 0;
      for (const uint32_t word : loaded[index].word) changed |= word ^ neutral;
      if (changed) clean = clean.overlap(run < middle ? Interval{run + 1, runs} : Interval{0, run});
    }
  }
  return {first + clean.begin * run_keys, first + clean.end * run_keys};
}

// The same for some packed rows. place(index) gives the head and the query of one.
template <class Place>
FA_INLINE Interval unchanged_keys(const MaskTensor& mask, const Sequence& sequence, Interval keys, Interval rows,
                                  Place place, int lane, int lanes) {
  if (mask.from_diagonal) return {0, sequence.len_k - sequence.len_q};
  Interval unchanged = keys = keys.overlap({0, sequence.len_k});
  const char* last = nullptr;
  for (int index = rows.begin; index < rows.end; ++index) {
    const auto [head, query] = place(index);
    const char* row = mask.origin(sequence.index, head) + int64_t{query} * mask.query_stride +
                      int64_t{sequence.begin_k} * mask.column_stride;
    if (row != last) unchanged = unchanged.overlap(unchanged_keys(mask, row, keys, lane, lanes));
    last = row;
  }
  return unchanged;
}

}  // namespace fa
