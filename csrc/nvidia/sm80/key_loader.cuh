// One tile of keys and one of values in shared memory, for kernels that keep their queries and stream the keys.
//
// The two are refilled alternately, each while the other is in use. Tiles come last to first, so that only the first
// copy, which is outside the main loop, can be short.
#pragma once

#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80 {

template <class Config, int kThreads>
class KeyLoader {
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr bool kPaged = has_any(Config::kFeatures, kPages);
  using KeyTile = HalfTile<kBlockK, Config::kHeadDim>;
  using ValueTile = HalfTile<kBlockK, Config::kHeadDimV>;
  // A run of lanes copies a row in each round.
  static constexpr int kRun = KeyTile::kRun, kRowsAtOnce = kThreads / kRun, kRounds = kBlockK / kRowsAtOnce;
  static_assert(ValueTile::kRun == kRun && kBlockK % kRowsAtOnce == 0 && (kRounds <= kRun || !kPaged));

 public:
  using Walk = WalkFor<Config::kFeatures, Streams::kKeys, kBlockK, Order::kDescending>;
  static constexpr int kBytes = KeyTile::kBytes + ValueTile::kBytes;

  const KeyTile keys;
  const ValueTile values;

  // `seen` holds the keys that some query of the block sees. The whole block calls this.
  FA_DEVICE KeyLoader(uint32_t address, const Problem& problem, const Sequence& sequence, int head, Interval seen)
      : keys{address},
        values{address + KeyTile::kBytes},
        problem_(problem),
        source_(set_aside(Source{origin(problem, problem.k, sequence, head), origin(problem, problem.v, sequence, head),
                                 seen, sequence.index, sequence.begin_k})) {}

  // Reads the page numbers for the next two copies without waiting for them: each lane of a run those of one round.
  // Keys that no query sees will be zeros, since the pages before a window may have gone to other requests.
  FA_DEVICE void look_up(int first_key) {
    if constexpr (kPaged) {
      const int key = first_key + own_row() + own_chunk() % kRounds * kRowsAtOnce;
      place_ = source_.seen.contains(key) ? stated_page_place(problem_.geometry, source_.sequence, source_.begin + key)
                                          : KeyPlace{0, -1};
    }
  }

  // Each starts one group of copies. `first` marks the block's first tile.
  FA_DEVICE void start_keys(int first_key, bool first = false) const {
    start(keys, source_.keys, problem_.k, problem_.head_dim, first_key, first);
  }
  FA_DEVICE void start_values(int first_key, bool first = false) const {
    start(values, source_.values, problem_.v, problem_.head_dim_v, first_key, first);
  }

 private:
  struct Source {
    const uint16_t *keys, *values;  // the head's first key, or when paged its first slot of page 0
    Interval seen;
    int sequence, begin;
  };

  FA_DEVICE static const uint16_t* origin(const Problem& problem, const Strided& tensor, const Sequence& sequence,
                                          int head) {
    const KeyPlace place = kPaged ? KeyPlace{0, 0} : KeyPlace{sequence.batch_k, sequence.begin_k};
    return tensor.at<uint16_t>(place.batch, place.row, head / problem.group_size());
  }
  FA_DEVICE static int own_row() { return threadIdx.x / kRun; }
  FA_DEVICE static int own_chunk() { return threadIdx.x % kRun; }

  template <class Tile>
  FA_DEVICE void start(Tile target, const uint16_t* source, const Strided& tensor, int channels, int first_key,
                       bool first) const {
    // A to itself, the compiler would hold this lane's offset as 64 bits for the whole loop.
    asm("{.reg .b32 low, high; mov.b64 {low, high}, %0; add.cc.u32 low, low, %1; addc.u32 high, high, 0; "
        "mov.b64 %0, {low, high};}"
        : "+l"(source)
        : "r"(own_chunk() * kChunkBytes));
    const auto copy_row = [&](int round, const uint16_t* row, bool live) {
      unrolled<Tile::kChunks / kRun>([&](int run) {
        copy_async(rows_from(target, round * kRowsAtOnce).at(own_row(), own_chunk()) + run * kRun * kChunkBytes,
                   row + run * kRun * kChunkChannels,
                   live && own_chunk() * kChunkChannels < channels - run * kRun * kChunkChannels);
      });
    };
    if constexpr (kPaged) {
      const KeyPlace place = bounded_place(problem_.geometry, place_);
      const int64_t own_offset = place.row < 0 ? -1 : tensor.offset(place.batch, place.row, 0);
      unrolled<kRounds>([&](int round) {
        const int64_t offset = __shfl_sync(kAllLanes, own_offset, round, kRun);
        copy_row(round, source + offset, offset >= 0);
      });
    } else {
      const int key = first_key + own_row();
      source += static_cast<uint32_t>(key) * tensor.row_stride;
      unrolled<kRounds>([&](int round) {
        copy_row(round, source + round * kRowsAtOnce * tensor.row_stride,
                 !first || key + round * kRowsAtOnce < source_.seen.end);
      });
    }
    commit_copies();
  }

  const Problem& problem_;
  const Source& source_;
  KeyPlace place_;
};

// After this, every thread's copies are visible and every warp has left the tile that it was reading.
template <int kPending = 0>
FA_DEVICE void wait_for_tile() {
  wait_for_copies<kPending>();
  __syncthreads();
}

}  // namespace fa::sm80
