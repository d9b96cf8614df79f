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

#include "amd/rdna/slices.hpp"
#include "amd/rdna/staged_tile.hpp"
#include "amd/rdna/tile_masks.hpp"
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
  // With whole keys of 128 channels, K, V, dK and dV leave few registers to read into.
  static constexpr int kAhead = kOwnsKeys && kSliceV >= 128 ? 2 : kReadAhead;

  using Waves = Slices<kOwnRows, kSlices>;
  using Walk = WalkOf<Config::kFeatures, kStreams, kTileRows>;

  using QOrK = OperandTile<kTileRows, Config::kHeadDim>;
  using DoOrV = OperandTile<kTileRows, Config::kHeadDimV>;
  using QOrKTransposed = OperandTile<Config::kHeadDim, kTileRows>;
  using DoTransposed = OperandTile<kOwnsKeys ? Config::kHeadDimV : 0, kTileRows>;
  struct AsLoaded {
    typename QOrK::Storage q_or_k;
    typename DoOrV::Storage do_or_v;
  };
  struct Transposed {
    typename QOrKTransposed::Storage q_or_k;
    typename DoTransposed::Storage dout;
  };
  // At the widest heads LDS cannot hold both layouts, so they take turns within each tile.
  static constexpr bool kTakesTurns = Config::kHeadDimV > 256;
  static_assert(!kTakesTurns || (kTileRows == kWmmaRows && kSlices > 1 && has_any(Config::kFeatures, kTileMask)));

  struct Shared {
    union {
      struct {
        AsLoaded as_loaded;
        Transposed transposed[kTakesTurns ? 0 : 1];
      } both;
      Transposed in_turn;
    } tiles;
    alignas(32) float statistics[2][kTileRows];  // of streamed queries: backward_offset(LSE), and delta
    typename Waves::template Exchange<2> scores;

    FA_DEVICE AsLoaded& as_loaded() { return tiles.both.as_loaded; }
    FA_DEVICE Transposed& transposed() { return kTakesTurns ? tiles.in_turn : tiles.both.transposed[0]; }
  };
  static_assert(sizeof(Shared) <= kLdsBytes);
};

}  // namespace fa::rdna
