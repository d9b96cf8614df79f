// The multistage loader, for blocks whose warps both load and multiply. It takes one segment's K and V through a few
// stages of shared memory, whatever the cache's layout.
//
// A tile takes three iterations of the main loop before it is in flight: one thread for each key reads its page number,
// then makes row addresses of it in shared memory, and then the whole block copies from those addresses. So no thread
// waits for the block table, and pages of any size cost the same as a contiguous cache.
#pragma once

#include "nvidia/decode/load.cuh"

namespace fa::nvidia {

template <class Config, int kThreads>
class KeyLoader {
  static constexpr int kBlockK = Config::kBlockK, kStages = Config::kStages;
  static constexpr int kElementBytes = element_bytes(Config::kKvDType);
  static_assert(Config::kHeadDim == Config::kHeadDimV && kBlockK <= kThreads && kStages >= 2);

 public:
  using Tile = SharedTile<kBlockK, Config::kHeadDim * kElementBytes>;
  static constexpr int kStageBytes = 2 * Tile::kBytes;

  // Null for a key that no row sees: it arrives as zeros, whatever the cache holds there.
  struct alignas(16) RowAddresses {
    const char *key, *value;
  };
  struct Memory {
    alignas(128) char stages[kStages * kStageBytes];
    RowAddresses rows[kStages * kBlockK];
  };

  // Starts the first tile. Its barrier comes before any write to the stages.
  FA_DEVICE KeyLoader(const Problem& problem, const Segment& segment, Interval keys, Memory& memory)
      : problem_(problem),
        segment_(segment),
        walk_(segment.walk<kBlockK>()),
        keys_(keys),
        memory_(memory),
        base_(shared_address(memory.stages)) {
    constexpr int kFirstKeys = (kStages - 1) * kBlockK, kKeysEach = ceil_div(kFirstKeys, kThreads);
    KeyPlace places[kKeysEach];
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      const uint32_t entry = threadIdx.x + i * kThreads;
      places[i] = look_up(entry / kBlockK, entry % kBlockK);
    }
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      if (const int key = threadIdx.x + i * kThreads; key < kFirstKeys) publish(key, places[i]);
    }
    __syncthreads();
    start_copy(0, 0);
  }

  // Starts the other tiles that the stages have room for. Comes before advance().
  FA_DEVICE void fill() {
    KeyPlace last{};
    if (threadIdx.x < kBlockK) {
      last = look_up(kStages - 1, threadIdx.x);
      upcoming_ = look_up(kStages, threadIdx.x);
    }
#pragma unroll 1
    for (int stage = 1; stage < kStages - 1; ++stage) start_copy(stage, stage);
    if (threadIdx.x < kBlockK) publish((kStages - 1) * kBlockK + threadIdx.x, last);
  }

  // Waits for the tile of `step`, the one after the last call's, and refills the stage that the block has just left.
  FA_DEVICE void advance(int step) {
    // Loads return in order: a page number requested after the copies would take as long as they do.
    const KeyPlace known = upcoming_;
    if (threadIdx.x < kBlockK) upcoming_ = look_up(step + kStages + 1, threadIdx.x);
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copy(stage_, step + kStages - 1);
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    if (threadIdx.x < kBlockK) publish(stage_ * kBlockK + threadIdx.x, known);
  }

  FA_DEVICE Tile keys(int stage) const { return {base_ + stage * kStageBytes}; }
  FA_DEVICE Tile values(int stage) const { return {base_ + stage * kStageBytes + Tile::kBytes}; }
  FA_DEVICE int stage() const { return stage_; }

 private:
  FA_DEVICE KeyPlace look_up(int step, int row) const {
    return stated_place(problem_.geometry, segment_.sequence, keys_, walk_.first_row(step) + row);
  }

  FA_DEVICE void publish(int entry, KeyPlace stated) const {
    const KeyPlace place = bounded_place(problem_.geometry, stated);
    const auto address = [&](const Strided& cache) {
      return static_cast<const char*>(cache.data) +
             cache.offset(place.batch, place.row, segment_.head_k) * kElementBytes;
    };
    memory_.rows[entry] = place.row < 0 ? RowAddresses{} : RowAddresses{address(problem_.k), address(problem_.v)};
  }

  FA_DEVICE void start_copy(int stage, int step) const {
    constexpr int kRowsAtOnce = kThreads / Tile::kRun, kRowsEach = kBlockK / kRowsAtOnce;
    static_assert(kBlockK % kRowsAtOnce == 0);
    if (step < walk_.steps()) {
      const int row = threadIdx.x / Tile::kRun, chunk = threadIdx.x % Tile::kRun;
      RowAddresses sources[kRowsEach];
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) sources[i] = memory_.rows[stage * kBlockK + row + i * kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        const int down = i * kRowsAtOnce * Tile::kChunks * kChunkBytes;
        copy_cache_row<Tile>(keys(stage).at(row, chunk) + down, sources[i].key, chunk,
                             problem_.head_dim * kElementBytes);
        copy_cache_row<Tile>(values(stage).at(row, chunk) + down, sources[i].value, chunk,
                             problem_.head_dim_v * kElementBytes);
      }
    }
    commit_copies();
  }

  const Problem& problem_;
  const Segment& segment_;
  const TileWalk<Streams::kKeys, kBlockK> walk_;
  const Interval keys_;
  Memory& memory_;
  const uint32_t base_;
  int stage_ = kStages - 1;
  KeyPlace upcoming_{};
};

}  // namespace fa::nvidia
