// Fills the pack of V from inside the forward kernel, when V already is E4M3 and needs only to be transposed.
//
// One warp of every block draws tiles, in about the order in which the blocks will want them. It sets a flag for each,
// and a block waits for that flag before it loads the tile. A drawn tile belongs to a running warp, so the wait ends.
#pragma once

#include "core/quant/quantize.h"
#include "nvidia/sm90/tile8.cuh"

namespace fa::sm90 {

struct ValuePacking {
  CUtensorMap source;
  WorkOrder order;
  uint32_t* counter;
  uint32_t* flags;  // [KV head][tile of the pack]

  FA_DEVICE uint32_t* flag(const Pack& pack, int head, int row) const {
    return flags + (int64_t{head} * pack.rows + row) / kPackRows;
  }

  FA_DEVICE void wait_for(const Pack& pack, int head, int row) const {
    uint32_t set;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(set) : "l"(flag(pack, head, row)) : "memory");
    } while (!set);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
};

// `queries` is the order of the kernel's own items.
inline ValuePacking value_packing(const Problem& problem, const ForwardPacks& packs, const WorkOrder& queries,
                                  const Launch& launch) {
  if (!packs.left_empty) return {};
  const WorkOrder order{key_slots(problem.geometry, kPackRows), problem.heads_k,
                        queries.heads_together / problem.group_size(), false};
  uint32_t* counter = new_counters(1 + checked_grid(order.count(), 1), launch);
  return {key_map(problem, in_pairs(problem.v), problem.head_dim_v / 2, kPackRows), order, counter, counter + 1};
}

template <int kWidth>
class ValuePacker {
  static constexpr int kPanelWidth = min_of(kWidth, kPanelRowBytes);

 public:
  FA_DEVICE void init() { loaded_.init(1); }

  // One whole warp calls this.
  FA_DEVICE void run(const Problem& problem, const Pack& pack, const ValuePacking& packing) {
    const auto count = static_cast<uint32_t>(packing.order.count());
    for (uint32_t loads = 0;;) {
      const uint32_t index = uniform(lane_index() == 0 ? atomicAdd(packing.counter, 1) : 0);
      if (index >= count) return;
      const WorkItem item = packing.order.locate(problem, index);
      const int key = item.tile * kPackRows;
      const Interval visible = visible_keys(problem.window, item.sequence);
      const int begin = max(visible.begin - key, 0), end = min(visible.end - key, kPackRows);
      const int row = locate_packed(problem.geometry, nullptr, item.sequence.index).first_row_k + key;
      const Origin origin = key_origin(item.sequence, key, item.head);
#pragma unroll 1
      for (int channel = 0; channel < kWidth && begin < end; channel += kPanelWidth) {
        if (elected()) {
          loaded_.arrive_expecting(panel_.kBytes);
          load_box(panel_.address(), packing.source, channel / 2, origin, loaded_);
        }
        loaded_.wait(loads++ % 2);
        if (end - begin < kPackRows) keep_rows(begin, end);
        store_panel(pack.at(item.head, row) + channel * kPackRows);
        __syncwarp();
      }
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
      __syncwarp();
      if (elected()) atomicAdd(packing.flag(pack, item.head, row), 1);
    }
  }

 private:
  // A weight of 0 would not silence a NaN in a key that no query sees.
  FA_DEVICE void keep_rows(int begin, int end) {
    panel_.zero_rows(0, begin, lane_index(), kWarpSize);
    panel_.zero_rows(end, kPackRows, lane_index(), kWarpSize);
    fence_for_async_readers();
    __syncwarp();
  }

  // A transposed 8 x 8 block gives lane l two channels from 2 * (l / 4) on, of the block's rows from 2 * (l % 4) on.
  // Those rows are taken from the run of 16 keys that the lane will store, so eight blocks give it the whole run.
  FA_DEVICE void store_panel(uint8_t* columns) const {
    const int lane = lane_index();
    const int row = lane % 8 / 2 * 16 + row_in_column(ColumnOrder::kWgmma, lane / 8 * 2 + lane % 2);
#pragma unroll 1
    for (int piece = 0; piece < kPanelWidth / 16; ++piece) {
      uint8_t* first = columns + row_of_channel(ColumnOrder::kWgmma, 16 * piece + lane / 4 * 2) * kPackRows;
#pragma unroll
      for (int key = 0; key < kPackRows; key += 64) {
        const Fragment low = load_matrices_transposed(panel_.chunk_address(key + row, piece));
        const Fragment high = load_matrices_transposed(panel_.chunk_address(key + row + 4, piece));
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const auto word = [&](const Fragment& blocks, int i) {
            return __byte_perm(blocks.word[i], blocks.word[i + 1], odd ? 0x7531 : 0x6420);
          };
          reinterpret_cast<uint4*>(first + odd * kPackRows + key)[lane % 4] = {word(low, 0), word(low, 2),
                                                                               word(high, 0), word(high, 2)};
        }
      }
    }
  }

  TileByRows<kPackRows, kPanelRowBytes> panel_;
  Barrier loaded_;
};

}  // namespace fa::sm90
