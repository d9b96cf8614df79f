// Gathers the kernels, compiled for the including file's instruction set.
#pragma once

#include "cpu/backward.h"
#include "cpu/decode.h"
#include "cpu/forward.h"

namespace fa::cpu {
namespace {

// A share of whole blocks.
inline Interval split_of(Interval keys, int split, int splits) {
  const Interval blocks = keys.tiles(kBlockKeys);
  const auto edge = [&](int64_t part) { return static_cast<int>(blocks.begin + blocks.size() * part / splits); };
  return overlap(keys, {edge(split) * kBlockKeys, edge(split + 1) * kBlockKeys});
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

template <class Operands, class ForwardPass = Forward<Operands>>
constexpr Kernels kernel_table() {
  return {Operands::kTileRows,
          max_of(sizeof(ForwardPass), sizeof(Decode)),
          sizeof(Backward<Operands>),
          forward_tile<Operands, ForwardPass>,
          merge_splits,
          backward_tile<Operands>,
          store_key_sums};
}

}  // namespace
}  // namespace fa::cpu
