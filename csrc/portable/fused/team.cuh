// Deals rows to teams of threads. A team is blockDim.x lanes, and a block has blockDim.y teams.
//
// A team covers a chunk of its row at a time, with kPacks packs for each lane. So that few lanes idle at any width, it
// is 1, 3, 5 or 7 groups of a power of two lanes, or else whole groups of 32. A group never crosses a multiple of 32
// lanes, so the same code serves waves of 32 and of 64.
#pragma once

#include "portable/fused/pack.cuh"
#include "portable/lanes.cuh"

namespace fa::portable {

constexpr int kWarp = 32, kMostThreads = 1024;
// A block that is meant to have about 128 threads has at most this many.
constexpr int kSmallBlock = 7 * kWarp;

FA_INLINE int group_size(int lanes) { return min_of(lanes & -lanes, kWarp); }

inline bool has_aligned_rows(const Matrix& matrix) { return matrix[0].phase() == 0 && matrix[1].phase() == 0; }

template <int kPacks>
struct Teams {
  int lanes, per_block, chunks;

  // The smallest teams that cover a row in the fewest chunks, in blocks of about `threads`.
  Teams(int width, bool aligned, int most_lanes, int threads, int least_lanes = 1) {
    const int packs = ceil_div(aligned ? width : width + kPack - 1, kPack);
    chunks = ceil_div(packs, most_lanes * kPacks);
    const int needed = max_of(ceil_div(packs, chunks * kPacks), min_of(least_lanes, ceil_div(packs, 2)));
    int step = 1;
    while (step < kWarp && 8 * step < needed) step *= 2;
    lanes = round_up(needed, step);
    // A single group needs no barrier, which is worth a few idle lanes.
    if (lanes == 3) lanes = 4;
    if (lanes < kWarp && lanes == 7 * step) lanes += step;
    per_block = round_up(max_of(threads / lanes, 1), kWarp / group_size(lanes));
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
    FA_EACH (p, kPacks) slot[p] = Slot::of((chunk * kPacks + p) * blockDim.x + threadIdx.x, phase, width);
  }
  FA_FUSED const Slot& operator[](int p) const { return slot[p]; }
};

// Brings 32 bytes into L2 without holding registers for them. CDNA has no such instruction.
FA_FUSED void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

template <int kPacks>
FA_FUSED void prefetch(const Row& row, int chunk, int width) {
  FA_EACH (p, kPacks / 2) {
    const uint32_t column = ((chunk * kPacks / 2 + p) * blockDim.x + threadIdx.x) * 2 * kPack;
    prefetch(row.address(min_of<uint32_t>(column, width - 1)));
  }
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
    __shared__ float buffers[2][kMostValues][kSmallBlock];
    return buffers[turn_ ^= 1];
  }

  template <int kCount, class Combine>
  FA_FUSED void reduce(float (&values)[kCount], float neutral, Combine combine) {
    static_assert(kCount <= kMostValues);
    const uint32_t size = group_size(blockDim.x), shift = __popc(size - 1), groups = blockDim.x >> shift;
    size == kWarp ? butterfly(values, kWarp, combine) : butterfly(values, size, combine);
    if (groups == 1) return;
    auto& by_group = next_buffer();
    const uint32_t first = threadIdx.y * groups, lane = threadIdx.x & (size - 1);
    if (lane == 0)
      FA_EACH (i, kCount) by_group[i][first + (threadIdx.x >> shift)] = values[i];
    __syncthreads();
    if (size < kWarp) {
      FA_EACH (i, kCount) values[i] = by_group[i][first];
#pragma unroll 1
      for (uint32_t group = first + 1; group < first + groups; group += 2)
        FA_EACH (i, kCount) values[i] = combine(values[i], combine(by_group[i][group], by_group[i][group + 1]));
    } else {
      FA_EACH (i, kCount) values[i] = lane < groups ? by_group[i][first + lane] : neutral;
      butterfly(values, kWarp, combine);
    }
  }

  int turn_ = 0;
};

}  // namespace fa::portable
