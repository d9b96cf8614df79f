// What rounding a row to fewer than 16 bits needs to know about the rest of its (sequence, KV head).
//
// The CPU stores no quantized operands: a tile rounds its rows as it stages them, and holds each value times its scale
// in fp32.
#pragma once

#include "core/quant/operands.h"
#include "core/quant/quantize.h"

namespace fa::cpu {

constexpr DType kFp8 = DType::kE4m3;

// Of kScaleRows queries of one head, or keys. The forward pass has only `rotated`.
struct BlockScales {
  float rotated;  // Q or K, for Q K'
  float columns;  // Q or K as they come, for dK or dQ
  float values;   // dout or V
};

// A view of `floats` numbers. A "member" is one of the KV head's query heads.
struct Statistics {
  Scheme scheme;
  int width, group, first_head, query_blocks;
  Interval keys;  // the visible ones
  int64_t keys_at, queries_at, query_means_at, key_bias_at, floats;
  float* memory;

  Statistics() = default;
  FA_INLINE Statistics(const Problem& problem, Scheme scheme, const Sequence& sequence, int head_k, float* memory)
      : scheme(scheme),
        width(operand_width(problem.head_dim, problem.head_dim_v)),
        group(problem.group_size()),
        first_head(head_k * group),
        query_blocks(ceil_div(sequence.len_q, kScaleRows)),
        keys(visible_keys(problem.window, sequence)),
        memory(memory) {
    constexpr int64_t kBlockFloats = sizeof(BlockScales) / sizeof(float);
    const int64_t centered_members = centers_queries() ? group : 0;
    keys_at = 2 * width;
    queries_at = keys_at + kBlockFloats * keys.tiles(kScaleRows).size();
    query_means_at = queries_at + kBlockFloats * query_blocks * group;
    key_bias_at = query_means_at + centered_members * width;
    floats = key_bias_at + centered_members * keys.size();
  }

  FA_INLINE bool centers_queries() const { return scheme == Scheme::kSageMxfp4; }

  // By channel. The mean is zero where K is not centered.
  FA_INLINE float* key_mean() const { return memory; }
  FA_INLINE float* value_scales() const { return memory + width; }

  FA_INLINE BlockScales& of_key(int key) const {
    return reinterpret_cast<BlockScales*>(memory + keys_at)[key / kScaleRows - keys.begin / kScaleRows];
  }
  FA_INLINE BlockScales& of_query(int query, int head) const {
    return reinterpret_cast<BlockScales*>(memory + queries_at)[int64_t{query / kScaleRows} * group + head - first_head];
  }

  // Only where queries are centered: a head's mean, and by member the products of the means with a centered key.
  FA_INLINE float* query_mean(int head) const { return memory + query_means_at + int64_t{head - first_head} * width; }
  FA_INLINE float* key_bias(int key) const { return memory + key_bias_at + int64_t{key - keys.begin} * group; }
};

}  // namespace fa::cpu
