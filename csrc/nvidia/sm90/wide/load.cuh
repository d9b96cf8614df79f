// The producer warpgroup's copies into the ring: by TMA where a tile is whole and lies in few places, and otherwise
// row by row. Rows that must not count then arrive as zeros, since a P of 0 would not silence a NaN.
//
// Beside the GEMMs a warp gets through only some 250 dependent instructions for each tile, so these paths are short.
#pragma once

#include "nvidia/common/widen_fp8.cuh"
#include "nvidia/sm90/tma.cuh"
#include "nvidia/sm90/wide/block.cuh"

namespace fa::sm90::wide {

struct Source {
  const Strided& tensor;
  const CUtensorMap& map;
  int channels;
};

// kPanels panels at `address`, which are to hold a source's channels from `first_channel` on.
template <int kPanels>
struct Panels {
  uint32_t address;
  const Source& source;
  int first_channel;
};

// L2 policies, as createpolicy encodes them.
constexpr uint64_t kEvictNormally = 0x1000000000000000, kEvictFirst = 0x12f0000000000000;

FA_DEVICE void load_box(uint32_t address, const CUtensorMap& map, int channel, const Origin& origin, Barrier& full,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(address),
      "l"(&map), "r"(channel), "r"(origin.row), "r"(origin.head), "r"(origin.entry), "r"(full.address()), "l"(policy)
      : "memory");
}

// A whole tile in boxes of `rows` rows. Lane b knows where box b lies, and each warp copies one panel of a half.
struct Boxes {
  int rows;
  Origin own;
  uint64_t policy = kEvictNormally;

  template <DType, int kPanels>
  FA_DEVICE void start(const Panels<kPanels>& to, int warp, Barrier& full, int& bytes) const {
    if (warp >= kPanels) return;
    bytes += Panel::kBytes;
    if (const int row = lane_index() * rows; row < kRows) {
      load_box(to.address + warp * Panel::kBytes + row * kPanelRowBytes, to.source.map,
               to.first_channel + warp * kPanelChannels, own, full, policy);
    }
  }
};

// A tile that is copied row by row. A warp takes 16 rows in four rounds, with eight lanes on a row. A chunk of FP8
// waits in the place of one of the two chunks that it will become.
struct RowChunks {
  static constexpr int kRounds = 4;
  int thread;

  FA_DEVICE static int row_of(int thread, int round) {
    return (thread >> 5) * kWarpRows + 4 * round + (thread >> 3 & 3);
  }

  // Each lane widens the FP8 chunks that it has copied to kPanels panels, into fp16.
  template <DType kStored, int kPanels>
  FA_DEVICE void widen(uint32_t panels) const {
    const bool odd = thread & 4;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      for_each_chunk<1, kPanels>(panels, round, [&](uint32_t at, int) {
        const uint4 stored = load_shared_16(at);
        store_shared_16(at, widen_eight<kStored, DType::kFp16>(odd ? stored.z : stored.x, odd ? stored.w : stored.y));
        store_shared_16(at ^ 16,
                        widen_eight<kStored, DType::kFp16>(odd ? stored.x : stored.z, odd ? stored.y : stored.w));
      });
    }
  }

 protected:
  // Calls visit(its address, its run of 128 stored bytes) for a lane's chunks of a row.
  template <int kElementBytes, int kPanels, class Visit>
  FA_DEVICE void for_each_chunk(uint32_t panels, int round, Visit visit) const {
    constexpr int kRunPanels = 2 / kElementBytes;
    // The lanes of an FP8 run's second panel take odd chunks, which avoids bank conflicts.
    const int lane = thread & 7, panel = kElementBytes == 1 ? lane / 4 : 0;
    const int chunk = kElementBytes == 1 ? lane % 4 * 2 + panel : lane;
    const uint32_t first = panels + panel * Panel::kBytes + swizzled_offset(row_of(thread, round), chunk);
#pragma unroll
    for (int run = 0; run < ceil_div(kPanels, kRunPanels); ++run) {
      if (kPanels % kRunPanels == 0 || panel == 0) visit(first + run * kRunPanels * Panel::kBytes, run);
    }
  }
};

struct Rows : RowChunks {
  Origin own[kRounds];  // with a row of -1 for zeros

  // locate(row, round) says where a row of the tile lies. It may be asked about one that is not live.
  template <class Locate>
  FA_DEVICE static Rows of(Interval live, Locate locate) {
    const int thread = fresh_thread_index();
    Rows rows{{thread}};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      rows.own[round] = locate(row_of(thread, round), round);
      if (!live.contains(row_of(thread, round))) rows.own[round].row = -1;
    }
    return rows;
  }

  template <DType kStored, int kPanels>
  FA_DEVICE void start(const Panels<kPanels>& to, int, Barrier&, int&) const {
    constexpr int kBytes = element_bytes(kStored), kChunkChannels = 16 / kBytes;
    const Strided& tensor = to.source.tensor;
    const int channel = (thread & 7) * kChunkChannels;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Origin& at = own[round];
      const char* from =
          static_cast<const char*>(tensor.data) + (tensor.offset(at.entry, at.row, at.head) + channel) * kBytes;
      const int live_channels = at.row < 0 ? 0 : to.source.channels - channel;
      for_each_chunk<kBytes, kPanels>(to.address, round, [&](uint32_t address, int run) {
        const int first = to.first_channel + run * 8 * kChunkChannels;
        copy_async(address, from + first * kBytes, first < live_channels);
      });
    }
  }
};

