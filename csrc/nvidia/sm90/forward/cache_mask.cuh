// A mask over a cache, in a kernel that is otherwise plain: it packs heads, splits keys and may read pages.
//
// Such a mask, a tree of draft tokens say, leaves nearly all keys as they are. Those stay in the interval that needs no
// masking, and only the tiles outside it read the mask, where it lies.
#pragma once

#include "core/mask/unchanged_keys.h"
#include "core/schedule/forward_order.h"
#include "nvidia/common/launch.cuh"
#include "nvidia/common/score_tile.cuh"

namespace fa::sm90 {

using namespace nvidia;

// The keys that each row of the mask leaves unchanged: (sequence, head, query), with one head if they share the mask.
// qq_bias needs none.
struct UnchangedKeys {
  Interval* rows;
  int heads;

  FA_DEVICE Interval* of(const Problem& problem, int sequence, int head, int query) const {
    return rows + (int64_t{sequence} * heads + min(head, heads - 1)) * problem.geometry.rows_q + query;
  }

  // Of `count` packed rows from `first_row` of a work tile on. Also starts fetching qq_bias.
  template <class Work>
  FA_DEVICE Interval in_all(const Problem& problem, const HeadPacking& packing, const Work& work, int first_row,
                            int count) const {
    const Sequence& sequence = work.sequence;
    const MaskTensor& mask = problem.mask;
    Interval keys{0, sequence.len_k};
#pragma unroll 4
    for (int index = 0; index < count; ++index) {
      const PackedRow row = packing.row(first_row + index);
      const int query = min(work.first_row + row.query, sequence.len_q - 1);
      if (!mask.from_diagonal) {
        keys = keys.overlap(*of(problem, sequence.index, work.head + row.head, query));
      } else if (query < mask.queries) {
        keys.end = sequence.len_k - sequence.len_q;
        prefetch_into_l2(mask.data + int64_t{query} * mask.query_stride);
      }
    }
    return keys;
  }
};

// A block for each row of the mask.
template <int kThreads>
__global__ __launch_bounds__(kThreads) void search_mask_kernel(const __grid_constant__ Problem problem,
                                                               const UnchangedKeys result) {
  struct Place {
    int head, query;
  };
  __shared__ Interval found;
  const uint32_t rows = problem.geometry.rows_q, pair = blockIdx.x / rows;
  const Sequence sequence = locate_sequence(problem.geometry, pair / result.heads);
  const Place place{static_cast<int>(pair % result.heads), static_cast<int>(blockIdx.x % rows)};
  const Interval keys{0, sequence.len_k};
  if (threadIdx.x == 0) found = keys;
  const Interval own =
      unchanged_keys(problem.mask, sequence, keys, {0, 1}, [&](int) { return place; }, threadIdx.x, kThreads);
  __syncthreads();
  atomicMax(&found.begin, own.begin);
  atomicMin(&found.end, own.end);
  __syncthreads();
  if (threadIdx.x == 0) result.rows[blockIdx.x] = found;
}

template <int kThreads = 256>
UnchangedKeys search_mask(const Problem& problem, const Launch& launch) {
  if (problem.mask.from_diagonal) return {};
  const int heads = problem.mask.head_stride ? problem.heads : 1;
  const int64_t rows = int64_t{problem.geometry.batch} * heads * problem.geometry.rows_q;
  const UnchangedKeys result{static_cast<Interval*>(launch.workspace->allocate(rows * sizeof(Interval))), heads};
  launch_kernel<search_mask_kernel<kThreads>, kThreads, 0>("searching the mask", rows, launch, problem, result);
  return result;
}

// Adds the mask to a warp's products, which `scale` will take to log2 units. This runs seldom, so its code is short: a
// loop over the blocks of 8 keys that the mask may change.
template <int kBlocks, class Work>
FA_DEVICE void add_cache_mask(const Problem& problem, const HeadPacking& packing, const Work& work, int warp_row,
                              const TileMasking<Streams::kKeys, 8 * kBlocks>& masking, int first_key, float scale,
                              Accumulator (&scores)[kBlocks]) {
  const int plain_keys = masking.unmasked_starts ? masking.unmasked_starts + 8 * kBlocks - 1 : 0;
  const Interval unchanged{masking.unmasked_begin, masking.unmasked_begin + plain_keys};
  const float inverse_scale = fast_reciprocal(scale);
#pragma unroll 1
  for (int key = first_key; key < min(first_key + 8 * kBlocks, work.sequence.len_k); key += 8) {
    if (unchanged.covers(key, 8)) continue;
    float added[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const PackedRow row = packing.row(warp_row + lane_row(half));
      const BiasRows bias(problem.mask, work.sequence, work.head + row.head);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        added[2 * half + column] = bias.of_any_type(work.first_row + row.query, key + lane_column() + column);
      }
    }
#pragma unroll
    for (float& value : added) value = __fmul_rz(bias_log2(value), inverse_scale);  // saturates, as bias_log2() does
    for_each_value<kBlocks>([&](int block, int index) {
      if (first_key + 8 * block == key) scores[block].value[index] += added[index];
    });
  }
}

}  // namespace fa::sm90
