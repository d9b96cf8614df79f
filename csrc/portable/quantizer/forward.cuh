// Fills tiles of ForwardOperands.
#pragma once

#include "portable/quantizer/statistics.cuh"
#include "portable/quantizer/tile.cuh"

namespace fa::portable {

// Calls body(work, its first tile) if this block has anything to quantize.
template <class Body>
FA_QUANTIZER void with_forward_tile(const Quantizer& quantizer, const Sweep& sweep, const ForwardOperands& operands,
                                    const BlockPlace& place, Body body) {
  const TileSlots slots = with_known_size<kOperandRows>(sweep.stretches[place.operand].slots);
  const bool paged = operands.paged_rows_k && place.operand != kQueries;
  // Most of a round's slots, and all of most rounds', lie past its last request.
  if (paged && (slots.cu_seqlens[slots.batch] == 0 || place.slot >= slots.first_slot(slots.batch))) return;
  const Work work(quantizer, slots, place);
  if (!work.wanted || work.tile * kOperandRows >= work.length()) return;
  const int first_row = paged ? operands.paged_rows_k[work.sequence.index] : (work.slot - work.tile) * kOperandRows;
  if (first_row >= 0) body(work, Tile(operands.format, work, first_row));
}

// For channel threadIdx.x.
FA_QUANTIZER void store_v_scale(const Problem& problem, const ForwardOperands& operands, const Work& work,
                                const Tile& tile, float scale) {
  const int64_t pair = int64_t{work.sequence.index} * problem.heads_k + work.head;
  if (tile.first_row == 0) operands.v_scales[pair * tile.width + threadIdx.x] = scale;
}

FA_QUANTIZER void store_terms_of_row(const ForwardOperands& operands, const Tile& tile, int row, QueryTerms terms) {
  *operands.terms.at(tile.head, tile.operand_row + row) = terms;
}

FA_QUANTIZER void store_terms(const ForwardOperands& operands, const Tile& tile, const RowFloats& scales,
                              const RowFloats& shifts) {
  tile.for_each_row(scales,
                    [&](int row, float scale) { store_terms_of_row(operands, tile, row, {scale, tile.own(shifts)}); });
}

FA_QUANTIZER RowFloats same_for_rows(float value) { return {{value, value, value, value}}; }

// Queries have a scale for each row, and keys one for the tile. Returns the rows' scales.
FA_QUANTIZER RowFloats store_rotated_int8(const QuantizedOperand& target, const Tile& tile, const Patch& patch,
                                          bool keys) {
  const float norm = rotation_norm(tile.width);
  RowFloats scales = keys ? same_for_rows(tile.amax(patch))
                          : tile.place.over_rows(patch.amax(), [](float a, float b) { return larger_magnitude(a, b); });
#pragma unroll
  for (int row = 0; row < kPatchRows; ++row) {
    const RotatedScale rotated = RotatedScale::of(Scheme::kSage, scales.value[row], norm);
    scales.value[row] = rotated.scale;
    FourWords codes;
#pragma unroll
    for (int word = 0; word < 4; ++word) codes.value[word] = int8_word(patch.value[row] + 4 * word, rotated.factor);
    tile.store_row(target, row, codes);
  }
  tile.store_scale(target, keys ? scales.value[0] : 1.f);
  return scales;
}

FA_QUANTIZER void store_rotated_mxfp4(const QuantizedOperand& target, const QuantizedOperand& exponents,
                                      const Tile& tile, const Patch& patch) {
  static_assert(kMxChannels == 2 * kPatchChannels);
  const float norm = rotation_norm(tile.width);
  const RowFloats amax = patch.amax();
#pragma unroll
  for (int row = 0; row < kPatchRows; ++row) {
    const float scale = mxfp4_scale(larger_magnitude(amax.value[row], from_lane_xor(amax.value[row], 1)) * norm);
    const float factor = norm * inverse_of_power(scale);
    Several<uint32_t, 2> codes{};
#pragma unroll
    for (int i = 0; i < kPatchChannels; ++i) {
      codes.value[i / 8] |= uint32_t{narrow_e2m1(patch.value[row][i] * factor)} << i % 8 * 4;
    }
    tile.store_row(target, row, codes);
    if (tile.place.lane % 2 == 0) {
      exponents.at(tile.head, tile.operand_row + tile.row(row))[tile.place.lane / 2] = scale_exponent(scale);
    }
  }
  tile.store_scale(target, 1.f);
}

FA_QUANTIZER void store_key_bias(const Quantizer& quantizer, const ForwardOperands& operands, const Work& work,
                                 const Tile& tile, const Patch& keys) {
  const int group = quantizer.problem.group_size();
#pragma unroll 1
  for (int head = work.head * group; head < (work.head + 1) * group; ++head) {
    const ChannelFloats mean = tile.share(query_parts(quantizer, work.sequence, head).mean());
    tile.for_each_row(keys.dot(tile.place, mean),
                      [&](int row, float bias) { *operands.key_bias.at(head, tile.operand_row + row) = bias; });
  }
}

// `scale` is that of channel threadIdx.x.
FA_QUANTIZER void quantize_values(const Quantizer& quantizer, const ForwardOperands& operands, const Work& work,
                                  const Tile& tile, const PatchRows& rows, float scale) {
  Patch patch;
  patch.load<true>(rows);
  store_v_scale(quantizer.problem, operands, work, tile, scale);
  const ChannelFloats factors = tile.share(inverse_of_power(scale));
  tile.store(operands.v, fp8_columns(patch, [&](int i) { return factors.value[i]; }), true);
}

// `key_mean` is that of channel threadIdx.x.
FA_QUANTIZER void quantize_queries_or_keys(const Quantizer& quantizer, const ForwardOperands& operands,
                                           const Work& work, const Tile& tile, const PatchRows& rows, float key_mean) {
  const bool keys = work.operand == kKeys;
  const bool mxfp4 = kCardHasMxfp4 && operands.format.scheme == Scheme::kSageMxfp4;
  Patch patch;
  patch.load<true>(rows);

  ChannelFloats mean = tile.share(key_mean);
  RowFloats shifts{};
  if (!keys) shifts = patch.dot(tile.place, mean);
  if (!keys && mxfp4) mean = tile.share(query_parts(quantizer, work.sequence, work.head).mean());
  if (keys || mxfp4) patch.center(mean, rows);
  if (keys && mxfp4) store_key_bias(quantizer, operands, work, tile, patch);

  patch.rotate(tile.place);
  const QuantizedOperand target = either(keys, operands.k, operands.q);
  RowFloats scales = same_for_rows(1.f);
  if (mxfp4) {
    store_rotated_mxfp4(target, either(keys, operands.k_exponents, operands.q_exponents), tile, patch);
  } else if (operands.format.scheme == Scheme::kSage) {
    scales = store_rotated_int8(target, tile, patch, keys);
  } else {
    scales = same_for_rows(tile.store_rotated_fp8(target, patch));
  }
  if (!keys) store_terms(operands, tile, scales, shifts);
}

// Finding the work and its statistics takes a quarter of a tile's instructions, so on NVIDIA a block takes all of a
// slot's tiles. On AMD that loop takes too many registers.
#if defined(__HIP__)
constexpr int kTilesPerBlock = 1;
#else
constexpr int kTilesPerBlock = kTilesPerSlot;
#endif
constexpr int kBlocksPerSlot = kTilesPerSlot / kTilesPerBlock;

FA_QUANTIZER void quantize_tiles(const Quantizer& quantizer, const Source& source, const ForwardOperands& operands,
                                 const Work& work, Tile tile) {
  const bool values = work.operand == kValues;
  prefetch_rows(quantizer.problem, work, source, tile.first_row, kTilesPerBlock * kScaleRows);
  const Parts parts =
      values ? key_parts(quantizer, quantizer.v_amax, work) : key_parts(quantizer, quantizer.k_sum, work);
  const float statistic = values ? fp8_scale(kCardFp8, parts.amax()) : parts.mean();
#pragma unroll 1
  for (int within = 0; within < kTilesPerBlock; ++within) {
    const PatchRows rows = tile.rows_in(quantizer.problem, work, source);
    if (values) {
      quantize_values(quantizer, operands, work, tile, rows, statistic);
    } else {
      quantize_queries_or_keys(quantizer, operands, work, tile, rows, statistic);
    }
    if (kTilesPerBlock > 1) tile.advance();
  }
}

// Queries that stay in place all have the same terms, so their blocks need not look for their sequence.
FA_QUANTIZER void store_unit_terms(const ForwardOperands& operands, const BlockPlace& place) {
  const int row = place.slot * kOperandRows + place.within * kScaleRows;
  if (threadIdx.x == 0) *operands.q.scale_at(place.head, row) = 1.f;
  if (threadIdx.x < kScaleRows) *operands.terms.at(place.head, row + threadIdx.x) = {1.f, 0.f};
}

// The blocks of V also write K's scales, so that K needs none of its own when it stays in place.
FA_QUANTIZER void rearrange_fp8_tile(const Quantizer& quantizer, const Source& source, const ForwardOperands& operands,
                                     const Work& work, const Tile& tile) {
  if (work.operand == kQueries) {
    tile.store_scale(operands.q, 1.f);
    store_terms(operands, tile, same_for_rows(1.f), same_for_rows(0.f));
  }
  const PatchRows rows = tile.rows_in(quantizer.problem, work, source);
  RowCodes codes;
#pragma unroll
  for (int row = 0; row < kPatchRows; ++row) codes.row[row] = rows.load(row, 0);
  if (work.operand != kValues) return tile.store(either(work.operand == kKeys, operands.k, operands.q), codes);
  tile.store_scale(operands.k, 1.f);
  store_v_scale(quantizer.problem, operands, work, tile, 1.f);
  tile.store(operands.v, transposed(codes), true);
}

}  // namespace fa::portable
