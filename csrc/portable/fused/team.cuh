// Deals rows to teams of threads. A team is blockDim.x lanes, and a block has blockDim.y teams.
//
// A team is a power of two up to 32 lanes, for narrow rows, or else a multiple of 32, so the same code serves waves of
// 32 and of 64. It covers a chunk of its row at a time, with kPacks packs for each lane.
#pragma once

#include "portable/fused/pack.cuh"
#include "portable/lanes.cuh"

namespace fa::portable {

constexpr int kWarp = 32, kMostThreads = 1024;

inline bool has_aligned_rows(const Matrix& matrix) { return matrix[0].phase() == 0 && matrix[1].phase() == 0; }

template <int kPacks>
struct Teams {
  int lanes, per_block, chunks;

  // The smallest teams that cover a row in the fewest chunks, in blocks of about `threads`.
  Teams(int width, bool aligned, int most_lanes, int threads, int least_lanes = 1) {
    const int packs = ceil_div(aligned ? width : width + kPack - 1, kPack);
    chunks = ceil_div(packs, most_lanes * kPacks);
    const int needed = max_of(ceil_div(packs, chunks * kPacks), min_of(least_lanes, packs));
    for (lanes = 1; lanes < min_of(needed, kWarp);) lanes *= 2;
    lanes = round_up(needed, lanes);
    per_block = max_of(threads / lanes, 1);
  }

  int threads() const { return lanes * per_block; }
  dim3 block() const { return dim3(lanes, per_block); }
  unsigned blocks_for(int rows, int teams_per_row = 1) const {
    return checked_grid(int64_t{ceil_div(rows, per_block)} * teams_per_row, threads());
  }
};

FA_FUSED int team_in_grid() { return blockIdx.x * blockDim.y + threadIdx.y; }

// A team past the last row takes the last row with this width, so that none of its slots is present.
constexpr int kNoWidth = -kPack;

// A lane's packs in one chunk.
template <int kPacks>
struct Slots {
  Slot slot[kPacks];

  FA_FUSED Slots(int chunk, int phase, int width) {
    FA_EACH (p, kPacks) slot[p] = Slot((chunk * kPacks + p) * blockDim.x + threadIdx.x, phase, width);
  }
  FA_FUSED const Slot& operator[](int p) const { return slot[p]; }
};

// Brings a chunk into L2 without holding registers for it: a lane asks for 32 bytes at a time. CDNA has no such
// instruction.
template <int kPacks>
FA_FUSED void prefetch([[maybe_unused]] const Row& row, [[maybe_unused]] int chunk, [[maybe_unused]] int width) {
#if defined(__CUDA_ARCH__)
  FA_EACH (p, kPacks / 2) {
    const uint32_t column = ((chunk * kPacks / 2 + p) * blockDim.x + threadIdx.x) * 2 * kPack;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row.address(min_of<uint32_t>(column, width - 1))));
  }
#endif
}

// Combines values over a team, and gives the result to each of its lanes. Every thread of the block must take part.
class Reducer {
 public:
  template <int kCount>
  FA_FUSED void sum(float (&values)[kCount]) {
    reduce(values, 0.f, [](float a, float b) { return a + b; });
  }
  FA_FUSED float sum(float value) {
    float values[] = {value};
    return sum(values), values[0];
  }
  FA_FUSED float maximum(float value) {
    float values[] = {value};
    return reduce(values, -kInfinity, [](float a, float b) { return fmaxf(a, b); }), values[0];
  }

  // For teams of up to 32 lanes.
  static FA_FUSED float sum_in_warp(float value) {
    float values[] = {value};
    return butterfly(values, blockDim.x, [](float a, float b) { return a + b; }), values[0];
  }

 private:
  static constexpr int kMostValues = 2;

  template <int kCount, class Combine>
  static FA_FUSED void butterfly(float (&values)[kCount], int lanes, Combine combine) {
    FA_EACH (step, 5) {
      if (1 << step >= lanes) break;
      FA_EACH (i, kCount) values[i] = combine(values[i], from_lane_xor(values[i], 1 << step));
    }
  }

  // Reductions use two buffers in turn, so one barrier each is enough.
  FA_FUSED auto& next_buffer() {
    __shared__ float buffers[2][kMostValues][kMostThreads / kWarp];
    return buffers[turn_ ^= 1];
  }

  template <int kCount, class Combine>
  FA_FUSED void reduce(float (&values)[kCount], float neutral, Combine combine) {
    static_assert(kCount <= kMostValues);
    if (blockDim.x < kWarp) return butterfly(values, blockDim.x, combine);
    butterfly(values, kWarp, combine);
    if (blockDim.x == kWarp) return;
    auto& by_warp = next_buffer();
    const uint32_t warps = blockDim.x / kWarp, first = threadIdx.y * warps, lane = threadIdx.x % kWarp;
    if (lane == 0)
      FA_EACH (i, kCount) by_warp[i][first + threadIdx.x / kWarp] = values[i];
    __syncthreads();
    FA_EACH (i, kCount) values[i] = lane < warps ? by_warp[i][first + lane] : neutral;
    butterfly(values, kWarp, combine);
  }

  int turn_ = 0;
};

}  // namespace fa::portable
