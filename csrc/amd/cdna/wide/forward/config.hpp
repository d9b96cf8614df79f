// The tiles of the forward pass for wide heads, which their decode kernel shares.
//
// A block owns 64 rows of Q, and takes the keys in steps of 32. For S' = K Q', each wave takes all the rows and one
// slice of the channels. For the softmax and O' += V' P', it takes 32 of the rows and two slices.
//
// The 64 channels that a head may have beyond 512 are its tail, of which each wave takes 16. In MLA the tail is all of
// K, and V stands in for the rest.
#pragma once

#include "amd/cdna/softmax.hpp"
#include "amd/cdna/wide/slices.hpp"
#include "amd/common/mask_loader.hpp"

namespace fa::cdna::wide {

template <class Config>
struct ForwardTraits : Config {
  static_assert(Config::kBlockQ == 2 * kMfmaRows && Config::kBlockK == kStepKeys);
  static constexpr bool kPaged = has_any(Config::kFeatures, kPages);
  static constexpr bool kIsLatent = has_any(Config::kFeatures, kLatent);
  static constexpr int kTailAt = kIsLatent ? 0 : kSlices * kSliceWidth;
  static constexpr bool kHasTail = Config::kHeadDim > kTailAt;

  using Walk = WalkOf<Config::kFeatures, Streams::kKeys, kStepKeys>;
  using Masks = MaskLoaderOf<MfmaScores, Config::kFeatures, Streams::kKeys>;
  using RowStream = std::conditional_t<kPaged, GatherStream<is_fp8(Config::kKvDType), KeyCursor<Walk, true>>,
                                       DenseStream<kStepKeys, Walk>>;
  using Stream = RowStream;
};

}  // namespace fa::cdna::wide
