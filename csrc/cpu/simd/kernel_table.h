// Gathers the kernels, compiled for the including file's instruction set.
#pragma once

#include "cpu/backward/kernel.h"
#include "cpu/decode/kernel.h"
#include "cpu/forward/kernel.h"

namespace fa::cpu {
namespace {

// A share of whole blocks.
inline Interval split_of(Interval keys, int split, int splits) {
  const Interval blocks = keys.tiles(kBlockKeys);
  const auto edge = [&](int64_t part) { return static_cast<int>(blocks.begin + blocks.size() * part / splits); };
  return keys.overlap({edge(split) * kBlockKeys, edge(split + 1) * kBlockKeys});
}

template <class Operands, class ForwardPass>
void forward_tile(const Problem& problem, const Tile& tile, int split, int splits, PartialRow* partials,
                  void* scratch) {
  const Interval keys = split_of(keys_of_tile(problem, tile), split, splits);
  if (Decode::serves(problem, tile.sequence)) {
    static_cast<Decode*>(scratch)->run(problem, tile, keys, partials);
  } else {
    [[maybe_unused]] const typename Operands::Registers registers{};
    static_cast<ForwardPass*>(scratch)->run(problem, tile, keys, partials);
  }
}

template <class Operands>
void backward_tile(const Problem& problem, const Gradients& gradients, const Tile& tile, KeySums sums, void* scratch) {
  [[maybe_unused]] const typename Operands::Registers registers{};
  static_cast<Backward<Operands>*>(scratch)->run(problem, gradients, tile, Share{}, sums);
}

template <class Operands>
constexpr Kernels backward_table() {
  constexpr size_t kBytes = sizeof(Backward<Operands>), kPlaneBytes = kPlaneFloats * sizeof(float);
  static_assert(Operands::kPlanes == 1 || kBytes <= kPlaneBytes);
  Kernels kernels{Operands::kTileRows};
  kernels.backward_scratch_bytes = kBytes + (Operands::kPlanes - 1) * kPlaneBytes;
  kernels.backward = backward_tile<Operands>;
  kernels.store_key_sums = store_key_sums;
  return kernels;
}

template <class Operands, class ForwardPass = Forward<Operands>>
constexpr Kernels kernel_table() {
  Kernels kernels = backward_table<Operands>();
  kernels.forward_scratch_bytes = max_of(sizeof(ForwardPass), sizeof(Decode));
  kernels.forward = forward_tile<Operands, ForwardPass>;
  kernels.merge_splits = merge_splits;
  return kernels;
}

}  // namespace
}  // namespace fa::cpu
