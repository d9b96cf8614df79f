// Shares a head of up to 512 channels among a block's four waves, none of which has the registers for all of it.
//
// Each wave loads a slice of 128 channels of the streamed rows, and multiplies it by the same slice of the block's own
// rows. That leaves it with a quarter of every score, and the waves add their parts through LDS. No GEMM is computed
// twice, and no byte is loaded twice.
//
// A wave has two patches of LDS, of 32 rows each: one for a K-major tile, and one for an MN-major tile. Once the first
// has been read, it takes the wave's parts of the scores.
#pragma once

#include "amd/cdna/tile_loader.hpp"
#include "amd/common/lane_rows.hpp"

namespace fa::cdna::wide {

constexpr int kSlices = 4, kThreads = kSlices * kWaveSize, kSliceWidth = 128;
// The fragments in a slice of a row, and the accumulators in a slice of a result.
constexpr int kSliceDepth = kSliceWidth / kMfmaDepth, kSliceTiles = kSliceWidth / kMfmaRows;

using KMajor = KMajorTile<kMfmaRows, kSliceWidth>;
using MnMajor = MnMajorTile<kMfmaRows, kSliceWidth>;
constexpr int kLdsUsed = kSlices * (KMajor::kBytes + MnMajor::kBytes);

// Those of a tensor's channels from `first` on that exist. An empty slice names the first channel, which is readable.
struct Slice {
  int first, width;

  FA_DEVICE Slice(int head_size, int first, int most)
      : first(first < head_size ? first : 0), width(clamp_to(head_size - first, 0, most)) {}
  FA_DEVICE static Slice of_wave(int head_size) { return {head_size, wave_index() * kSliceWidth, kSliceWidth}; }

  template <DType kStored>
  FA_DEVICE Strided of(Strided tensor) const {
    tensor.data = static_cast<char*>(tensor.data) + first * element_bytes(kStored);
    return tensor;
  }
};

class Patches {
  // An accumulator in LDS is (4 quads, lanes, 4 elements).
  FA_DEVICE auto window(int wave, int index) const {
    using namespace ck_tile;
    using Distribution = tile_distribution_encoding<sequence<>, tuple<sequence<4, kWaveSize, 4>>, tuple<sequence<1>>,
                                                    tuple<sequence<1>>, sequence<1, 1>, sequence<0, 2>>;
    constexpr auto kLengths = make_tuple(number<kWaveSize * kAccumulatorSize>{});
    float* floats = (float*)(k_major(wave) + index * kWaveSize * sizeof(Accumulator));
    return make_tile_window(make_naive_tensor_view_packed<address_space_enum::lds>(floats, kLengths, number<4>{}),
                            kLengths, {0}, make_static_tile_distribution(Distribution{}));
  }

 public:
  FA_DEVICE explicit Patches(LdsBytes lds) : lds_(lds), wave_(wave_index()) {}

  FA_DEVICE LdsBytes k_major() const { return k_major(wave_); }
  FA_DEVICE LdsBytes k_major(int wave) const { return lds_ + wave * KMajor::kBytes; }
  FA_DEVICE LdsBytes mn_major() const { return mn_major(wave_); }
  FA_DEVICE LdsBytes mn_major(int wave) const { return k_major(kSlices) + wave * MnMajor::kBytes; }

  // Publishes this wave's parts of two accumulators. The block must pass another barrier before it refills a patch.
  FA_DEVICE void share(const Accumulator (&parts)[2]) const {
    pin_order();
    unrolled<2>([&](int index) FA_LAMBDA {
      auto target = window(wave_, index);
      auto tile = ck_tile::make_static_distributed_tensor<float>(target.get_tile_distribution());
      tile.get_thread_buffer().template set_as<Accumulator>(ck_tile::number<0>{}, parts[index]);
      ck_tile::store_tile(target, tile);
    });
    lds_barrier();
  }

  // Every wave adds in the same order, and so gets the same bits.
  FA_DEVICE Accumulator sum(int index) const {
    Accumulator sum;
    unrolled<kSlices>([&](int wave) FA_LAMBDA {
      const auto tile = ck_tile::load_tile(window(wave, index));
      unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
        const float part = tile.get_thread_buffer()[element];
        sum[element] = wave ? sum[element] + part : part;
      });
      if (wave % 2) {
        pin_value(sum);  // or all four parts would be read first
        pin_order();
      }
    });
    return sum;
  }

 private:
  LdsBytes lds_;
  int wave_;
};

// Brings a wave's slice of each step to its patches, in one layout or in both, a step after it requests it.
template <DType kStored, class Stream, bool kKMajor, bool kMnMajor, bool kInAgprs = false>
class SliceLoader
    : public TileLoader<kStored, std::conditional_t<kMnMajor, MnMajor, KMajor>, kWaveSize, Stream, true, kInAgprs> {
  // On gfx950, an MN-major tile is a K-major one too.
  static constexpr bool kTwoCopies = kKMajor && kMnMajor && MnMajor::kTransposedOnWrite;

 public:
  FA_DEVICE SliceLoader(const Stream& stream, const Patches& patches)
      : SliceLoader::TileLoader(stream),
        tile_(kMnMajor ? patches.mn_major() : patches.k_major()),
        k_major_(kTwoCopies ? patches.k_major() : tile_) {
    this->start(tile_);
  }

  FA_DEVICE void stage(auto widener) { this->refill(widener, tile_, kTwoCopies ? &k_major_ : nullptr); }

  FA_DEVICE Fragment k_major(int index) const { return KMajor::fragment(k_major_, 0, index); }
  // The first half of the rows for each tile of channels, and then the second.
  FA_DEVICE Fragment mn_major(int index) const {
    return MnMajor::fragment(tile_, index / kSliceTiles, index % kSliceTiles);
  }

 private:
  LdsBytes tile_, k_major_;
};

// Stores the results of GEMMs whose A operands came from a SliceLoader, to the channels of a row that `slice` names.
template <DType kDType, int kTiles>
FA_DEVICE void store_slices(const Accumulator (&sums)[kTiles], RowTarget target, Slice slice, bool idle) {
  // Where rows are transposed as they are written, two tiles take turns with four channels each: see TransposingCopy.
  constexpr bool kPaired = MnMajor::kTransposedOnWrite;
  target.data = static_cast<char*>(target.data) + slice.first * (target.partial ? 4 : 2);
  store_lane_row<kDType, kTiles * kMfmaRows, kPaired ? 32 : 16>(target, slice.width, [&](int index) FA_LAMBDA {
    const int tile = kPaired ? index / 32 * 2 + index / 4 % 2 : index / 16;
    return idle ? 0.f : sums[tile][element_of_channel(kPaired ? index % 32 / 8 * 4 + index % 4 : index % 16)];
  });
}

}  // namespace fa::cdna::wide
