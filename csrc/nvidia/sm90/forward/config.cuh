// The forward kernel's sizes, arguments and shared memory.
#pragma once

#include "core/softmax.h"
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

struct ForwardArguments {
  CUtensorMap q, k, v;
  Problem problem;
  Schedule schedule;
};

// What it takes to end an item's rows.
struct alignas(16) Ending {
  int64_t out_offset, lse_offset;  // of its first row
  RowFinisher finisher;
  int rows;  // live ones from the first on
};

FA_DEVICE Ending ending_of(const Problem& problem, const TileWork& work) {
  const Sequence& sequence = work.sequence;
  const Origin origin = query_origin(sequence, work.first_row, work.head);
  return {problem.out.offset(origin.entry, origin.row, origin.head),
          problem.lse.at(origin.entry, origin.row, origin.head) - problem.lse.data,
          RowFinisher(problem, sequence.index, work.head), sequence.len_q - work.first_row};
}

// Key tiles stream from the last to the first, so the only partial one comes at the start.
struct ForwardWork : TileWork {
  ScoreTransform transform;
  int first_dead_row;  // of the last tile of V, if the tensor holds anything from there on
  Ending ending;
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
  Ring<Config::kQStages> q_ring;
  Ring<Config::kStages> k_ring, v_ring;
  WorkQueue<ForwardWork> queue;

  FA_DEVICE void init() {
    q_ring.init(1, kGroups * kGroupWarps);
    k_ring.init(1, kGroups * kGroupWarps);
    v_ring.init(1, kGroups * kGroupWarps);
    queue.init();
  }
};

}  // namespace fa::sm90
