// The arguments and shared memory of the wide forward and decode kernels, which differ only in how they find work.
//
// The ring carries an item's Q, and then K0, K1, V0, K2, V1 and so on, in the order of their GEMMs. A latent cache has
// one tile for each step, which the score group reads first and the sum groups release.
#pragma once

#include "nvidia/common/packed_scores.cuh"
#include "nvidia/sm90/wide/gemm.cuh"
#include "nvidia/sm90/wide/load.cuh"

namespace fa::sm90::wide {

struct ForwardArguments {
  CUtensorMap k, v;
  Problem problem;
  Split split;
  Divisor entry_rows;  // of a page, or of an entry of the cache
  int box_rows;        // that one TMA copy takes; 0 if keys are copied row by row
  // A latent cache's strides, if they fit and its rows are as WholeRows needs them. Otherwise row_bytes is 0.
  uint32_t entry_bytes, row_bytes;
  // Of a latent cache: several blocks read each tile, so the GEMMs set the pace and memory does not.
  bool shares_keys;
};

template <class Config>
using WideItem = PackedItem<Config::kFeatures, kRows>;

template <class Config>
struct ForwardStorage {
  static_assert(Config::kBlockQ == kRows && Config::kBlockK == kRows);
  static constexpr bool kIsLatent = has_any(Config::kFeatures, kLatent);
  static constexpr bool kHasTail = kIsLatent || Config::kHeadDim > kMaxHeadDim;
  static constexpr DType kOperand = is_fp8(Config::kKvDType) ? DType::kFp16 : Config::kDType;
  static constexpr int kItems = 2;
  using Ring = wide::Ring<kMostSlots, kHasTail ? 2 : kMostSlots>;
  using Queries = ResidentRows<kOperand, kHasTail ? 5 : 6>;
  // The rest go to the score group. With any fewer than that, the assembler would serialize its GEMMs.
  static constexpr int kProducerRegisters = !kHasTail ? 32 : has_any(Config::kFeatures, kVariantFeatures) ? 40 : 48;

  Ring ring;
  // With tails, these hold those of the score group's tiles, and P overwrites that of its keys. They then need no
  // release: the sum groups finish with a panel before they free the slots that the third tile from there needs.
  Panel panels[kHasTail ? kMostSlots : 2];
  Panel q[Queries::kKeptPanels + kHasTail];
  float rescales[kMostSlots][kRows];
  RowTarget targets[kRows];
  WideItem<Config> items[kItems];
  StreamKRange range;  // of the decode kernel
  Signals signals;
  Pipeline<kItems> item_pipeline;
  Pipeline<1> target_pipeline;

  FA_DEVICE void init() {
    signals.init();
    item_pipeline.init(1, kThreads / kWarpSize);
    target_pipeline.init(kGroupWarps, kHalves * kGroupWarps);
  }

  FA_DEVICE static bool uses_tail(const Problem& problem) {
    return kHasTail && problem.head_dim > (kIsLatent ? 0 : kMaxHeadDim);
  }

  // Calls serve(item) for each of the block's items. One without rows ends them.
  // Every warp does this, and before(state) lets one of them make the item.
  template <class Before, class Serve>
  FA_DEVICE void for_each_item(Before before, Serve serve) {
    for (PipelineState<kItems> state;; state.advance()) {
      before(state);
      item_pipeline.consumer_wait(state);
      if (uniform(items[state.stage].segment.rows) == 0) return;
      serve(items[state.stage]);
      __syncwarp();
      item_pipeline.consumer_release(state);
    }
  }

  template <class Serve>
  FA_DEVICE void for_each_item(Serve serve) {
    for_each_item([](const auto&) {}, serve);
  }
};

}  // namespace fa::sm90::wide
