// The forward kernel's sizes, arguments and shared memory.
#pragma once

#include "nvidia/sm90/forward/epilogue.cuh"

namespace fa::sm90 {

struct ForwardArguments {
  CUtensorMap q, k, v;
  Problem problem;
  Schedule schedule;
};

// Key tiles stream from the last to the first, so the only partial one comes at the start.
struct ForwardWork : TileWork {
  ScoreTransform transform;
  int first_dead_row;  // of the last tile of V, if the tensor holds anything from there on
  EpilogueParams epilogue;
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
  WorkQueue<ForwardWork> queue;

  FA_DEVICE void init() {
    q_pipeline.init(1, kGroups * kGroupWarps);
    k_pipeline.init(1, kGroups * kGroupWarps);
    v_pipeline.init(1, kGroups * kGroupWarps);
    queue.init();
  }
};

}  // namespace fa::sm90
