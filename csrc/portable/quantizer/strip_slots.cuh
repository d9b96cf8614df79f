// Fills a slot of either pass's packs, with Q and K by rows in strips. The rest goes in patches, which take fewer
// instructions here because the width and the dtype are known.
#pragma once

#include "portable/quantizer/backward.cuh"
#include "portable/quantizer/forward.cuh"
#include "portable/quantizer/strip.cuh"

namespace fa::portable {

// Both passes must choose alike, so that they round Q and K alike.
inline bool packs_in_strips(const Quantizer& quantizer) {
  const DType dtype = quantizer.q_dtype;
  return quantizer.width == kStripWidth && element_bytes(dtype) == 2 && quantizer.problem.kv_dtype == dtype;
}

constexpr PackFormat kStripFormat{Scheme::kFp8, kCardFp8, ColumnOrder::kWgmma, kStripWidth};

template <DType kDType, Scheme kScheme, class Packs, class TakeTerms>
FA_QUANTIZER void pack_rotated_slot(const Quantizer& quantizer, const Source& source, const Packs& packs,
                                    const Work& work, const Tile& tile, TakeTerms take_terms) {
  if (work.operand == kKeys) {
    pack_strips<kDType, kScheme, true>(quantizer, source, packs.k, work, tile, take_terms);
  } else {
    pack_strips<kDType, kScheme, false>(quantizer, source, packs.q, work, tile, take_terms);
  }
}

template <DType kDType, Scheme kScheme>
FA_QUANTIZER void pack_forward_slot(const Quantizer& quantizer, Source source, const ForwardPacks& packs,
                                    const Work& work, int first_packed_row) {
  source.dtype = kDType;
  const Tile tile(PackFormat(kStripFormat), work, first_packed_row);
  if (work.operand == kValues) return pack_tiles(quantizer, source, packs, work, tile);
  pack_rotated_slot<kDType, kScheme>(
      quantizer, source, packs, work, tile,
      [&](const Tile& at, int row, QueryTerms terms) { store_terms_of_row(packs, work, at, row, terms); });
}

template <DType kDType>
FA_QUANTIZER void pack_backward_slot(const Quantizer& quantizer, Source source, const Gradients& gradients,
                                     const BackwardPacks& packs, const Work& work, int first_packed_row) {
  const Problem& problem = quantizer.problem;
  source.dtype = kDType;
  Tile tile(PackFormat(kStripFormat), work, first_packed_row);
  const bool rotated = work.operand == kKeys || work.operand == kQueries;
  if (rotated) {
    pack_rotated_slot<kDType, Scheme::kFp8>(
        quantizer, source, packs, work, tile,
        [&](const Tile& at, int row, QueryTerms terms) { store_offset(problem, packs, work, at, row, terms.shift); });
  }
  const bool centred = work.operand == kKeys && centres_keys_for_dq(problem, gradients);
  const float mean = centred ? key_parts(quantizer, quantizer.k_sum, work).mean() : 0.f;
#pragma unroll 1
  for (int within = 0; within < kTilesPerSlot; ++within, tile.advance()) {
    if (rotated) {
      const PatchRows rows = tile.rows_in(problem, work, source);
      Patch patch;
      patch.load<false>(rows);
      if (centred) patch.centre(tile.share(mean), rows);
      store_unrotated(packs, work, tile, patch);
    } else {
      pack_dout_or_values(problem, source, gradients, packs, work, tile);
    }
  }
}

}  // namespace fa::portable
