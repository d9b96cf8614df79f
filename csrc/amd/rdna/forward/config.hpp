// The forward pass's tiles and LDS.
//
// A wave owns 16 rows of Q. Both GEMMs are transposed, S' = K Q' and O' = V' P', so a lane holds the scores of one
// query, and P is the next GEMM's operand where it lies. WMMAs and vector instructions share one unit, so there is
// nothing for a schedule to overlap: a wave takes its steps in plain order, and other waves fill its waits.
#pragma once

#include "amd/rdna/scores.hpp"
#include "amd/rdna/slices.hpp"
#include "amd/rdna/staged_tile.hpp"

namespace fa::rdna {

template <class Config>
struct ForwardTraits : Config {
  using Waves = Slices<Config::kBlockQ, Config::kSlices>;
  using Walk = TileWalk<Streams::kKeys, Config::kBlockK>;
  static constexpr bool kPaged = has_any(Config::kFeatures, kPages);
  // A wave's channels of Q and of O, and its accumulators of S.
  static constexpr int kSliceQ = Config::kHeadDim / Config::kSlices, kSliceV = Config::kHeadDimV / Config::kSlices;
  static constexpr int kScoreTiles = Config::kBlockK / kWmmaRows;

  using Keys = OperandTile<Config::kBlockK, Config::kHeadDim>;
  using Values = OperandTile<Config::kHeadDimV, Config::kBlockK>;  // transposed
  struct Shared {
    typename Keys::Storage keys;
    typename Values::Storage values;
    typename Waves::template Exchange<kScoreTiles> scores;
  };
  static_assert(sizeof(Shared) <= kLdsBytes);
};

}  // namespace fa::rdna
