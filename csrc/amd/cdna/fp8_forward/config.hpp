// The tiles of the forward pass below 16 bits, the schedule of one step, and where a work item's operands lie.
//
// As in forward/config.hpp, a wave owns 32 queries, both GEMMs are transposed, and a step is skewed:
//
//   matrix | S' = K Q' of the next step         | O' += V' P'                            |
//   vector | P = exp2(S - offset) of this step  | the sum of P; maximum of the next step |
//
// On gfx942, where P V takes one group of 32 keys at a time, the exponentials run on beside its first half.
#pragma once

#include "amd/cdna/lds_tile8.hpp"
#include "amd/cdna/mfma8.hpp"
#include "amd/cdna/schedule.hpp"
#include "core/mask/tile_walk.h"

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
  // The main loop takes rounds of two steps, in one tile or two, so that two sets of scores alternate with no copying.
  static constexpr int kKeysInRound = 2 * kKeysInStep, kTilesInRound = kKeysInRound / Config::kBlockK;
  static_assert(kSteps * kTilesInRound == 2);
  // The fragments in a row of Q or K, and the accumulators in a row of the output.
  static constexpr int kDepth = kRowBytes / 32, kOutTiles = kWidth / kMfmaRows;

  using Walk = TileWalk<Streams::kKeys, Config::kBlockK>;
  FA_INLINE static Interval whole_rounds(Interval keys) {
    const Interval rounds = keys.tiles(kKeysInRound);
    return {rounds.begin * kKeysInRound, rounds.end * kKeysInRound};
  }

  using Keys = RowMajorTile8<Config::kBlockK, kRowBytes>;
  using Values = TransposedTile8<Config::kBlockK, kWidth>;

  static constexpr Gemm kQk = Gemm::first(kGroups * kDepth), kPv = kQk.then(kOutTiles * kGroups);
  static constexpr int kSlots = kPv.end(), kFragments = kPv.end_fragment();
  // Fragments of K and V are read from LDS this many ahead of their MFMAs, across the ends of steps too.
  static constexpr int kAhead = Config::kReadAhead;
  static_assert(kAhead <= kQk.fragments);
  // An MFMA of P V sums over this many groups of keys, for each tile of O in turn. `index` counts V's fragments.
  static constexpr int kJoined = kCdna4 ? 2 : 1;
  static_assert(kGroups % kJoined == 0);
  FA_INLINE static constexpr int tile_of(int index) { return index / kJoined % kOutTiles; }
  FA_INLINE static constexpr int group_of(int index) { return index / kJoined / kOutTiles + index % kJoined; }

  static constexpr Slots kExponentiate{0, kSlots - kOutTiles * kJoined * kMfmaParts}, kSum{kExponentiate.end, kSlots};
  static constexpr Slots kReduce{max_of(kSum.begin, kPv.begin + 1), kSlots};
  // These count through all of a tile's steps. Loads straight to LDS go where the vector work is light. Others go
  // early, so that the barrier before the next tile's first read finds them written.
  static constexpr int kBarrier = (kSteps * kFragments - kAhead) * kMfmaParts;
  static constexpr Slots kLoad =
      kCdna4 && kSum.begin < kBarrier ? Slots{kSum.begin, min_of(kSlots, kBarrier)} : Slots{0, kBarrier};
};

// One (sequence, query head) with live keys. Rows count from the sequence's start.
template <class Config>
struct QuantizedHead {
  using Traits = QuantizedForwardTraits<Config>;

  const Problem& problem;
  const ForwardOperands& operands;
  const Sequence& sequence;
  QuantizedSequence start;
  int head, head_k;
  int end_k;  // of the keys that the block sees

  FA_DEVICE ByteRows queries() const {
    if (in_place()) return in_tensor(problem.q, sequence.batch_q, sequence.begin_q, head, sequence.len_q);
    return ByteRows::of(operands.q, head, start.first_row_q, sequence.len_q, Traits::kRowBytes);
  }
  FA_DEVICE ByteRows keys() const {
    if (in_place()) return in_tensor(problem.k, sequence.batch_k, sequence.begin_k, head_k, end_k);
    return ByteRows::of(operands.k, head_k, start.first_row_k, end_k, Traits::kRowBytes);
  }
  FA_DEVICE TransposedBytes<Traits::kWidth> values() const {
    return TransposedBytes<Traits::kWidth>::of(operands.v, head_k, start.first_row_k, end_k);
  }
  FA_DEVICE const float* value_scales() const {
    return operands.v_scales + (int64_t{sequence.index} * problem.heads_k + head_k) * Traits::kWidth;
  }
  FA_DEVICE QueryTerms terms(int query) const { return *operands.terms.at(head, start.first_row_q + query); }

  // Exponents are loaded as words, which at width 64 hold two rows.
  FA_DEVICE ByteRows query_exponents() const {
    return ByteRows::of(operands.q_exponents, head, start.first_row_q, round_up(sequence.len_q, 2),
                        Traits::kExponentBytes);
  }
  FA_DEVICE ByteRows key_exponents() const {
    return ByteRows::of(operands.k_exponents, head_k, start.first_row_k, round_up(end_k, 2), Traits::kExponentBytes);
  }
  FA_DEVICE ByteRows key_biases() const {
    return {reinterpret_cast<const uint8_t*>(operands.key_bias.at(head, start.first_row_k)), 4, 4, end_k};
  }

 private:
  FA_DEVICE bool in_place() const { return Config::kScheme == Scheme::kFp8 && operands.in_place; }
  FA_DEVICE ByteRows in_tensor(const Strided& tensor, int batch, int begin, int head, int count) const {
    return {tensor.at<uint8_t>(batch, begin, head), static_cast<uint32_t>(tensor.row_stride),
            static_cast<uint32_t>(problem.head_dim), count};
  }
};

}  // namespace fa::cdna
