// What one pass of the FP8 backward computes, and the schedule of one step.
//
// As in backward/config.hpp, a block owns rows of one side and streams the other side's two tensors past them. A step
// takes the 64 rows that share a scale, in two halves. P and dS can be rounded only once the whole step's amax is
// known, so the gradients run a step late:
//
//   matrix | S, dP of half 0       | S, dP of half 1 | dV, then dK or dQ, of the step before |
//   vector | round the step before | P, dS of half 0            | P, dS of half 1            |
//   memory | transposed tiles to LDS                [1] row-major tiles to LDS              [2]
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "amd/cdna/mfma8.hpp"
#include "amd/common/quantized_call.hpp"

namespace fa::cdna {

// A pass that owns keys sums dK and dV; one that owns queries sums dQ.
template <class Config, bool kKeys>
struct QuantizedBackwardTraits : Config {
  static_assert(Config::kBlockQ == kScaleRows && Config::kBlockK == kOperandRows && kScaleRows == kMfma8Depth);
  static constexpr bool kOwnsKeys = kKeys;
  static constexpr int kWidth = Config::kHeadDim, kOwnRows = kOperandRows;
  static constexpr int kWaves = kOwnRows / kMfmaRows, kThreads = kWaves * kWaveSize;
  static constexpr int kWavesPerSimd = kKeys ? Config::kKeyWavesPerSimd : Config::kQueryWavesPerSimd;
  using Walk = TileWalk<kKeys ? Streams::kQueries : Streams::kKeys, kScaleRows>;
  // Each sweep over the streamed rows sums an equal share of the gradients' channels.
  static constexpr int kSweeps = kKeys ? Config::kKeySweeps : 1, kSumWidth = kWidth / kSweeps;
  static constexpr int kDepths = kWidth / kMfma8Depth, kSumTiles = kSumWidth / kMfmaRows;

  // An mfma8() takes two fragments from LDS and kParts slots. A step's come in this order: kDepths for each of the
  // four GEMMs for S and dP, then kSumTiles for each gradient.
  static constexpr int kParts = kMfma8Parts<Factor::kE4m3>;
  static constexpr int kScoreMfmas = 4 * kDepths, kDvMfmas = kKeys ? kSumTiles : 0;
  static constexpr int kMfmas = kScoreMfmas + kDvMfmas + kSumTiles;
  static constexpr int kSlots = kMfmas * kParts, kFragments = 2 * kMfmas, kGemmSlots = kDepths * kParts;

  FA_INLINE static constexpr int first_fragment(int slot) { return 2 * slot / kParts; }
  FA_INLINE static constexpr int last_fragment(int slot) { return (2 * slot + 1) / kParts; }

  // Fragments are read kAhead before their MFMAs. Those from kFragments on are the next step's.
  static constexpr int kAhead = kWavesPerSimd == 1 ? Config::kReadAhead : 2;
  FA_INLINE static constexpr int read_before(int slot) { return kAhead + (slot ? last_fragment(slot - 1) + 1 : 0); }
  FA_INLINE static constexpr int slot_of_read(int fragment) { return (fragment - kAhead) * kParts / 2; }

  // A barrier follows its slot's fillers and precedes its reads.
  static constexpr int kFirstBarrier = slot_of_read(2 * kScoreMfmas), kLastBarrier = slot_of_read(kFragments);
  static constexpr Slots kLoadTransposed{0, max_of(kFirstBarrier - 1, 1)};
  static constexpr Slots kLoadRowMajor{kFirstBarrier + 1, max_of(kLastBarrier - 1, kFirstBarrier + 2)};

  // A half's slots begin with its masks and score transforms.
  static constexpr int kFirstHalf = 2 * kGemmSlots + (kCdna4 ? 0 : 1);
  static constexpr int kSecondHalf = max_of(kFirstHalf + 2 * kGemmSlots, (kFirstHalf + kSlots) / 2);
  static constexpr Slots kRounding{0, kFirstHalf};
  // A step takes its scales just before their first use, which on gfx950 is the GEMM for dP.
  static constexpr int kScales = kCdna4 ? kGemmSlots : kRounding.end - 1;
  static constexpr Slots kHalves[2] = {{kFirstHalf, kSecondHalf}, {kSecondHalf, kSlots}};

  static_assert(kAhead % 2 == 0 && kAhead <= 2 * (kMfmas - kScoreMfmas) && kFirstBarrier < kLastBarrier);
};

}  // namespace fa::cdna
