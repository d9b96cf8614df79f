// Where the keys that a decode block reads lie in the cache, and how it fetches their rows.
#pragma once

#include "core/schedule/split.h"
#include "nvidia/common/smem_tile.cuh"

namespace fa::nvidia {

// The keys that some row of a segment sees, up to the end of its last tile.
FA_DEVICE Interval keys_of(const Problem& problem, const Segment& segment, int block_k) {
  const Interval seen = Mask(problem.window, segment.sequence).keys_of_any(segment.query(0), segment.queries());
  return {seen.begin, min_of(seen.end, segment.tiles.end * block_k)};
}

// The row is -1 for a key outside `keys`. The page number is not yet bounded, so that nothing here waits for it.
FA_DEVICE KeyPlace stated_place(const Geometry& geometry, const Sequence& sequence, Interval keys, int key) {
  const int position = sequence.begin_k + key;
  if (!keys.contains(key)) return {0, -1};
  if (!geometry.block_table) return {sequence.batch_k, position};
  return stated_page_place(geometry, sequence.index, position);
}

// Starts copying a thread's chunks of one row: `chunk`, and the same in each later run. Zeros take the place of a null
// row, and of what lies past its `bytes`.
template <class Tile>
FA_DEVICE void copy_cache_row(uint32_t address, const char* source, int chunk, int bytes) {
#pragma unroll
  for (int across = 0; across < Tile::kChunks; across += Tile::kRun) {
    const int byte = (chunk + across) * kChunkBytes;
    copy_async(address + across * kChunkBytes, source + byte, source && byte < bytes);
  }
}

template <int kMostBytes>
FA_DEVICE void prefetch_row(const Strided& tensor, KeyPlace place, int head, int channels, int element_bytes) {
  const char* row = static_cast<const char*>(tensor.data) + tensor.offset(place.batch, place.row, head) * element_bytes;
#pragma unroll
  for (int byte = 0; byte < kMostBytes; byte += 128) {
    if (byte == 0 || byte < channels * element_bytes) prefetch_into_l2(row + byte);
  }
}

// Memory would idle while a block works out its range. So spare threads, numbered from 0, fetch into L2 the keys that
// the range would begin with if all sequences were equally long. If they are not, these are still live keys, which
// some range reads later.
template <class Config>
FA_DEVICE void prefetch_likely_keys(const Problem& problem, const Split& split, int thread) {
  constexpr int kElementBytes = element_bytes(Config::kKvDType), kRowBytes = Config::kHeadDim * kElementBytes;
  // About what arrives in that time. More would hold up the first copies.
  constexpr int kKeys = min_of(96, 24 * 1024 / kRowBytes);
  // With more sequences the start hardly counts.
  constexpr int kMostSequences = 128;
  const Geometry& geometry = problem.geometry;
  if (!split.partials || geometry.batch > kMostSequences) return;
  const int worker = split.heads_k.quotient(blockIdx.x), head_k = split.heads_k.remainder(blockIdx.x);
  const int number = split.workers.quotient(worker * geometry.batch);
  const Sequence sequence = locate_sequence(geometry, number);
  const Interval keys = Mask(problem.window, sequence).keys_of_any(0, sequence.len_q);
  const Interval tiles = keys.tiles(Config::kBlockK);
  const int64_t steps = tiles.size() + kRestartSteps;
  const int64_t tile = tiles.begin + worker * split.range_steps(geometry.batch * steps) - number * steps;
  if (tile < tiles.begin || tile >= tiles.end) return;
  if (thread < split.group.value) {
    prefetch_row<2 * Config::kHeadDim>(problem.q, {sequence.batch_q, sequence.begin_q},
                                       head_k * split.group.value + thread, problem.head_dim, 2);
  }
  const KeyPlace stated = stated_place(geometry, sequence, keys, static_cast<int>(tile) * Config::kBlockK + thread);
  if (thread >= kKeys || stated.row < 0) return;
  const KeyPlace place = bounded_place(geometry, stated);
  prefetch_row<kRowBytes>(problem.k, place, head_k, problem.head_dim, kElementBytes);
  prefetch_row<kRowBytes>(problem.v, place, head_k, problem.head_dim_v, kElementBytes);
}

}  // namespace fa::nvidia
