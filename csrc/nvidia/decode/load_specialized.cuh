// The warp-specialised loader: a pipeline of K and V tiles between four producer warps and the four consumers.
//
// The producers walk the block's range by themselves, so they run on into the next segment while the consumers end one.
// Each copies 16 keys of a tile. In a run of 8 lanes, each lane finds one row of K or V, and all of them copy it.
#pragma once

#include "nvidia/decode/config.cuh"
#include "nvidia/decode/load.cuh"

namespace fa::nvidia {

// Takes 2 * kStages named barriers from kFirstBarrier on.
template <class Config, int kFirstBarrier>
class KeyPipeline {
  static constexpr int kBlockK = Config::kBlockK, kStages = Config::kStages, kThreads = 2 * kDecodeThreads;
  static constexpr int kElementBytes = element_bytes(Config::kKvDType);
  static constexpr int kFull = kFirstBarrier, kEmpty = kFull + kStages;
  // Tiles. With more requests waiting, the memory serves them more slowly.
  static constexpr int kInFlight = 2;

 public:
  using Tile = SharedTile<kBlockK, Config::kHeadDim * kElementBytes>;
  static constexpr int kBytes = kStages * 2 * Tile::kBytes;
  static_assert(kBlockK == kDecodeWarps * kStepKeys && Tile::kRun == 8 && kStages >= kInFlight &&
                kEmpty + kStages <= 16);

  FA_DEVICE explicit KeyPipeline(uint32_t base) : base_(base) {}

  FA_DEVICE Tile keys() const { return {base_ + stage_ * 2 * Tile::kBytes}; }
  FA_DEVICE Tile values() const { return {keys().base + Tile::kBytes}; }

  // For the consumers, around each tile.
  FA_DEVICE void consumer_wait() const { wait_at_barrier<kThreads>(kFull + stage_); }
  FA_DEVICE void consumer_release() {
    arrive_at_barrier<kThreads>(kEmpty + stage_);
    stage_ = after(stage_);
  }

  // All that the producers do. `started` runs once the first tiles are in flight.
  template <class Started>
  FA_DEVICE void fill(const Problem& problem, const Split& split, StreamKRange range, Started started) {
    const Strided& cache = threadIdx.x & 4 ? problem.v : problem.k;
    const char* origin =
        static_cast<const char*>(cache.data) + cache.offset(0, 0, split.heads_k.remainder(blockIdx.x)) * kElementBytes;
    const int64_t batch_bytes = cache.batch_stride * kElementBytes, row_bytes = cache.row_stride * kElementBytes;
    int64_t requested = 0;
    for (Segment segment; range.next(problem, split, segment);) {
      const Interval keys = keys_of(problem, segment, kBlockK);
      const auto walk = segment.walk<kBlockK>();
      const auto look_up = [&](int step) {
        return stated_place(problem.geometry, segment.sequence, keys, walk.first_row(step) + tile_row(threadIdx.x % 4));
      };
      // Loads return in order, so a page number comes only after the copies before it: it is asked for two tiles ahead.
      KeyPlace next = look_up(0), after_next = look_up(1);
#pragma unroll 1
      for (int step = 0; step < walk.steps(); ++step) {
        const KeyPlace place = bounded_place(problem.geometry, next);
        const char* own = place.row < 0 ? nullptr : origin + place.batch * batch_bytes + place.row * row_bytes;
        const char* rows[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          rows[i] = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), i, 8));
        }
        if (requested >= kInFlight) deliver();
        if (requested >= kStages) wait_at_barrier<kThreads>(kEmpty + stage_);
        next = after_next;
        after_next = look_up(step + 2);
        start_copy(problem, rows);
        if (++requested == kInFlight) started();
      }
    }
    drain(static_cast<int>(min_of<int64_t>(requested, kStages)));
  }

 private:
  FA_DEVICE static int after(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }
  // The four rows of a tile that this lane's run copies.
  FA_DEVICE static int tile_row(int which) {
    return threadIdx.x / kWarpSize % kDecodeWarps * kStepKeys + threadIdx.x % kWarpSize / 8 + 4 * which;
  }

  // From four rows of K and four of V. A null one arrives as zeros.
  FA_DEVICE void start_copy(const Problem& problem, const char* const (&rows)[8]) {
    const int chunk = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t target = (i < 4 ? keys() : values()).at(tile_row(i % 4), chunk);
      copy_cache_row<Tile>(target, rows[i], chunk, (i < 4 ? problem.head_dim : problem.head_dim_v) * kElementBytes);
    }
    commit_copies();
    stage_ = after(stage_);
  }

  // Hands over the older of the tiles in flight.
  FA_DEVICE void deliver() {
    wait_for_copies<kInFlight - 1>();
    arrive_at_barrier<kThreads>(kFull + oldest_);
    oldest_ = after(oldest_);
  }

  // Delivers the last tiles, and leaves no barrier half reached.
  FA_DEVICE void drain(int stages_used) {
#pragma unroll 1
    for (int age = kInFlight; age > 0; --age) {
      if (age <= stages_used) deliver();
      commit_copies();
    }
#pragma unroll 1
    for (int stage = 0; stage < stages_used; ++stage) wait_at_barrier<kThreads>(kEmpty + stage);
  }

  const uint32_t base_;
  int stage_ = 0, oldest_ = 0;
};

}  // namespace fa::nvidia
