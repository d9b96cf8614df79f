// The sizes of a quantized forward instance, and where a work item's operands lie.
#pragma once

#include "amd/cdna/lds_tile8.hpp"
#include "amd/cdna/mfma8.hpp"
#include "core/mask/mask.h"

namespace fa::cdna {

template <class Config>
struct QuantizedForwardTraits {
  static constexpr bool kInt8 = Config::kScheme == Scheme::kSage, kMxfp4 = Config::kScheme == Scheme::kSageMxfp4;
  static constexpr int kWidth = Config::kHeadDim, kRowBytes = rotated_row_bytes(Config::kScheme, kWidth);
  static constexpr int kExponentBytes = kWidth / kMxChannels;
  static constexpr int kWaves = Config::kBlockQ / kMfmaRows, kThreads = kWaves * kWaveSize;
  // A step takes the keys that share a scale, in groups of 32, unless the tile is shorter.
  static constexpr int kKeysInStep = min_of(Config::kBlockK, kScaleRows), kGroups = kKeysInStep / kMfmaRows;
  static constexpr int kSteps = Config::kBlockK / kKeysInStep;
  // The main loop takes rounds of two steps, in one tile or two, so that two sets of scores take turns with no copying.
  static constexpr int kKeysInRound = 2 * kKeysInStep, kTilesInRound = kKeysInRound / Config::kBlockK;
  static_assert(kSteps * kTilesInRound == 2);
  // The fragments in a row of Q or K, and the accumulators in a row of the output.
  static constexpr int kDepth = kRowBytes / 32, kOutTiles = kWidth / kMfmaRows;

  using Keys = PackRowTile<Config::kBlockK, kRowBytes>;
  using Values = PackColumnTile<Config::kBlockK, kWidth>;
};

// One (sequence, query head) with live keys. Rows count from the sequence's start.
template <class Config>
struct PackedHead {
  using Traits = QuantizedForwardTraits<Config>;

  const Problem& problem;
  const ForwardPacks& packs;
  const Sequence& sequence;
  PackedSequence packed;
  int head, head_k;
  int end_k;  // of the keys that the block sees

  FA_DEVICE ByteRows queries() const {
    if (in_place()) return unpacked(problem.q, sequence.batch_q, sequence.begin_q, head, sequence.len_q);
    return ByteRows::packed(packs.q, head, packed.first_row_q, sequence.len_q, Traits::kRowBytes);
  }
  FA_DEVICE ByteRows keys() const {
    if (in_place()) return unpacked(problem.k, sequence.batch_k, sequence.begin_k, head_k, end_k);
    return ByteRows::packed(packs.k, head_k, packed.first_row_k, end_k, Traits::kRowBytes);
  }
  FA_DEVICE ByteColumns<Traits::kWidth> values() const {
    return ByteColumns<Traits::kWidth>::packed(packs.v, head_k, packed.first_row_k, end_k);
  }
  FA_DEVICE const float* value_scales() const {
    return packs.v_scales + (int64_t{sequence.index} * problem.heads_k + head_k) * Traits::kWidth;
  }
  FA_DEVICE QueryTerms terms(int query) const { return *packs.terms.at(head, packed.first_row_q + query); }

  // Exponents are loaded as words, which at width 64 hold two rows.
  FA_DEVICE ByteRows query_exponents() const {
    return ByteRows::packed(packs.q_exponents, head, packed.first_row_q, round_up(sequence.len_q, 2),
                            Traits::kExponentBytes);
  }
  FA_DEVICE ByteRows key_exponents() const {
    return ByteRows::packed(packs.k_exponents, head_k, packed.first_row_k, round_up(end_k, 2), Traits::kExponentBytes);
  }
  FA_DEVICE ByteRows key_biases() const {
    return {reinterpret_cast<const uint8_t*>(packs.key_bias.at(head, packed.first_row_k)), 4, 4, end_k};
  }

 private:
  FA_DEVICE bool in_place() const { return Config::kScheme == Scheme::kFp8 && packs.in_place; }
  FA_DEVICE ByteRows unpacked(const Strided& tensor, int batch, int begin, int head, int count) const {
    return {tensor.at<uint8_t>(batch, begin, head), static_cast<uint32_t>(tensor.row_stride),
            static_cast<uint32_t>(problem.head_dim), count};
  }
};

}  // namespace fa::cdna
