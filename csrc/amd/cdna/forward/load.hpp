// How the 16-bit forward's K and V tiles pass through a StageRing.
#pragma once

#include "amd/cdna/key_stream.hpp"
#include "amd/cdna/pipeline.hpp"
#include "amd/cdna/tile_copy.hpp"

namespace fa::cdna {

// Carries a stream's tiles to LDS, with one tile always in flight.
template <class Tile, int kThreads, class Stream, bool kWide = false>
class Feed {
 public:
  using Copy = TileCopy<Tile, kThreads, typename Stream::Window, true, kWide>;

  static constexpr int kUnitsForFourRows = 4 * Copy::kPartsInRow * Copy::kUnits / Copy::kRequests;

  FA_DEVICE explicit Feed(const Stream& stream) : stream_(stream) {}

  FA_DEVICE void start(LdsBytes tile) {
    locate<0, Copy::kUnits>();
    request<0, Copy::kUnits>(tile);
    // The compiler counts its waits in the main loop for the worse of this order and the loop's own.
    pin_order();
  }

  // Finds the rows of kCount units of the next tile, ahead of their request().
  template <int kFirst, int kCount>
  FA_DEVICE void locate() {
    if constexpr (kFirst == 0) window_ = stream_.next();
    unrolled<kCount * kRequests>([&](int index) FA_LAMBDA {
      const int part = kFirst * kRequests + index;
      if (part % Copy::kPartsInRow == 0) rows_[part / Copy::kPartsInRow] = window_.for_row(Copy::row(part));
    });
  }

  // Writes kCount units of the tile in flight to `tile`.
  template <int kFirst, int kCount>
  FA_DEVICE void commit(auto widener, LdsBytes tile) const {
    unrolled<kCount * kCommits>([&](int part) FA_LAMBDA { copy_.commit(kFirst * kCommits + part, widener, tile); });
  }

  // Loads units that are located and committed. Only a direct copy uses `tile`.
  template <int kFirst, int kCount>
  FA_DEVICE void request(LdsBytes tile) {
    unrolled<kCount * kRequests>([&](int index) FA_LAMBDA {
      const int part = kFirst * kRequests + index;
      copy_.request(part, rows_[part / Copy::kPartsInRow], tile);
    });
  }

 private:
  static constexpr int kCommits = Copy::kCommits / Copy::kUnits, kRequests = Copy::kRequests / Copy::kUnits;

  Stream stream_;
  typename Stream::Window window_, rows_[Copy::kRequests / Copy::kPartsInRow];
  Copy copy_;
};

template <class Config>
class Staging {
  static constexpr int kThreads = Config::kBlockQ / kMfmaRows * kWaveSize;

 public:
  using Stream =
      std::conditional_t<Config::kPaged, GatherStream<is_fp8(Config::kKvDType)>, DenseStream<Config::kBlockK>>;
  using Keys = RowTile<Config::kBlockK, Config::kHeadDim>;
  using Values = ColumnTile<Config::kBlockK, Config::kHeadDimV>;

 private:
  using KeyFeed = Feed<Keys, kThreads, Stream>;
  using ValueFeed = Feed<Values, kThreads, Stream>;
  using KeyCopy = typename KeyFeed::Copy;
  using ValueCopy = typename ValueFeed::Copy;
  static constexpr bool kDirect = KeyCopy::kDirect;
  static_assert(kDirect == ValueCopy::kDirect && (!Config::kPaged || Config::kBlockK <= kWaveSize));
  using Ring = StageRing<Keys::kBytes + Values::kBytes, kDirect, KeyCopy::kRequests + ValueCopy::kRequests>;

 public:
  static constexpr int kBytes = Ring::kBytes;
  static constexpr int kJobs = 2 * (KeyCopy::kUnits + ValueCopy::kUnits);

  // Requests the first tile.
  FA_DEVICE Staging(LdsBytes lds, DType stored, const Stream& keys, const Stream& values)
      : ring_(lds), stored_(stored), keys_{keys}, values_{values} {
    keys_.start(lds);
    values_.start(lds + Keys::kBytes);
  }

  FA_DEVICE const Lds<char>* keys() const { return ring_.reading(); }
  FA_DEVICE const Lds<char>* values() const { return ring_.reading() + Keys::kBytes; }

  // An even job locates a unit, and the next one refills it.
  // Every wave does each job once for each tile, and then calls advance() after its last read of the stage.
  template <int kJob>
  FA_DEVICE void work() {
    const LdsBytes stage = ring_.filling();
    const auto on = [&](auto& feed, auto unit, LdsBytes tile) FA_LAMBDA {
      if constexpr (kJob % 2) {
        with_widener<Config>(stored_, [&](auto widener) FA_LAMBDA { feed.template commit<unit(), 1>(widener, tile); });
        feed.template request<unit(), 1>(tile);
      } else {
        feed.template locate<unit(), 1>();
      }
    };
    if constexpr (kJob / 2 < KeyCopy::kUnits) {
      on(keys_, Constant<kJob / 2>{}, stage);
    } else {
      on(values_, Constant<kJob / 2 - KeyCopy::kUnits>{}, stage + Keys::kBytes);
    }
  }

  FA_DEVICE void advance() { ring_.advance(); }
  FA_DEVICE void drain() const { ring_.drain(); }

  // A tile that this wave does not read.
  FA_DEVICE void pass() {
    unrolled<kJobs>([&](auto job) FA_LAMBDA { work<job()>(); });
    ring_.skip();
  }

 private:
  Ring ring_;
  DType stored_;
  KeyFeed keys_;
  ValueFeed values_;
};

}  // namespace fa::cdna
