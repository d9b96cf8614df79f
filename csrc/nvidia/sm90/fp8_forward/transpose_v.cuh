// Writes the operand V from inside the forward kernel, when V already is E4M3 and needs only to be transposed.
//
// One warp of every block draws tiles, in about the order in which the blocks will want them. It sets a flag for each,
// and a block waits for that flag before it loads the tile. A drawn tile belongs to a running warp, so the wait ends.
#pragma once

#include "core/quant/quantize.h"
#include "nvidia/sm90/tile8.cuh"

namespace fa::sm90 {

struct VTransposeArguments {
  CUtensorMap source;
  WorkOrder order;
  uint32_t* counter;  // and behind it flags[KV head][tile of the operand]

  int64_t counters() const { return 1 + int64_t{checked_grid(order.count(), 1)}; }
  FA_DEVICE uint32_t* flag(const QuantizedOperand& operand, int head, int row) const {
    return counter + 1 + (int64_t{head} * operand.rows + row) / kOperandRows;
  }

  FA_DEVICE void wait_for(const QuantizedOperand& operand, int head, int row) const {
    uint32_t set;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(set) : "l"(flag(operand, head, row)) : "memory");
    } while (!set);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
};

// `queries` is the order of the kernel's own items. The caller adds the counters.
inline VTransposeArguments v_transpose_arguments(const Problem& problem, const ForwardOperands& operands,
                                                 const WorkOrder& queries) {
  if (!operands.kernel_transposes_v) return {};
  const WorkOrder order{key_slots(problem.geometry, kOperandRows), problem.heads_k,
                        queries.heads_together / problem.group_size(), false};
  return {key_map(problem, in_pairs(problem.v), problem.head_dim_v / 2, kOperandRows), order, nullptr};
}

template <int kWidth>
class VTransposer {
  static constexpr int kPanelWidth = min_of(kWidth, kPanelRowBytes);

 public:
  FA_DEVICE void init() { loaded_.init(1); }

  // One whole warp calls this.
  FA_DEVICE void run(const Problem& problem, const QuantizedOperand& operand, const VTransposeArguments& transpose) {
    const auto count = static_cast<uint32_t>(transpose.order.count());
    for (uint32_t loads = 0;;) {
      const uint32_t index = uniform(lane_index() == 0 ? atomicAdd(transpose.counter, 1) : 0);
      if (index >= count) return;
      const WorkItem item = transpose.order.locate(problem, index);
      const int key = item.tile * kOperandRows;
      const Interval visible = visible_keys(problem.window, item.sequence);
      const int begin = max(visible.begin - key, 0), end = min(visible.end - key, kOperandRows);
      const int row = locate_quantized(problem.geometry, nullptr, item.sequence.index).first_row_k + key;
      const Origin origin = key_origin(item.sequence, key, item.head);
#pragma unroll 1
      for (int channel = 0; channel < kWidth && begin < end; channel += kPanelWidth) {
        if (elected()) {
          loaded_.arrive_expecting(panel_.kBytes);
          load_box(panel_.address(), transpose.source, channel / 2, origin, loaded_);
        }
        loaded_.wait(loads++ % 2);
        if (end - begin < kOperandRows) keep_rows(begin, end);
        store_panel(operand.at(item.head, row) + channel * kOperandRows);
        __syncwarp();
      }
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
      __syncwarp();
      if (elected()) atomicAdd(transpose.flag(operand, item.head, row), 1);
    }
  }

 private:
  // A P of 0 would not silence a NaN in a key that no query sees.
  FA_DEVICE void keep_rows(int begin, int end) {
    panel_.zero_rows(0, begin, lane_index(), kWarpSize);
    panel_.zero_rows(end, kOperandRows, lane_index(), kWarpSize);
    fence_for_async_readers();
    __syncwarp();
  }

  // A transposed 8 x 8 block gives lane l two channels from 2 * (l / 4) on, of the block's rows from 2 * (l % 4) on.
  // Those rows are taken from the run of 16 keys that the lane will store, so eight blocks give it the whole run.
  FA_DEVICE void store_panel(uint8_t* transposed) const {
    const int lane = lane_index();
    const int row = lane % 8 / 2 * 16 + unpermuted_row(RowOrder::kWgmma, lane / 8 * 2 + lane % 2);
#pragma unroll 1
    for (int chunk = 0; chunk < kPanelWidth / 16; ++chunk) {
      uint8_t* first = transposed + permuted_channel(RowOrder::kWgmma, 16 * chunk + lane / 4 * 2) * kOperandRows;
#pragma unroll
      for (int key = 0; key < kOperandRows; key += 64) {
        const Fragment low = load_matrices_transposed(panel_.chunk_address(key + row, chunk));
        const Fragment high = load_matrices_transposed(panel_.chunk_address(key + row + 4, chunk));
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const auto word = [&](const Fragment& blocks, int i) {
            return __byte_perm(blocks.word[i], blocks.word[i + 1], odd ? 0x7531 : 0x6420);
          };
          reinterpret_cast<uint4*>(first + odd * kOperandRows + key)[lane % 4] = {word(low, 0), word(low, 2),
                                                                                  word(high, 0), word(high, 2)};
        }
      }
    }
  }

  RowMajorTile<kOperandRows, kPanelRowBytes> panel_;
  Barrier loaded_;
};

}  // namespace fa::sm90
