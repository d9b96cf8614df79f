// One launch sweeps over several operands. This says which rows of which operand a block takes.
#pragma once

#include "portable/quantizer/card.cuh"
#include "portable/quantizer/quantizer.h"

namespace fa::portable {

// In the order of their blocks.
enum Operand : int { kKeys, kValues, kQueries, kDout, kOperands };

struct Source {
  Strided bytes;  // its strides count bytes
  DType dtype;
  int channels;

  FA_INLINE static Source of(const Strided& tensor, DType dtype, int channels) {
    const int size = element_bytes(dtype);
    return {{tensor.data, tensor.batch_stride * size, tensor.row_stride * size, tensor.head_stride * size},
            dtype,
            channels};
  }
};

struct Sweep {
  struct Stretch {
    Source source;
    TileSlots slots;
    Divisor heads;
    uint32_t first_block;
  };

  Stretch stretches[kOperands];
  int64_t blocks;

  // Operands are added in their order. Each (slot, head) gets `blocks_each` blocks.
  void add(Operand operand, const Source& source, const TileSlots& slots, int heads, int blocks_each) {
    stretches[operand] = {source, slots, Divisor::of(heads), static_cast<uint32_t>(blocks)};
    blocks += slots.count() * heads * blocks_each;
    for (int later = operand + 1; later < kOperands; ++later) stretches[later].first_block = blocks;
  }

  void add(Operand operand, const Quantizer& quantizer, const TileSlots& slots, int blocks_each) {
    const Problem& problem = quantizer.problem;
    const Source sources[] = {Source::of(problem.k, problem.kv_dtype, problem.head_dim),
                              Source::of(problem.v, problem.kv_dtype, problem.head_dim_v),
                              Source::of(problem.q, quantizer.q_dtype, problem.head_dim)};
    add(operand, sources[operand], slots, operand == kQueries ? problem.heads : problem.heads_k, blocks_each);
  }
};

// The same slots, with a size that the compiler knows: it then divides by shifting.
template <int kRows>
FA_QUANTIZER TileSlots with_known_size(const TileSlots& slots) {
  return {slots.cu_seqlens, slots.batch, slots.rows, kRows};
}

// Neighbouring blocks take neighbouring heads, whose rows usually are neighbours in memory.
struct BlockPlace {
  Operand operand;
  int slot, head;
  int within;  // among the blocks of its (slot, head)

  FA_QUANTIZER BlockPlace(const Sweep& sweep, uint32_t blocks_each) {
    int number = 0;
#pragma unroll
    for (int later = 1; later < kOperands; ++later) number += blockIdx.x >= sweep.stretches[later].first_block;
    operand = static_cast<Operand>(number);
    const Sweep::Stretch& stretch = sweep.stretches[operand];
    const uint32_t block = blockIdx.x - stretch.first_block;
    within = block % blocks_each;
    slot = stretch.heads.quotient(block / blocks_each);
    head = block / blocks_each - slot * stretch.heads.value;
  }
};

struct Work : BlockPlace {
  Sequence sequence;
  int tile;     // the slot's number within the sequence
  bool wanted;  // not a margin, nor left to the decode kernel

  FA_QUANTIZER Work(const Quantizer& quantizer, const TileSlots& slots, const BlockPlace& place) : BlockPlace(place) {
    const Problem& problem = quantizer.problem;
    const WorkItem item = WorkOrder{slots, 1, 1, true}.locate(problem, slot);
    sequence = item.sequence;
    tile = item.tile;
    const bool margin = slots.first_slot(sequence.index) != slot - tile;
    wanted = !margin && (quantizer.backward || !left_to_decode(problem, sequence.index, sequence));
  }

  FA_QUANTIZER bool on_keys() const { return operand < kQueries; }
  FA_QUANTIZER int length() const { return on_keys() ? sequence.len_k : sequence.len_q; }

  // The sequence's first row of this head, in a tensor without pages.
  FA_QUANTIZER const uint8_t* origin_in(const Source& source) const {
    const KeyPlace first =
        on_keys() ? KeyPlace{sequence.batch_k, sequence.begin_k} : KeyPlace{sequence.batch_q, sequence.begin_q};
    return source.bytes.at<const uint8_t>(first.batch, first.row, head);
  }

  // A row that is not live may have no page, and gets an address that must not be read.
  FA_QUANTIZER const uint8_t* row_in(const Problem& problem, const Source& source, int row, bool live) const {
    if (!on_keys() || !problem.geometry.block_table) {
      return origin_in(source) + static_cast<uint32_t>(row) * source.bytes.row_stride;
    }
    const KeyPlace key = live ? locate_paged_key(problem.geometry, sequence, row) : KeyPlace{};
    return source.bytes.at<const uint8_t>(key.batch, key.row, head);
  }

  // The rows that are read. All others are taken as zeros.
  FA_QUANTIZER Interval live_rows(const Problem& problem) const {
    return on_keys() ? visible_keys(problem.window, sequence) : Interval{0, sequence.len_q};
  }
};

}  // namespace fa::portable
