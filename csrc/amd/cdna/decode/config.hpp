// The decode kernel's tiles.
//
// A block's four waves hold the same 32 packed rows of Q, and each takes every fourth step of 32 keys. A wave passes K
// and then V through a patch of LDS that is its alone, so the loop has no barrier.
#pragma once

#include "amd/cdna/decode/segments.hpp"
#include "amd/cdna/lds_tile.hpp"
#include "amd/cdna/softmax.hpp"

namespace fa::cdna {

template <class Config>
struct DecodeTraits : Config {
  static_assert(Config::kBlockQ == kMfmaRows && Config::kBlockK == kDecodeWaves * kStepKeys);
  // The fragments in a row of Q or K, and the accumulators in a row of O.
  static constexpr int kDepth = Config::kHeadDim / kMfmaDepth, kOutTiles = Config::kHeadDimV / kMfmaRows;

  using Walk = TileWalk<Streams::kKeys, Config::kBlockK>;
  using Keys = KMajorTile<kStepKeys, Config::kHeadDim>;
  using Values = MnMajorTile<kStepKeys, Config::kHeadDimV>;
  static constexpr int kPatchBytes = max_of(Keys::kBytes, Values::kBytes);
};

}  // namespace fa::cdna
