// The forward pass's tiles and LDS.
//
// A wave owns 16 rows of Q. Both GEMMs are transposed, S' = K Q' and O' = V' P', so a lane holds the scores of one
// query, and P is the next GEMM's operand where it lies. WMMAs and vector instructions share one unit, so there is
// nothing for a schedule to overlap: a wave takes its steps in plain order, and other waves fill its waits.
//
// In latent attention (MLA) V is part of the key too: S' = K Q' + V Qv'. It is loaded once, and laid out both ways.
#pragma once

#include "amd/rdna/slices.hpp"
#include "amd/rdna/staged_tile.hpp"
#include "amd/rdna/tile_masks.hpp"

namespace fa::rdna {

template <class Config>
struct ForwardTraits : Config {
  using Waves = Slices<Config::kBlockQ, Config::kSlices>;
  using Walk = WalkOf<Config::kFeatures, Streams::kKeys, Config::kBlockK>;
  static constexpr bool kPaged = has_any(Config::kFeatures, kPages), kIsLatent = has_any(Config::kFeatures, kLatent);
  // A wave's channels of Q and of O, and its accumulators of S.
  static constexpr int kSliceQ = Config::kHeadDim / Config::kSlices, kSliceV = Config::kHeadDimV / Config::kSlices;
  static constexpr int kScoreTiles = Config::kBlockK / kWmmaRows;
  // The widest queries leave gfx11 the registers for only one fragment.
  static constexpr int kAhead = kGfx11 && kSliceQ + (kIsLatent ? kSliceV : 0) > 128 ? 1 : kReadAhead;

  using Keys = OperandTile<Config::kBlockK, Config::kHeadDim>;
  using LatentKeys = OperandTile<Config::kBlockK, kIsLatent ? Config::kHeadDimV : 0>;
  using Values = OperandTile<Config::kHeadDimV, Config::kBlockK>;  // transposed
  struct Shared {
    typename Keys::Storage keys;
    typename LatentKeys::Storage latent_keys;
    typename Values::Storage values;
    typename Waves::template Exchange<kScoreTiles> scores;
  };
  static_assert(sizeof(Shared) <= kLdsBytes);
};

}  // namespace fa::rdna
