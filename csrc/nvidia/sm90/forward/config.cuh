// The forward kernel's sizes, arguments and shared memory.
#pragma once

#include "nvidia/sm90/forward/epilogue.cuh"
#include "nvidia/sm90/forward/schedule.cuh"

namespace fa::sm90 {

struct ForwardArguments {
  CUtensorMap q, k, v;
  Problem problem;
  ForwardOrder order;
  uint32_t* counter;
  int page_box_rows;  // that one TMA copy takes from a page; 0 if the pages are gathered row by row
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
  Variant<Config::kFeatures> variant;
  TileMasking<Streams::kKeys, Config::kBlockK> masking;
  int head, first_query;
};

template <class Config>
struct ForwardStorage {
  static constexpr int kGroups = Config::kBlockQ / kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;

  using Work = ForwardWork<Config::kBlockK>;
  using QTile = Tile<Config::kBlockQ, Config::kHeadDim>;
  using KTile = Tile<Config::kBlockK, Config::kHeadDim>;
  using VTile = Tile<Config::kBlockK, Config::kHeadDimV>;

  QTile q[Config::kQStages];
  KTile k[Config::kStages];
  VTile v[Config::kStages];
  Pipeline<Config::kQStages> q_pipeline;
  Pipeline<Config::kStages> k_pipeline, v_pipeline;
  WorkQueue<Work> queue;
  // An item's are written a Q stage ahead, and are read until the first step of the next item.
  static constexpr int kWarpWorkStages = 4;
  static_assert(Config::kQStages + 2 <= kWarpWorkStages);
  WarpWork<Config> warp_work[kWarpWorkStages][kWarps];

  FA_DEVICE void init() {
    q_pipeline.init(2, kWarps);  // Q and the warps' work
    k_pipeline.init(1, kWarps);
    v_pipeline.init(1, kWarps);
    queue.init();
  }
};

}  // namespace fa::sm90
