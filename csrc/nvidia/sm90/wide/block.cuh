// The block that every kernel for head sizes past 256 shares: its four warpgroups, and the tiles between them.
//
// 64 rows of a 512-channel result fill half of a multiprocessor's registers. So one warpgroup, the score group, keeps
// the resident rows, mostly in registers, and makes P. Two sum groups each add P times one half of a streamed tile's
// channels to their half of the result. The fourth warpgroup is the producer.
//
//   producer --ring--> score group --P--> sum groups
//       '-------------------ring-----------^
#pragma once

#include "nvidia/sm90/wgmma.cuh"

namespace fa::sm90::wide {

constexpr int kRows = kGroupRows;  // of every tile, resident or streamed
constexpr int kHalves = 2, kHalfChannels = kMaxHeadDim / kHalves;
constexpr int kThreads = 4 * kGroupThreads;
constexpr int kScoreBlocks = kRows / 8;

using Panel = Tile<kRows, kPanelChannels>;
using HalfTile = Tile<kRows, kHalfChannels>;
using Scores = Accumulator[kScoreBlocks];

constexpr int kMostSlots = 3;
using Count = PipelineState<kMostSlots>;

// A tile's number in the ring. It wraps where a ring of two slots and one of three are both back at their start.
struct TileCount {
  static constexpr uint32_t kPeriod = 12;
  uint32_t number = 0;

  FA_DEVICE void advance(uint32_t tiles = 1) { number += number + tiles < kPeriod ? tiles : tiles - kPeriod; }
};

// Streamed tiles take the slots of a ring in turn. Each half of the channels has a ring of its own.
template <int kFirstSlots, int kSecondSlots>
struct Ring {
  static_assert(kSecondSlots <= kFirstSlots && kFirstSlots <= kMostSlots);
  HalfTile tiles[kFirstSlots + kSecondSlots];

  FA_DEVICE static uint32_t laps(int half, uint32_t tile) {
    return half == 0 ? tile / kFirstSlots : tile / kSecondSlots;
  }
  FA_DEVICE static int slot(int half, uint32_t tile) { return half == 0 ? tile % kFirstSlots : tile % kSecondSlots; }
  FA_DEVICE HalfTile& at(int half, int slot) { return tiles[half * kFirstSlots + slot]; }
};

// A tile is announced either to the score group or to the sum groups. Those barriers go by the count of a group's own
// tiles and not by the slot, since a warp that skipped a barrier's phase could mistake it for the one before.
struct Signals {
  Barrier empty[kMostSlots][kHalves];
  Barrier for_scores[kMostSlots][kHalves], for_sums[kMostSlots][kHalves];
  Barrier p_ready[kMostSlots][kHalves];
  Barrier p_free[2];

  FA_DEVICE void init() {
    for (auto* barriers : {empty, for_scores, for_sums, p_ready}) {
      for (int index = 0; index < kMostSlots * kHalves; ++index) {
        barriers[index / kHalves][index % kHalves].init(kGroupWarps);
      }
    }
    for (Barrier& barrier : p_free) barrier.init(kHalves * kGroupWarps);
  }
};

// The score group's place in the ring.
template <class Ring>
class ScoreReader {
 public:
  FA_DEVICE ScoreReader(Ring& ring, Signals& signals) : ring_(ring), signals_(signals) {}

  FA_DEVICE bool has_arrived() const { return uniform(signals_.for_scores[count_.stage][0].has_passed(count_.parity)); }
  FA_DEVICE HalfTile& wait(int half) const {
    signals_.for_scores[count_.stage][half].wait(count_.parity);
    return ring_.at(half, slot(half));
  }
  FA_DEVICE void release(int half) const { signals_.empty[slot(half)][half].arrive_as_warp(); }
  FA_DEVICE int stage() const { return count_.stage; }

  FA_DEVICE void advance() {
    count_.advance();
    skip();
  }
  // Passes a tile that is for the sum groups.
  FA_DEVICE void skip() { tile_.advance(); }

 private:
  FA_DEVICE int slot(int half) const { return Ring::slot(half, tile_.number); }

  Ring& ring_;
  Signals& signals_;
  Count count_;
  TileCount tile_;
};

template <class Storage>
FA_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) uint8_t dynamic_shared_memory[];
  return *static_cast<Storage*>(__cvta_shared_to_generic(uniform(shared_address(dynamic_shared_memory))));
}

// Begins with a barrier for the whole block, and shares out the registers. Each role numbers its warps from 0.
template <int kProducerRegisters = 32, class Produce, class Score, class Sum>
FA_DEVICE void run_roles(Produce produce, Score score, Sum sum) {
  // The assembler keeps accumulators out of the first 24 registers.
  constexpr int kSumRegisters = 160;
  fence_for_async_readers();
  __syncthreads();
  const int group = warp_index() / kGroupWarps, warp = warp_index() % kGroupWarps;
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    produce(warp);
  } else if (group == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(512 - 2 * kSumRegisters - kProducerRegisters));
    score(warp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kSumRegisters));
    sum(group - 2, warp);
  }
}

FA_DEVICE void sync_score_group() { sync_group(0); }

}  // namespace fa::sm90::wide
