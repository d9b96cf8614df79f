// Takes a persistent block through tiles whose rows it shares with other blocks, for an op that needs sums over a row
// before it can write any of it.
//
// Another block's piece takes microseconds to come. So a block starts its next tile before it finishes this one, which
// meanwhile waits in shared memory.
//
// Blocks that share rows are neighbours in the grid, so they nearly always run together, but nothing promises that. So
// a block waits only briefly. Then it makes a detour, and works out all of the tile's pieces itself, with the same
// bits.
#pragma once

#include "portable/fused/tiled/exchange.cuh"

namespace fa::portable {

template <class Value>
struct Words {
  Word128 words[sizeof(Value) / sizeof(Word128)];
};

struct Step {
  bool follows;   // The block's previous step led on to this tile.
  bool leads_on;  // The block will come to its next tile, even if by a detour.
};

// start(step) loads the tile into `held`, and puts its pieces. finish(total) gets the total in each row's leader, and
// writes the tile from `held`. The launch has a spare Held for each thread.
template <class Tile, class Piece, class Held, class Start, class Finish>
FA_FUSED void walk_shared_rows(Tile& tile, const Exchange<Piece>& exchange, Held& held, Start start, Finish finish) {
  __shared__ int late_tiles[kChunkLanes / kWarp];  // the latest that each warp gave up on
  int& late_tile = late_tiles[threadIdx.x / kWarp];
  const Tiling& tiling = tile.tiling;
  const int chunks = tiling.chunks.value, own_chunk = tiling.chunks.remainder(blockIdx.x);
  late_tile = INT32_MIN;
#pragma unroll 1
  for (int waiting = tiling.chunks.quotient(blockIdx.x) - tiling.tiles, detour = 0;;) {
    // Start the next tile, or on a detour one chunk of the waiting one.
    const bool detours = detour > 0 && detour <= chunks;
    const int chunk = detours ? detour - 1 : own_chunk;
    if (detour > 0) rarely(), tile.place(detours ? waiting : waiting + tiling.tiles, chunk);
    const int waiting_row = tile.own_row() - tiling.tiles * tiling.tile_rows;
    const bool collects = !detours && tile.has_place() && waiting >= 0 && waiting_row < tiling.rows;
    typename Exchange<Piece>::Reading readings[2];
    FA_EACH (i, 2) readings[i] = exchange.read(waiting_row, collects ? tile.row_lane() + i * kWarp : chunks);
    start(Step{waiting >= 0 && detour == 0, detour == 0});
    const Piece piece = tile.merge_pieces();
    if (tile.leads_row()) exchange.publish(tile.own_row(), chunk, piece);

    // Collect the waiting tile's pieces. After a detour, they are all there.
    Piece total;
    FA_EACH (i, 2) {
      if (collects && !exchange.collect(waiting_row, tile.row_lane() + i * kWarp, 2 * kWarp, readings[i], total))
        late_tile = waiting;
    }
    total = tile.merge_lanes(total);
    __syncthreads();
    bool late = false;
    for (int number : late_tiles) late |= number == waiting;
    if (late && detour <= chunks) {
      ++detour;
      continue;
    }

    // Swap the two tiles, and finish the waiting one.
    auto words = bit_cast<Words<Held>>(held);
    FA_EACH (i, int{sizeof(Held) / sizeof(Word128)}) {
      Word128& kept = tile.spare_words()[threadIdx.x * sizeof(Held) / sizeof(Word128) + i];
      const Word128 earlier = kept;
      kept = words.words[i], words.words[i] = earlier;
    }
    held = bit_cast<Held>(words);
    const bool goes_on = tile.has_rows();
    tile.move(-1);
    if (waiting >= 0) finish(total);
    if (!goes_on) return;
    tile.move(2), waiting += tiling.tiles, detour = 0;
  }
}

}  // namespace fa::portable
