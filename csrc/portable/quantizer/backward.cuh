// Fills one tile of BackwardOperands.
#pragma once

#include "core/softmax.h"
#include "portable/quantizer/statistics.cuh"
#include "portable/quantizer/tile.cuh"

namespace fa::portable {

FA_QUANTIZER void store_offset(const Problem& problem, const BackwardOperands& operands, const Work& work,
                               const Tile& tile, int row, float shift) {
  const Sequence& sequence = work.sequence;
  const int query = tile.first_row + row;
  float offset = kInfinity;
  if (query < sequence.len_q) {
    offset = backward_offset(*problem.lse.at(sequence.batch_q, sequence.begin_q + query, work.head)) -
             shift * (problem.scale * kLog2e);
  }
  *operands.offset.at(work.head, tile.operand_row + row) = offset;
}

// From the rounded dout, as dP is, so that dP - delta cancels where one key takes all of a row's probability.
FA_QUANTIZER void store_deltas(const Problem& problem, const Gradients& gradients, const BackwardOperands& operands,
                               const Work& work, const Tile& tile, const RowCodes& dout, float scale) {
  const Sequence& sequence = work.sequence;
  Patch out;
  out.load<false>(tile.rows_in(problem, work, Source::of(problem.out, problem.dtype, problem.head_dim_v)));
  const RowFloats sums =
      out.dot(tile.place, [&](int row, int i) { return widen_four(dout.row[row].value[i / 4]).value[i % 4]; });
  tile.for_each_row(sums, [&](int row, float sum) {
    float delta = 0.f;
    if (tile.first_row + row < sequence.len_q) {
      const int query = sequence.begin_q + tile.first_row + row;
      delta = sum * scale;
      if (gradients.dlse.data) delta -= *gradients.dlse.at(sequence.batch_q, query, work.head);
      *gradients.delta.at(sequence.batch_q, query, work.head) = delta;
    }
    if (work.wanted) *operands.delta.at(work.head, tile.operand_row + row) = delta;
  });
}

FA_QUANTIZER void quantize_dout_or_values(const Problem& problem, const Source& source, const Gradients& gradients,
                                          const BackwardOperands& operands, const Work& work, const Tile& tile) {
  const bool dout = work.operand == kDout;
  Patch patch;
  patch.load<false>(tile.rows_in(problem, work, source));
  const float scale = fp8_scale(kCardFp8, tile.amax(patch));
  const RowCodes codes = fp8_rows(patch, inverse_of_power(scale));
  if (work.wanted) {
    const QuantizedOperand target = either(dout, operands.dout, operands.v);
    tile.store(target, codes);
    tile.store_scale(target, scale);
    if (dout) tile.store(operands.dout_transposed, transposed(codes));
  }
  if (dout) store_deltas(problem, gradients, operands, work, tile, codes, scale);
}

// False if these rows are wanted transposed instead, as they always are on AMD.
FA_QUANTIZER bool store_bf16_keys(const BackwardOperands& operands, const Work& work, const Tile& tile,
                                  const Patch& patch) {
#if defined(__HIP__)
  return false;
#else
  if (work.operand != kKeys || !operands.k_bf16.data) return false;
#pragma unroll
  for (int row = 0; row < kPatchRows; ++row) {
    Several<uint32_t, kPatchChannels / 2> pairs;
#pragma unroll
    for (int i = 0; i < kPatchChannels; i += 2) {
      pairs.value[i / 2] = nvidia::pack<DType::kBf16>(patch.value[row][i], patch.value[row][i + 1]);
    }
    tile.store_row(operands.k_bf16, row, pairs);
  }
  return true;
#endif
}

FA_QUANTIZER void store_unrotated(const BackwardOperands& operands, const Work& work, const Tile& tile,
                                  const Patch& patch) {
  if (store_bf16_keys(operands, work, tile, patch)) return;
  const QuantizedOperand columns = either(work.operand == kKeys, operands.k_transposed, operands.q_transposed);
  const float scale = fp8_scale(kCardFp8, tile.amax(patch)), factor = inverse_of_power(scale);
  tile.store(columns, fp8_columns(patch, [&](int) { return factor; }));
  tile.store_scale(columns, scale);
}

FA_QUANTIZER void quantize_queries_or_keys(const Quantizer& quantizer, const Source& source, const Gradients& gradients,
                                           const BackwardOperands& operands, const Work& work, const Tile& tile) {
  const Problem& problem = quantizer.problem;
  const bool keys = work.operand == kKeys, center_columns = centers_keys_for_dq(problem, gradients);
  const Parts parts = key_parts(quantizer, quantizer.k_sum, work);
  const PatchRows rows = tile.rows_in(problem, work, source);
  Patch patch;
  patch.load<false>(rows);

  const ChannelFloats mean = tile.share(parts.mean());
  if (!keys) {
    tile.for_each_row(patch.dot(tile.place, mean),
                      [&](int row, float shift) { store_offset(problem, operands, work, tile, row, shift); });
  }
  if (keys && center_columns) patch.center(mean, rows);
  store_unrotated(operands, work, tile, patch);
  if (keys && !center_columns) patch.center(mean, rows);
  patch.rotate(tile.place);
  tile.store_rotated_fp8(either(keys, operands.k, operands.q), patch);
}

// Calls body(work, its source, its sequence's first row in the operands) if this block has anything to quantize.
template <class Body>
FA_QUANTIZER void with_backward_work(const Quantizer& quantizer, const Sweep& sweep, int blocks_per_slot, Body body) {
  const BlockPlace block(sweep, blocks_per_slot);
  const Sweep::Stretch& stretch = sweep.stretches[block.operand];
  const Work work(quantizer, with_known_size<kOperandRows>(stretch.slots), block);
  // A margin has no operands, but it has deltas.
  if ((!work.wanted && work.operand != kDout) || work.tile * kOperandRows >= work.length()) return;
  body(work, stretch.source, (work.slot - work.tile) * kOperandRows);
}

FA_QUANTIZER void quantize_backward_tile(const Quantizer& quantizer, const Sweep& sweep, const Gradients& gradients,
                                         const BackwardOperands& operands) {
  with_backward_work(quantizer, sweep, kTilesPerSlot, [&](const Work& work, const Source& source, int first_row) {
    const Tile tile(operands.format, work, first_row);
    if (work.operand == kDout || work.operand == kValues) {
      quantize_dout_or_values(quantizer.problem, source, gradients, operands, work, tile);
    } else {
      quantize_queries_or_keys(quantizer, source, gradients, operands, work, tile);
    }
  });
}

}  // namespace fa::portable
