// The three passes of the wide backward kernel. A block has registers for only one gradient of 64 rows.
//
//   pass   resident   streamed   GEMMs
//   dK     K, V       Q, dO      S, dP, dK += dS Q
//   dQ     Q, dO      K, V       S, dP, dQ += dS K
//   dV     K          Q, dO      S, dV += P dO
//
// That is eight GEMMs where five would do, but nothing is summed in memory, so every result is deterministic.
#pragma once

#include "nvidia/common/wide_backward.cuh"
#include "nvidia/sm90/wide/gemm.cuh"
#include "nvidia/sm90/wide/load.cuh"

namespace fa::sm90::wide {

enum class Gradient { kDk, kDq, kDv };

// What a pass holds, or what it streams: an operand of S and one of dP.
struct Side {
  CUtensorMap maps[2];
  Strided tensors[2];
  int channels[2];

  FA_DEVICE Source source(int which) const { return {tensors[which], maps[which], channels[which]}; }
};

struct BackwardArguments {
  Side queries, keys;
  Problem by_keys, by_queries;  // each with the mask's plan for its passes
  Gradients gradients;
  WorkOrder key_order, query_order;
  uint32_t key_items;
};

// Two slots, which a step's two tiles take the other way round from the step before. The tile that the score group
// needs first then replaces the one that is released first.
struct AlternatingRing : Ring<2, 2> {
  FA_DEVICE static int slot(int, uint32_t tile) { return (tile ^ tile >> 1) & 1; }
};

template <class Config, Gradient kGradient>
struct BackwardPass {
  static constexpr DType kDType = Config::kDType;
  static constexpr bool kKeysResident = kGradient != Gradient::kDq, kNeedsDs = kGradient != Gradient::kDv;
  static constexpr Features kFeatures = Config::kFeatures & ~(kGradient == Gradient::kDk ? 0 : kBiasGradient);
  static constexpr Streams kStreams = kKeysResident ? Streams::kQueries : Streams::kKeys;
  using Ring = std::conditional_t<kNeedsDs, AlternatingRing, wide::Ring<kMostSlots, kMostSlots>>;
  using ForS = ResidentRows<kDType, kNeedsDs ? 5 : 6>;
  using ForDp = ResidentRows<kDType, 0>;

  struct Tiles {
    Ring ring;
    Panel p;  // or dS
    Panel kept[ForS::kKeptPanels + (kNeedsDs ? ForDp::kKeptPanels : 0)];
  };

  FA_DEVICE static const Problem& problem(const BackwardArguments& arguments) {
    return kKeysResident ? arguments.by_keys : arguments.by_queries;
  }
};

template <class Config>
using BackwardItem = GradientItem<Config::kFeatures, kRows>;

template <class Config>
struct BackwardStorage {
  union {
    typename BackwardPass<Config, Gradient::kDk>::Tiles with_ds;
    typename BackwardPass<Config, Gradient::kDv>::Tiles without_ds;
  };
  // For each query, backward_offset() and delta. Those of streamed queries go by the count of the score group's tiles.
  float2 statistics[kMostSlots][kRows];
  BackwardItem<Config> item;
  Signals signals;

  template <class Pass>
  FA_DEVICE auto& tiles() {
    if constexpr (Pass::kNeedsDs) {
      return reinterpret_cast<typename Pass::Tiles&>(with_ds);
    } else {
      return without_ds;
    }
  }
};

// Calls step(its place in the walk, its query head).
template <class Item, class Step>
FA_DEVICE void for_each_step(const Item& item, Step step) {
  const int steps = uniform(item.walk.steps()), first_head = uniform(item.first_query_head);
  const int end_head = first_head + uniform(item.query_heads);
#pragma unroll 1
  for (int index = 0, head = first_head; index < steps;) {
    step(index, head);
    if (++head == end_head) head = first_head, ++index;
  }
}

}  // namespace fa::sm90::wide
