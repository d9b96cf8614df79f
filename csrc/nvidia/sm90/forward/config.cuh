// The forward kernel's sizes, arguments and shared memory.
#pragma once

#include "nvidia/sm90/bias_tile.cuh"
#include "nvidia/sm90/forward/cache_mask.cuh"
#include "nvidia/sm90/forward/epilogue.cuh"
#include "nvidia/sm90/forward/schedule.cuh"
#include "nvidia/sm90/listed_steps.cuh"

namespace fa::sm90 {

struct ForwardArguments {
  CUtensorMap q, k, v, out;
  Problem problem;
  ForwardOrder order;
  uint32_t* counter;
  bool ragged_maps;   // k and v come from ragged_key_map()
  int page_box_rows;  // that one TMA copy takes from a page; 0 if the pages are gathered row by row
  BiasSource bias;
  UnchangedKeys unchanged;
};

// Key tiles stream from the last to the first, so the only partial one comes at the start.
template <int kBlockK>
struct ForwardWork : TileWork<Streams::kKeys, kBlockK> {
  Interval seen;       // the keys that some query sees
  int first_dead_row;  // of the last tile of V, if the tensor holds anything from there on
  int slot;            // as in ForwardItem
};

// One consumer warp's part of an item. A producer warp works these out, a lane for each, since every instruction that a
// consumer spends between two items delays the tensor cores.
template <class Config>
struct WarpWork {
  EpilogueParams epilogue;
  VariantBeforeBias<Config::kFeatures> variant;
  TileMasking<Streams::kKeys, Config::kBlockK> masking;
  int head, first_query;
};

template <class Config>
struct ForwardStorage {
  static constexpr int kGroups = Config::kBlockQ / kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;

  static constexpr bool kListed = has_any(Config::kFeatures, kTileMask);
  static constexpr bool kStagesBias = has_any(Config::kFeatures, kBias);
  static_assert(!(kListed || kStagesBias) || Config::kPacks == 0);

  // Beside wide tiles a bias arrives late, so it has a barrier of its own, and Q K^T does not wait for it.
  static constexpr bool kBiasApart = kStagesBias && Config::kHeadDim >= 128;

  using Tiles = ForwardWork<Config::kBlockK>;
  using Work = std::conditional_t<kListed, WithList<Tiles, Streams::kKeys, Config::kBlockK>, Tiles>;
  // A single stage of Q is refilled a warpgroup at a time, so that each copy runs under the other warpgroup's GEMMs.
  static constexpr int kQParts = Config::kQStages == 1 && !Config::kQInRegisters ? kGroups : 1;
  static constexpr int kQPartRows = Config::kBlockQ / kQParts;
  static_assert(kQParts < 3 || Config::kPacks % kQPartRows == 0, "a packed head would straddle two parts");

  using QTile = Tile<Config::kBlockQ, Config::kHeadDim>;
  using KTile = Tile<Config::kBlockK, Config::kHeadDim>;
  using VTile = Tile<Config::kBlockK, Config::kHeadDimV>;
  using OutTile = Tile<kWarpRows, Config::kHeadDimV>;
  using Bias = BiasTile<Config::kBlockQ, Config::kBlockK>;

  // Tiles get 224 KB. Where that leaves room, the output goes through shared memory, so that a consumer does not wait
  // for its stores. A box cannot hold just the live ones of several heads in a warp.
  static constexpr int kInputBytes =
      Config::kQStages * QTile::kBytes + Config::kStages * (KTile::kBytes + VTile::kBytes + kStagesBias * Bias::kBytes);
  static constexpr bool kStagesOut = Config::kPacks != 1 && kInputBytes + kWarps * OutTile::kBytes <= 224 * 1024;

  QTile q[Config::kQStages];
  KTile k[Config::kStages];
  VTile v[Config::kStages];
  // These two come and go with the stages of K.
  PresentIf<kStagesBias, Bias[Config::kStages]> bias;
  PresentIf<kListed, ListedStep[Config::kStages][kGroups]> steps;
  PresentIf<kBiasApart, Barrier[Config::kStages]> bias_full;
  Pipeline<Config::kQStages> q_pipeline[kQParts];
  Pipeline<Config::kStages> k_pipeline, v_pipeline;
  WorkQueue<Work> queue;
  // An item's are written a Q stage ahead, and are read until the first step of the next item.
  static constexpr int kWarpWorkStages = 4;
  static_assert(Config::kQStages + 2 <= kWarpWorkStages);
  WarpWork<Config> warp_work[kWarpWorkStages][kWarps];
  PresentIf<kStagesOut, OutTile[kWarps]> out;

  FA_DEVICE Barrier& bias_barrier(uint32_t stage) {
    if constexpr (kBiasApart) return bias_full[stage];
    return k_pipeline.full[stage];
  }

  FA_DEVICE void init() {
    for (auto& pipeline : q_pipeline) pipeline.init(2, kWarps / kQParts);  // Q and the warps' work
    k_pipeline.init(1 + (kStagesBias && !kBiasApart), kWarps);
    if constexpr (kBiasApart) {
      for (Barrier& full : bias_full) full.init(1);
    }
    v_pipeline.init(1, kWarps);
    queue.init();
  }
};

}  // namespace fa::sm90
