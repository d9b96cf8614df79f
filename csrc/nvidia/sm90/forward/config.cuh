// The forward kernel's sizes, arguments and shared memory.
#pragma once

#include "nvidia/sm90/forward/epilogue.cuh"
#include "nvidia/sm90/forward/head_packing.cuh"

namespace fa::sm90 {

struct ForwardArguments {
  CUtensorMap q, k, v;
  Problem problem;
  Schedule schedule;
  HeadPacking packing;
  int page_box_rows;  // that one TMA copy takes from a page; 0 if the pages are gathered row by row
};

// Key tiles stream from the last to the first, so the only partial one comes at the start.
template <class Config>
struct ForwardWork : TileWork<Streams::kKeys, Config::kBlockK> {
  struct Head {
    Variant<Config::kFeatures> variant;
    RowFinisher finisher;
  };

  Interval seen;            // the keys that some query sees
  int first_dead_row;       // of the last tile of V, if the tensor holds anything from there on
  EpilogueParams epilogue;  // of the first head
  Head heads[Config::kBlockQ / kWarpRows];
};

template <class Config>
struct ForwardStorage {
  static constexpr int kGroups = Config::kBlockQ / kGroupRows;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;

  using QTile = Tile<Config::kBlockQ, Config::kHeadDim>;
  using KTile = Tile<Config::kBlockK, Config::kHeadDim>;
  using VTile = Tile<Config::kBlockK, Config::kHeadDimV>;

  QTile q[Config::kQStages];
  KTile k[Config::kStages];
  VTile v[Config::kStages];
  Pipeline<Config::kQStages> q_pipeline;
  Pipeline<Config::kStages> k_pipeline, v_pipeline;
  WorkQueue<ForwardWork<Config>> queue;

  FA_DEVICE void init() {
    q_pipeline.init(1, kGroups * kGroupWarps);
    k_pipeline.init(1, kGroups * kGroupWarps);
    v_pipeline.init(1, kGroups * kGroupWarps);
    queue.init();
  }
};

}  // namespace fa::sm90
