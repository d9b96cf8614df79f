// Fills a slot of either pass's operands, with row-major Q and K in strips. The rest goes in patches, which take fewer
// instructions here because the width and the dtype are known.
#pragma once

#include "portable/quantizer/backward.cuh"
#include "portable/quantizer/forward.cuh"
#include "portable/quantizer/strip.cuh"

namespace fa::portable {

// Both passes must choose alike, so that they round Q and K alike.
inline bool quantizes_in_strips(const Quantizer& quantizer) {
  const DType dtype = quantizer.q_dtype;
  return quantizer.width == kStripWidth && element_bytes(dtype) == 2 && quantizer.problem.kv_dtype == dtype;
}

constexpr OperandFormat kStripFormat{Scheme::kFp8, kCardFp8, kStripWidth};

template <DType kDType, Scheme kScheme, class Operands, class TakeTerms>
FA_QUANTIZER void quantize_rotated_slot(const Quantizer& quantizer, const Source& source, const Operands& operands,
                                        const Work& work, const Tile& tile, TakeTerms take_terms) {
  if (work.operand == kKeys) {
    quantize_strips<kDType, kScheme, true>(quantizer, source, operands.k, work, tile, take_terms);
  } else {
    quantize_strips<kDType, kScheme, false>(quantizer, source, operands.q, work, tile, take_terms);
  }
}

template <DType kDType, Scheme kScheme>
FA_QUANTIZER void quantize_forward_slot(const Quantizer& quantizer, Source source, const ForwardOperands& operands,
                                        const Work& work, int first_operand_row) {
  source.dtype = kDType;
  const Tile tile(OperandFormat(kStripFormat), work, first_operand_row);
  if (work.operand == kValues) return quantize_tiles(quantizer, source, operands, work, tile);
  quantize_rotated_slot<kDType, kScheme>(
      quantizer, source, operands, work, tile,
      [&](const Tile& at, int row, QueryTerms terms) { store_terms_of_row(operands, at, row, terms); });
}

template <DType kDType>
FA_QUANTIZER void quantize_backward_slot(const Quantizer& quantizer, Source source, const Gradients& gradients,
                                         const BackwardOperands& operands, const Work& work, int first_operand_row) {
  const Problem& problem = quantizer.problem;
  source.dtype = kDType;
  Tile tile(OperandFormat(kStripFormat), work, first_operand_row);
  const bool rotated = work.operand == kKeys || work.operand == kQueries;
  if (rotated) {
    quantize_rotated_slot<kDType, Scheme::kFp8>(quantizer, source, operands, work, tile,
                                                [&](const Tile& at, int row, QueryTerms terms) {
                                                  store_offset(problem, operands, work, at, row, terms.shift);
                                                });
  }
  const bool centered = work.operand == kKeys && centers_keys_for_dq(problem, gradients);
  const float mean = centered ? key_parts(quantizer, quantizer.k_sum, work).mean() : 0.f;
#pragma unroll 1
  for (int within = 0; within < kTilesPerSlot; ++within, tile.advance()) {
    if (rotated) {
      const PatchRows rows = tile.rows_in(problem, work, source);
      Patch patch;
      patch.load<false>(rows);
      if (centered) patch.center(tile.share(mean), rows);
      store_unrotated(operands, work, tile, patch);
    } else {
      quantize_dout_or_values(problem, source, gradients, operands, work, tile);
    }
  }
}

}  // namespace fa::portable
