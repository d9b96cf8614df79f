// As whole_rows.cuh, for rows that are cut into chunks, each with a block of its own. The Op also has
// combine(tile, readings), which adds up the chunks' sums.
//
// Another block's sums take microseconds to come, and the blocks do not keep step. So a tile waits in shared memory for
// two steps, and the block's first threads, the collectors, hold no packs and only wait for those sums.
//
//   step t   the others:  put t, and keep it  | barrier |  publish the sums of t; write t - 2
//            collectors:                      | barrier |  collect the sums of t - 1, and find its values
#pragma once

#include <optional>

#include "portable/fused/shared_memory.h"
#include "portable/fused/tiled/exchange.cuh"
#include "portable/fused/tiled/whole_rows.cuh"

namespace fa::portable {

constexpr int kCollectors = 64;  // a whole wave

// So many collectors share one of the tile's rows.
template <class Op>
constexpr int kCollectorLanes = kCollectors / Op::Tile::kPasses;

// Shared memory has two banks, for even and odd tiles. Each holds a tile's packs, and then its values and pieces.
template <class Op>
struct Banks {
  using Tile = typename Op::Tile;
  using Packs = typename Op::Packs;
  static constexpr int kWords = sizeof(Packs) / sizeof(Word128);

  static FA_INLINE int bytes(int lanes) {
    return round_up<int>(lanes * sizeof(Packs) + Tile::shared_bytes(Tile::kPasses, lanes), sizeof(Word128));
  }

  static FA_FUSED void choose(Tile& tile, int step) {
    tile.use_shared_memory(step % 2 * bytes(tile.tiling.threads) + tile.tiling.threads * sizeof(Packs));
  }

  // Keeps the packs in the tile's bank, and returns those that were there. They lie as [word][thread].
  static FA_FUSED Packs swap(const Tile& tile, const Packs& packs) {
    Packs earlier;
    Word128* kept = tile.shared_memory() - kWords * tile.tiling.threads + tile.thread();
    FA_EACH (word, kWords) {
      const int input = word / Tile::kPasses, pass = word % Tile::kPasses;
      earlier.of[input][pass] = kept[word * tile.tiling.threads];
      kept[word * tile.tiling.threads] = packs.of[input][pass];
    }
    return earlier;
  }
};

// A block for each multiprocessor. None if a row needs more blocks than that, or than the collectors can read.
template <class Op>
std::optional<Tiling> tiling_of_chunks(int rows, int width, int most_threads, const Launch& launch) {
  constexpr int kPasses = Op::Tile::kPasses;
  const int packs = packs_of_row(width), period = period_of(width), room = shared_memory_of(launch.device);
  int most_lanes = most_threads - kCollectors;
  while (2 * Banks<Op>::bytes(most_lanes) > room) most_lanes -= kWarp;
  // So many tiles are worked on at once. If they are fewer than the phases, the blocks come in equal waves.
  const int fit = launch.multiprocessors / ceil_div(packs, most_lanes);
  int at_once = fit & -period;
  for (int part = period / 2; at_once == 0 && part > 0; part /= 2) at_once = fit & part;
  if (at_once == 0 || launch.multiprocessors / at_once > Exchange::kMostReads * kCollectorLanes<Op>) return {};

  Tiling tiling{rows, width, Divisor::of(launch.multiprocessors / at_once)};
  tiling.threads = round_up(ceil_div(packs, tiling.chunks.value), kWarp);
  tiling.lay_out_persistent(tiling.threads, 1, kPasses, max_of(at_once, period), tiling.threads / kPasses);
  return tiling;
}

// kKernel takes the exchange after the tiling.
template <auto kKernel, class Op, class... Arguments>
void launch_chunks(const char* what, const Tiling& tiling, const Launch& launch, const Arguments&... arguments) {
  lift_shared_memory_limit<kKernel>(launch.device);
  Exchange exchange(tiling, launch);
  for (bool second : {false, true}) {
    exchange.second_launch = second;
    kKernel<<<tiling.blocks(), kCollectors + tiling.threads, 2 * Banks<Op>::bytes(tiling.threads),
              static_cast<cudaStream_t>(launch.stream)>>>(tiling, exchange, arguments...);
    check_launch(what);
  }
}

template <class Tile, class Op>
FA_FUSED void walk_packs(Tile& tile, Op& op, const Exchange& exchange) {
  auto coming = op.load(tile);
#pragma unroll 1
  for (int step = 0; tile.moved(-2).has_rows(); ++step, tile.move(1)) {
    Banks<Op>::choose(tile, step);
    const auto packs = coming.filled(tile);
    coming = op.load(tile.moved(1));
    op.put(tile, packs);
    const auto earlier = Banks<Op>::swap(tile, packs);
    __syncthreads();
    if (tile.warp_has_turn(0)) {
      const OwnRow own = tile.own_row();
      const SumPair sums = op.sum(tile, own);
      if (own.leads) exchange.publish(own.row, tile.chunk(), sums);
    }
    if (step >= 2) op.write(tile.moved(-2), earlier);
  }
}

// The barrier ends the loop's body. At its start, clang 22 drops the wait for what share() wrote.
template <class Tile, class Op>
FA_FUSED void collect_sums(Tile& tile, const Op& op, const Exchange& exchange) {
  __syncthreads();
  OwnRow own = tile.own_row();
  auto inputs = op.load_row(own);
  __syncthreads();
#pragma unroll 1
  for (int step = 0; tile.has_rows(); ++step) {
    Exchange::Readings readings = exchange.collect(own, tile.row_lane(), tile.row_lanes());
    const SumPair sums = op.combine(tile, readings);
    Banks<Op>::choose(tile, step);
    tile.share(own, [&] { return op.find(own, inputs, sums); });
    tile.move(1), own = tile.own_row(), inputs = op.load_row(own);
    __syncthreads();
  }
}

// The whole of a kernel. A thread that holds packs ends with finish(tile, op).
template <class Op, class Call, class Finish>
FA_FUSED void walk_chunks(Tiling tiling, const Exchange& exchange, const Call& call, Finish finish) {
  using Tile = typename Op::Tile;
  if (exchange.is_done()) return;
  tiling.pass_rows = {1, 1, 0}, tiling.tile_rows = Tile::kPasses;  // as constants
  const int number = tiling.chunks.quotient(blockIdx.x), chunk = tiling.chunks.remainder(blockIdx.x);
  if (from_first_lane(threadIdx.x) < kCollectors) {
    tiling.row_lanes_log2 = __popc(kCollectorLanes<Op> - 1);
    Tile tile(tiling, number, chunk, threadIdx.x);
    collect_sums(tile, Op(call, tile), exchange);
  } else {
    Tile tile(tiling, number, chunk, threadIdx.x - kCollectors);
    Op op(call, tile);
    walk_packs(tile, op, exchange);
    finish(tile, op);
  }
}

}  // namespace fa::portable