// The same in a third of the instructions, if every row is live and has its 512 channels and its tail in one piece.
struct WholeRows : RowChunks {
  const char* own[kRounds];  // the lane's first chunks

  template <DType kStored, int kPanels>
  FA_DEVICE void start(const Panels<kPanels>& to, int, Barrier&, int&) const {
    constexpr int kBytes = element_bytes(kStored);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      for_each_chunk<kBytes, kPanels>(to.address, round, [&](uint32_t address, int run) {
        copy_async(address, own[round] + (kPanels == 1 ? kMaxHeadDim : to.first_channel) * kBytes + run * 128);
      });
    }
  }
};

// Holds `full` back until this thread's cp.async copies have landed.
FA_DEVICE void await_copies_at(Barrier& full) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full.address()) : "memory");
}

// A ninth panel, for the channels of a key that are no value. It comes with a tile's first half.
struct Tail {
  Panel* panels;  // one for each count of the score group's tiles
  const Source* source;
  int first_channel;
  bool used;
};

// A tile's `place` is its Boxes or its rows. Tiles are 16 bits wide, unless kStored is an FP8 type.
template <class Ring>
class Producer {
 public:
  FA_DEVICE Producer(Ring& ring, Signals& signals, int warp) : ring_(ring), signals_(signals), warp_(warp) {}

  template <DType kStored, class Place>
  FA_DEVICE void load_for_scores(const Source& source, const Place& place, const Tail& tail = {}) {
    load<kStored>(source, place, tail, signals_.for_scores[scored_.stage]);
    scored_.advance();
  }

  template <DType kStored, class Place>
  FA_DEVICE void load_for_sums(const Source& source, const Place& place) {
    load<kStored>(source, place, {}, signals_.for_sums[summed_.stage]);
    summed_.advance();
  }

  // An FP8 tile is widened and announced only while the next one is on its way. This ends a run of them.
  template <DType kStored>
  FA_DEVICE void flush() {
    wait_for_copies<0>();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) widen_waiting<kStored>(half);
    waiting_.full = nullptr;
  }

  FA_DEVICE int stage_for_scores() const { return scored_.stage; }

 private:
  struct Waiting {
    Barrier* full = nullptr;
    uint32_t tile = 0, tail = 0;  // its number, and its tail's address or 0
  };

  template <DType kStored, class Place>
  FA_DEVICE void load(const Source& source, const Place& place, const Tail& tail, Barrier (&full)[kHalves]) {
    const uint32_t tail_address = tail.used ? tail.panels[scored_.stage].address() : 0;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      signals_.empty[Ring::slot(half, tile_.number)][half].wait(~Ring::laps(half, tile_.number) & 1);
      int bytes = 0;
      const auto start = [&](const auto& panels) { place.template start<kStored>(panels, warp_, full[half], bytes); };
      start(Panels<HalfTile::kPanels>{address_of(half, tile_.number), source, half * kHalfChannels});
      if (half == 0 && tail.used) start(Panels<1>{tail_address, *tail.source, tail.first_channel});
      if constexpr (is_fp8(kStored)) {
        commit_copies();
        wait_for_copies<kHalves>();
        widen_waiting<kStored>(half);
      } else {
        if (!std::is_same_v<Place, Boxes>) await_copies_at(full[half]);
        __syncwarp();
        if (elected()) full[half].arrive_expecting(bytes);
      }
    }
    if (is_fp8(kStored)) waiting_ = {full, tile_.number, tail_address};
    tile_.advance();
  }

  template <DType kStored>
  FA_DEVICE void widen_waiting(int half) {
    if (!waiting_.full) return;
    const RowChunks chunks{fresh_thread_index()};
    chunks.widen<kStored, HalfTile::kPanels>(address_of(half, waiting_.tile));
    if (half == 0 && waiting_.tail) chunks.widen<kStored, 1>(waiting_.tail);
    fence_for_async_readers();
    __syncwarp();
    waiting_.full[half].arrive_as_warp();
  }

  FA_DEVICE uint32_t address_of(int half, uint32_t tile) const {
    return ring_.at(half, Ring::slot(half, tile)).address();
  }

  Ring& ring_;
  Signals& signals_;
  const int warp_;
  TileCount tile_;
  Count scored_, summed_;
  Waiting waiting_;
};

}  // namespace fa::sm90::wide
