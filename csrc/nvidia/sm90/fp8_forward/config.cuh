// The quantized forward kernel's sizes, arguments and shared memory.
#pragma once

#include "nvidia/sm90/forward/config.cuh"
#include "nvidia/sm90/fp8_forward/softmax.cuh"
#include "nvidia/sm90/fp8_forward/transpose_v.cuh"

namespace fa::sm90 {

struct QuantizedForwardArguments {
  CUtensorMap q, k, v;
  VTransposeArguments transpose;
  Problem problem;
  ForwardOperands operands;
  Schedule schedule;
};

// V then was E4M3 already, and no operand has scales.
template <class Config>
FA_DEVICE bool transposes_v(const QuantizedForwardArguments& arguments) {
  return Config::kScheme == Scheme::kFp8 && arguments.operands.kernel_transposes_v;
}

template <Features kFeatures>
struct QuantizedForwardWork : QuantizedWork<Streams::kKeys> {
  Variant<kFeatures> variant;
  EpilogueParams epilogue;
};

// A pipeline whose stages have two parts. They are filled together, but one is released early.
template <int kStages>
struct SplitPipeline : Pipeline<kStages> {
  using Place = PipelineState<kStages>;
  Barrier released_early[kStages];

  FA_DEVICE void init(int writers, int readers) {
    Pipeline<kStages>::init(writers, readers);
    for (Barrier& barrier : released_early) barrier.init(readers);
  }
  FA_DEVICE Barrier& wait_until_early_part_is_free(const Place& at) {
    released_early[at.stage].wait(at.parity ^ 1);
    return this->full[at.stage];
  }
  FA_DEVICE void release_early_part(const Place& at) { released_early[at.stage].arrive_as_warp(); }
};

template <class Config>
struct QuantizedForwardStorage {
  using Work = QuantizedForwardWork<Config::kFeatures>;
  static constexpr bool kHasStages = Variant<Config::kFeatures>::kHasStages;
  static constexpr int kWidth = Config::kHeadDim;
  static constexpr int kGroups = Config::kBlockQ / kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kItemStages = 2;
  // With stages to spare, K has no release of its own: it is held until the V of the same keys is released.
  static constexpr bool kHoldsKeys = Config::kStages > 2;
  static_assert(Config::kBlockK == kOperandRows && Config::kHeadDimV == kWidth);

  // What an item needs beside its tiles. It is kept until the item's rows are stored.
  struct alignas(16) Terms {
    fa::QueryTerms rows[Config::kBlockQ];  // shifts are in log2 units, and so are the scales unless kHasStages
    float v_scales[kWidth];
    Interval unmasked[kGroups];  // tiles that need no mask, counted from the item's lowest
    int seen_tiles[kGroups];     // from the lowest to the highest that a warpgroup sees; 0 if it has no live rows
    int tiles;                   // 0 ends the work
  };

  RowMajorTile<Config::kBlockQ, kWidth> q[kItemStages];
  RowMajorTile<kOperandRows, kWidth> k[Config::kStages];
  TransposedTile<kWidth> v[Config::kStages];
  VTransposer<kWidth> transposer;
  Terms terms[kItemStages];
  float2 k_scales[Config::kStages];
  SplitPipeline<kItemStages> items;      // Q, early, and the terms
  SplitPipeline<Config::kStages> steps;  // V of the step before, early, and K
  WorkQueue<Work> queue;

  FA_DEVICE void init() {
    items.init(2, kWarps);
    steps.init(1, kWarps);
    transposer.init();
    queue.init();
  }
};

}  // namespace fa::sm90
