// The FP8 backward's tiles and LDS, on gfx12.
//
// As in backward/config.hpp, a block owns some rows of one side and streams the other side past them, here in tiles of
// the 64 rows that share a scale. The quantizer has stored both layouts, so nothing is transposed on the way.
//
// A wave has no room for all the gradients of a wide head. It then sweeps the streamed rows several times: once for dV,
// which needs no dP, and once for each share of the channels of dK or dQ.
#pragma once

#include "amd/common/quantized_call.hpp"
#include "amd/rdna/byte_tile.hpp"

namespace fa::rdna {

template <class Config, bool kOwnsKeys_>
struct QuantizedBackwardTraits : Config {
  static_assert(Config::kBlockQ == kScaleRows);
  static constexpr bool kOwnsKeys = kOwnsKeys_;
  static constexpr Streams kStreams = kOwnsKeys ? Streams::kQueries : Streams::kKeys;
  static constexpr int kWidth = Config::kHeadDim, kOwnRows = Config::kBlockK;
  static constexpr int kWaves = kOwnRows / kWmmaRows, kThreads = kWaves * kLanes;
  using Walk = TileWalk<kStreams, kScaleRows>;

  static constexpr bool kDvApart = kOwnsKeys && Config::kDvApart;
  static constexpr int kDsChannels = kWidth / Config::kSweeps;

  // Beside both gradients of a head of 128, there are no registers to read further ahead.
  static constexpr int kReadAhead = kOwnsKeys && !kDvApart && kWidth > 64 ? 2 : 4;

  using RowMajor = ByteTile<kScaleRows, kWidth>;
  using QOrKTransposed = ByteTile<kDsChannels, kScaleRows>;
  using DoTransposed = ByteTile<kWidth, kScaleRows>;
  struct Shared {
    typename RowMajor::Storage q_or_k, do_or_v;
    typename QOrKTransposed::Storage q_or_k_transposed;
    typename ByteTile<kOwnsKeys && !kDvApart ? kWidth : 0, kScaleRows>::Storage own_do_transposed;
    alignas(32) float statistics[2][kScaleRows];  // of streamed queries: the offset, and delta

    // A sweep for dV alone has no dO in the other layout, and takes its place.
    FA_DEVICE DoTransposed do_transposed() {
      static_assert(sizeof(typename DoTransposed::Storage) <= sizeof(do_or_v));
      return reinterpret_cast<typename DoTransposed::Storage&>(*(kDvApart ? do_or_v.words : own_do_transposed.words));
    }
  };
  static_assert(sizeof(Shared) <= kLdsBytes);
};

// What one sweep sums: dK or dQ from dS, and dV from P.
template <class Traits, bool kSumsDs_, bool kSumsP_>
struct Sweep : Traits {
  static constexpr bool kSumsDs = kSumsDs_, kSumsP = kSumsP_;
};

}  // namespace fa::rdna
