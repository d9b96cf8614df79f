// The backward pass's tiles and LDS.
//
// A block owns some rows of one side and streams the other side past them. One kernel owns keys, holds K and V, and
// streams Q and dO. The other runs the same loop with the sides swapped, hence names such as `k_or_q`. A lane holds one
// own row of S and dP, so P and dS are operands of the own gradients where they lie:
//
//   owning keys     S = Q K'    dP = dO V'    dV' += dO' P    dK' += Q' dS
//   owning queries  S' = K Q'   dP' = V dO'                   dQ' += K' dS'
//
// That is two GEMMs more than one kernel would take, but no atomics, no accumulator in memory, and no dS in LDS.
#pragma once

#include "amd/rdna/scores.hpp"
#include "amd/rdna/slices.hpp"
#include "amd/rdna/staged_tile.hpp"
#include "core/schedule/work_order.h"

namespace fa::rdna {

struct BackwardCall {
  Problem problem;
  Gradients gradients;
  WorkOrder order;
};

template <class Config, bool kOwnsKeys_>
struct BackwardTraits : Config {
  static constexpr bool kOwnsKeys = kOwnsKeys_;
  static constexpr Streams kStreams = kOwnsKeys ? Streams::kQueries : Streams::kKeys;
  static constexpr int kOwnRows = kOwnsKeys ? Config::kBlockK : Config::kDqRows, kTileRows = Config::kBlockQ;
  static constexpr int kSlices = kOwnsKeys ? Config::kSlices : Config::kDqSlices;
  // A wave's channels of Q and K, and of V and dO.
  static constexpr int kSliceQ = Config::kHeadDim / kSlices, kSliceV = Config::kHeadDimV / kSlices;

  using Waves = Slices<kOwnRows, kSlices>;
  using Walk = TileWalk<kStreams, kTileRows>;

  using QOrK = OperandTile<kTileRows, Config::kHeadDim>;
  using DoOrV = OperandTile<kTileRows, Config::kHeadDimV>;
  using QOrKTransposed = OperandTile<Config::kHeadDim, kTileRows>;
  using DoTransposed = OperandTile<kOwnsKeys ? Config::kHeadDimV : 0, kTileRows>;
  struct Shared {
    typename QOrK::Storage q_or_k;
    typename DoOrV::Storage do_or_v;
    typename QOrKTransposed::Storage q_or_k_transposed;
    typename DoTransposed::Storage do_transposed;
    alignas(32) float statistics[2][kTileRows];  // of streamed queries: backward_offset(LSE), and delta
    typename Waves::template Exchange<2> scores;
  };
  static_assert(sizeof(Shared) <= kLdsBytes);
};

}  // namespace fa::rdna
