// The forward pass's tiles, and the schedule of one step.
//
// A wave owns 32 queries and takes the keys in steps of 32. Both GEMMs are transposed, S' = K Q' and O' = V' P', so a
// lane holds the scores of one query, and P is the next GEMM's operand where it lies. A step is skewed, so that every
// MFMA has vector work beside it:
//
//   matrix | S' = K Q' of the next step | O' += V' P', first 16 keys | O' += V' P', last 16 keys |
//   vector | P = exp2(S - maximum) of this step                      | maximum of the next step  |
//
// K therefore runs one step ahead of V in each LDS stage. Masks, variants and rescaling happen between steps,
// behind branches that are rarely taken.
#pragma once

#include "amd/cdna/lds_tile.hpp"
#include "amd/cdna/schedule.hpp"
#include "amd/cdna/softmax.hpp"
#include "amd/common/mask_loader.hpp"
#include "amd/common/page_stream.hpp"

namespace fa::cdna {

template <class Config>
struct ForwardTraits : Config {
  static constexpr int kThreads = Config::kBlockQ / kMfmaRows * kWaveSize;
  static constexpr int kSteps = Config::kBlockK / kStepKeys;  // in a tile
  static constexpr int kOutTiles = Config::kHeadDimV / kMfmaRows;
  static constexpr bool kPaged = has_any(Config::kFeatures, kPages);

  using Walk = WalkOf<Config::kFeatures, Streams::kKeys, Config::kBlockK>;
  using Masks = MaskLoaderOf<MfmaScores, Config::kFeatures, Streams::kKeys>;
  static_assert(Masks::kLoads == 0 || (kSteps == 1 && !kPaged));
  // A RowStream reaches any key. Where pages are aligned, the main loop has a cheaper stream.
  using RowStream = std::conditional_t<kPaged, GatherStream<is_fp8(Config::kKvDType), KeyCursor<Walk>>,
                                       DenseStream<Config::kBlockK, Walk, has_any(Config::kFeatures, kTileMask)>>;
  using Stream =
      std::conditional_t<Config::kAlignedPages, PageStream<is_fp8(Config::kKvDType), Config::kBlockK>, RowStream>;
  using Keys = KMajorTile<Config::kBlockK, Config::kHeadDim>;
  using Values = MnMajorTile<Config::kBlockK, Config::kHeadDimV>;

  static constexpr Gemm kQk = Gemm::first(Config::kHeadDim / kMfmaDepth), kPv = kQk.then(2 * kOutTiles);
  static constexpr int kSlots = kPv.end(), kFragments = kPv.end_fragment();
  // Fragments of K and V are read from LDS this many ahead of their MFMAs, across the ends of steps too.
  static constexpr int kAhead = Config::kReadAhead;
  static_assert(kAhead <= kQk.fragments && kFragments % kAhead == 0);

  static constexpr Slots kExponentiate{0, kPv.middle()}, kReduce{kPv.middle(), kSlots};
  // These count through all of a tile's steps, up to the barrier before the next tile's first read.
  static constexpr Slots kLoad{0, (kSteps * kFragments - kAhead) * kMfmaParts};
};

}  // namespace fa::cdna
