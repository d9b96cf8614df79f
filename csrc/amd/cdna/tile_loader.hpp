// Carries the tiles of a stream of keys or values to LDS, with one tile always in flight.
#pragma once

#include "amd/cdna/lift.hpp"
#include "amd/cdna/tile_copy.hpp"
#include "amd/common/key_stream.hpp"

namespace fa::cdna {

// Each of the copy's units goes round three stages: locate(), request(), and a tile later commit().
template <DType kDType, class Tile, int kThreads, class Stream, bool kWide = false,
          bool kInAgprs = Tile::kChannels == 256>
class TileLoader {
 public:
  using Copy = TileCopy<Tile, kThreads, typename Stream::Source, kThreads != kWaveSize, kWide>;

  Lift<kDType> lift;  // to be set before the first commit()

  FA_DEVICE explicit TileLoader(const Stream& stream) : stream_(stream) {}

  FA_DEVICE void start(LdsBytes tile) {
    locate<0, Copy::kUnits>();
    request<0, Copy::kUnits>(tile);
    // The compiler counts its waits in the main loop for the worse of this order and the loop's own.
    pin_order();
  }

  // Finds the rows of kCount units of the next tile, ahead of their request().
  template <int kFirst, int kCount>
  FA_DEVICE void locate() {
    if constexpr (kFirst == 0) source_ = stream_.next();
    unrolled<kCount * kRequests>([&](int index) FA_LAMBDA {
      const int part = kFirst * kRequests + index;
      if (part % Copy::kPartsInRow == 0) rows_[part / Copy::kPartsInRow] = source_.for_row(Copy::row(part));
    });
  }

  // Writes kCount units of the tile in flight to `tile`.
  template <int kFirst, int kCount>
  FA_DEVICE void commit(auto widener, LdsBytes tile) const {
    unrolled<kCount * kCommits>([&](int part)
                                    FA_LAMBDA { copy_.commit(kFirst * kCommits + part, converter(widener), tile); });
  }

  // Loads units that are located and committed. Only a direct copy uses `tile`.
  template <int kFirst, int kCount>
  FA_DEVICE void request(LdsBytes tile) {
    unrolled<kCount * kRequests>([&](int index) FA_LAMBDA {
      const int part = kFirst * kRequests + index;
      copy_.request(part, rows_[part / Copy::kPartsInRow], tile);
    });
  }

  // For a tile that is one wave's alone: commits all of it, and requests the next. A transposing copy may fill a
  // K-major tile as well. LDS serves a wave's accesses in order, so only the compiler has to be kept from mixing them.
  FA_DEVICE void refill(auto widener, LdsBytes tile, const LdsBytes* k_major = nullptr) {
    // Four rows at a time keep few addresses in registers.
    constexpr int kBatch = 4 * Copy::kPartsInRow / kRequests;
    pin_order();
    unrolled<Copy::kUnits / kBatch>([&](auto batch) FA_LAMBDA {
      locate<batch() * kBatch, kBatch>();
      pin_order();
      if constexpr (Tile::kTransposedOnWrite) {
        if (k_major) copy_.commit_k_major(batch(), converter(widener), *k_major);
      }
      commit<batch() * kBatch, kBatch>(widener, tile);
      request<batch() * kBatch, kBatch>(tile);
      pin_order();
    });
    __builtin_amdgcn_wave_barrier();
  }

 private:
  FA_DEVICE auto converter(auto widener) const {
    return [=, this](auto packet) FA_LAMBDA {
      return lift.template of_prefetched<kInAgprs>(widener.template widen<Copy::kPacketChannels>(packet));
    };
  }

  static constexpr int kCommits = Copy::kCommits / Copy::kUnits, kRequests = Copy::kRequests / Copy::kUnits;

  Stream stream_;
  typename Stream::Source source_, rows_[Copy::kRequests / Copy::kPartsInRow];
  Copy copy_;
};

// A source from which each lane can load row lane_column() of a stream's first tile.
FA_DEVICE auto first_rows(auto stream) { return stream.next().for_row(lane_column()); }

}  // namespace fa::cdna
