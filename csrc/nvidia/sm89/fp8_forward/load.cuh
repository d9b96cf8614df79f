// A block's shared memory, and the copies that fill it: Q and the scales once, and K and V a tile ahead.
#pragma once

#include "core/quant/operands.h"
#include "nvidia/sm89/fp8_forward/gemm.cuh"

namespace fa::sm89 {

template <class Config>
class QuantizedLoader {
  static constexpr int kWidth = Config::kHeadDim, kBlockK = Config::kBlockK, kThreads = Config::kWarps * kWarpSize;
  static_assert(kBlockK == kScaleRows && kOperandRows % Config::kBlockQ == 0);
  using QueryTile = SharedTile<Config::kBlockQ, kWidth>;
  using KeyTile = SharedTile<kBlockK, kWidth>;
  using ValueTile = SharedTile<kWidth, kBlockK>;
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;

 public:
  // These lie after the tiles, and arrive with the first.
  struct Terms {
    QueryTerms rows[Config::kBlockQ];
    float v_scales[kWidth];
  };
  static constexpr int kTileBytes = QueryTile::kBytes + 2 * kStageBytes, kBytes = kTileBytes + sizeof(Terms);

  // `seen` holds the keys that some query of the block sees, and is not empty. The whole block calls this.
  FA_DEVICE QuantizedLoader(uint32_t shared, const Problem& problem, const ForwardOperands& operands,
                            const WorkItem& item, QuantizedSequence start, Interval seen)
      : shared_(shared), source_(set_aside(find_keys(problem, operands, item, start, seen))) {
    const Sequence& sequence = item.sequence;
    const int first = item.tile * Config::kBlockQ;
    const Rows rows = in_place(operands)
                          ? Rows::of(problem.q, sequence.batch_q, sequence.begin_q + first, item.head, problem.head_dim)
                          : Rows::of(operands.q, item.head, start.first_row_q + first);
    queries().template fill_async<kThreads>(rows.first, rows.stride, sequence.len_q - first, rows.chunks);
    const int64_t pair = int64_t{sequence.index} * problem.heads_k + item.head / problem.group_size();
    const auto copy = [&](int offset, const void* source, int bytes) {
      const int own = threadIdx.x * kChunkBytes;
      if (own < bytes) copy_async(shared + kTileBytes + offset + own, static_cast<const char*>(source) + own);
    };
    copy(0, operands.terms.at(item.head, start.first_row_q + first), sizeof(Terms::rows));
    copy(sizeof(Terms::rows), operands.v_scales + pair * kWidth, sizeof(Terms::v_scales));
  }

  FA_DEVICE QueryTile queries() const { return {shared_}; }
  FA_DEVICE KeyTile keys(int step) const { return {shared_ + QueryTile::kBytes + step % 2 * kStageBytes}; }
  FA_DEVICE ValueTile values(int step) const { return {keys(step).base + KeyTile::kBytes}; }

  // Starts one group of copies, and returns the scale of its keys.
  FA_DEVICE float start(int step, int first_key) const {
    const Rows& rows = source_.keys;
    keys(step).template fill_async<kThreads>(rows.first + first_key * rows.stride, rows.stride, source_.end - first_key,
                                             rows.chunks);
    const int within = first_key & (kOperandRows - 1);
    values(step).template fill_async<kThreads>(source_.values + int64_t{first_key - within} * kWidth + within,
                                               kOperandRows, kWidth, ValueTile::kChunks);
    commit_copies();
    return source_.scales[static_cast<uint32_t>(first_key) / kScaleRows];
  }

 private:
  // Of Q or K: the quantizer's, or the caller's own if those already are E4M3.
  struct Rows {
    const uint8_t* first;
    int64_t stride;
    int chunks;

    FA_DEVICE static Rows of(const QuantizedOperand& operand, int head, int row) {
      return {operand.at(head, row), kWidth, kWidth / kChunkBytes};
    }
    FA_DEVICE static Rows of(const Strided& tensor, int batch, int row, int head, int channels) {
      return {tensor.at<uint8_t>(batch, row, head), tensor.row_stride, channels / kChunkBytes};
    }
  };

  struct Source {
    Rows keys;
    const uint8_t* values;
    const float* scales;
    int end;
  };

  FA_DEVICE static bool in_place(const ForwardOperands& operands) {
    return Config::kScheme == Scheme::kFp8 && operands.in_place;
  }

  FA_DEVICE static Source find_keys(const Problem& problem, const ForwardOperands& operands, const WorkItem& item,
                                    QuantizedSequence start, Interval seen) {
    const int head = item.head / problem.group_size();
    return {in_place(operands)
                ? Rows::of(problem.k, item.sequence.batch_k, item.sequence.begin_k, head, problem.head_dim)
                : Rows::of(operands.k, head, start.first_row_k),
            operands.v.at(head, start.first_row_k), operands.k.scale_at(head, start.first_row_k), seen.end};
  }

  const uint32_t shared_;
  const Source& source_;
};

}  // namespace fa::sm89
