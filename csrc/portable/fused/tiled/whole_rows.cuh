// Takes a persistent block through tiles of whole rows, for an op that needs sums over a row before it can write any of
// it. While the block works on one tile, the loads of the next are in flight.
//
// An Op has these parts:
//   load(tile), which starts the loads of a thread's HeldPacks, and load_row(own), those of a row's own inputs;
//   put(tile, packs), which puts the thread's pieces, and sum(tile, own), which adds up those of a row;
//   find(own, inputs, sums), which runs in the row's leader, and returns the row's values;
//   write(tile, packs), which stores the results.
//
// All of a thread's loads are waited for together, at the start of a step. NVIDIA's assembler would make a wait for
// any of them, or for a spilled register, last until the next tile has come.
#pragma once

#include "portable/fused/tiled/tile.cuh"

namespace fa::portable {

// What the registers allow a multiprocessor.
constexpr int kPersistentThreads = 512;

template <int kInputs, int kPasses>
struct HeldPacks {
  Word128 of[kInputs][kPasses];

  // With zeros outside the row. This copy frees the registers for the next loads.
  template <class Tile>
  FA_FUSED HeldPacks filled(const Tile& tile) const {
    HeldPacks packs;
    FA_EACH (input, kInputs)
      FA_EACH (pass, kPasses) packs.of[input][pass] = recomputed(tile.filled(of[input][pass]));
    return packs;
  }
};

// The row must fit in a block. Of the sizes that keep most lanes busy, blocks take the smallest.
inline Tiling tiling_of_whole_rows(int rows, int width, int passes, const Launch& launch) {
  Tiling tiling{rows, width};
  const int lanes = packs_of_row(width);
  int resident_blocks = 1, pass_rows = 1;
  for (int blocks = 2; blocks <= 4; ++blocks) {
    const int fit = kPersistentThreads / blocks / kWarp * kWarp / lanes;
    if (fit * blocks >= pass_rows * resident_blocks) resident_blocks = blocks, pass_rows = fit;
  }
  tiling.threads = round_up(pass_rows * lanes, kWarp);
  const int tiles = max_of(resident_blocks * launch.multiprocessors, kPack) & -period_of(width);
  tiling.lay_out_persistent(lanes, pass_rows, passes, tiles, min_of(tiling.threads / (passes * pass_rows), lanes / 2));
  return tiling;
}

template <class Tile, class Op>
FA_FUSED void walk_whole_rows(Tile& tile, Op& op) {
  constexpr int kTurns = ceil_div(Tile::kPasses, 2);  // A row has at least two packs.
  struct RowInputs {
    decltype(op.load_row({})) of[kTurns];
  };
  const auto load_rows = [&](const Tile& from) {
    RowInputs inputs;
    FA_EACH (turn, kTurns) inputs.of[turn] = op.load_row(from.own_row(turn));
    return inputs;
  };
  auto coming = op.load(tile);
  RowInputs coming_inputs = load_rows(tile);
#pragma unroll 1
  for (; tile.has_rows(); tile.move(1)) {
    const auto packs = coming.filled(tile);
    const RowInputs inputs = coming_inputs;
    coming = op.load(tile.moved(1)), coming_inputs = load_rows(tile.moved(1));
    op.put(tile, packs);
    __syncthreads();
    FA_EACH (turn, kTurns) {
      if (!tile.warp_has_turn(turn)) break;
      const OwnRow own = tile.own_row(turn);
      const SumPair sums = op.sum(tile, own);
      tile.share(own, [&] { return op.find(own, inputs.of[turn], sums); });
    }
    __syncthreads();
    op.write(tile, packs);
  }
}

}  // namespace fa::portable
