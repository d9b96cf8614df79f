// A block's share of dQ for one step: dS (32 queries x the block's keys) times K, added to the fp32 accumulator.
//
// This GEMM sums over the keys, which lie along the lanes, so dS goes through LDS. Each wave takes all the keys and
// an equal share of the channels, whose K it keeps in registers, in tiles of 16 queries x 16 channels. 16 adjacent
// lanes add to 64 adjacent bytes.
//
// dS in LDS, with `group` = lane / 16 of the reader:
//   gfx950     [query / 16][key][16 queries as the writer's two halves hold them], read transposed: a group gets keys
//              4 * group to 4 * group + 3 of each 16. Two buffers alternate.
//   elsewhere  [key / 8][query][key % 8], written an element at a time: a group gets keys 8 * group to 8 * group + 7.
// The exclusive ors spread the writes over the banks.
//
// Where dS is scaled, each wave writes it in a unit of its own. The units follow dS in LDS, and a reader converts every
// wave's part to the largest of them.
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "amd/cdna/tile_copy.hpp"

namespace fa::cdna {

// For a sweep that adds nothing to the accumulator.
struct NoDqShare {
  static constexpr int kBytes = 0, kSetUpBytes = 0, kWriteFillers = 0, kAddFillers = 0;
  FA_DEVICE static uint32_t row_bytes(int) { return 0; }
  FA_DEVICE static void multiply(Fragment, int, int) {}
};

template <class Traits>
class DqShare {
  static constexpr int kKeys = Traits::kOwnRows, kKeySteps = kKeys / 32, kWidth = Traits::kHeadDim;
  static constexpr int kTiles = Traits::kDqChannels / 16 / Traits::kWaves;  // of channels, for each wave
  static constexpr int kBufferBytes = kStepRows * kKeys * 2;
  using Keys = MnMajorTile<kKeys, kWidth>;

 public:
  static constexpr int kBytes = (kCdna4 ? 2 : 1) * kBufferBytes + (Traits::kScalesDs ? 16 : 0),
                       kSetUpBytes = Keys::kBytes;
  static constexpr int kWriteFillers = kCdna4 ? 1 : 8;  // for each half of dS
  static constexpr int kAddFillers = 4 * kTiles;        // for each half of the queries

  // Passes K through `spare`, which is free again afterwards.
  FA_DEVICE void load_keys(const GlobalTile& keys, Lift<Traits::kDType> lift, LdsBytes spare) {
    TileCopy<Keys, Traits::kThreads> copy;
    request(copy, keys, spare);
    commit(copy, lift, spare);
    wait_for_loads();
    lds_barrier();
    unrolled<kTiles * kKeySteps>([&](int index) FA_LAMBDA {
      const int tile = index / kKeySteps, step = index % kKeySteps;
      const Words<2> low = four_keys(spare, step, 0, tile), high = four_keys(spare, step, 1, tile);
      keys_[tile][step] = {low.x, low.y, high.x, high.y};
    });
    lds_barrier();
  }

  // Part of half of this wave's dS, as the operand that it already is.
  FA_DEVICE void write(LdsBytes lds, Fragment ds, int half, int filler) const {
    const uint32_t key = thread_index() / kWaveSize * kMfmaRows + lane_column();
    if constexpr (kCdna4) {
      lds_write(lds + (reading_ ^ kBufferBytes) + key * 32 + (lane_half() ^ (key / 4 % 2)) * 16 + half * kKeys * 32,
                ds);
    } else {
      const uint32_t query = 4 * lane_half() + (filler % 4 ^ key / 8 % 4);
      const LdsBytes lane_address = lds + key / 8 * 512 + query * 16 + key % 8 * 2;
      lds_write(lane_address + (2 * half + filler / 4) * 128, static_cast<uint16_t>(ds[filler / 2] >> filler % 2 * 16));
    }
  }

  // The unit of this wave's dS times K. It is read with the first fragment.
  FA_DEVICE static void write_unit(LdsBytes lds, float unit) { lds_write(lds + kBufferBytes + 4 * wave_index(), unit); }
  FA_DEVICE void read_units(const Lds<char>* lds) {
    if constexpr (Traits::kScalesDs) units_ = lds_read<Vector<float, kKeySteps>>(lds + kBufferBytes);
  }

  FA_DEVICE void advance() {
    if constexpr (kCdna4) reading_ ^= kBufferBytes;
  }

  // Each 32 keys of the first 16 queries, and then of the others.
  FA_DEVICE Fragment fragment(const Lds<char>* lds, int index) const {
    const int half = index / kKeySteps, step = index % kKeySteps;
    const uint32_t lane = lane_index(), group = lane / 16;
#if defined(__gfx950__)
    const Lds<char>* lane_address = lds + reading_ + lane / 4 * 32 + (lane ^ group) % 2 * 16 + lane / 2 % 2 * 8;
    const Lds<char>* address = lane_address + (half * kKeys + step * 32) * 32;
    const Words<2> low = lds_read_transposed(address), high = lds_read_transposed(address + 16 * 32);
    return {low.x, low.y, high.x, high.y};
#else
    return lds_read<Fragment>(lds + group * 512 + (lane % 16 ^ group) * 16 + (step * 2048 + half * 256));
#endif
  }

  FA_DEVICE void multiply(Fragment ds, int index, int tile) {
    Vector<float, 4>& sum = sums_[index / kKeySteps][tile];
    if (index % kKeySteps == 0) sum = {};
    if constexpr (Traits::kScalesDs) {
      if (index == 0) unit_ = uniform(__builtin_reduce_max(units_));
      ds = scaled_halves(ds, static_cast<_Float16>(units_[index % kKeySteps] * fast_reciprocal(unit_)));
    }
    mfma_16x16<Traits::kDType>(sum, ds, keys_[tile][index % kKeySteps]);
  }

  // Of a row of the accumulator, or 0 if this wave's channels are all padding and need no adding.
  FA_DEVICE static uint32_t row_bytes(int head_dim) { return uniform(first_channel(0) < head_dim ? kWidth * 4 : 0); }

  FA_DEVICE void add(const Buffer& target, int half, int filler) {
    if (filler == 0) refresh(offsets_[half]);
    target.add(offsets_[half] + (filler / kTiles * kWidth + filler % kTiles * 16) * 4,
               sums_[half][filler % kTiles][filler / kTiles] * (Traits::kScalesDs ? unit_ : 1.f));
  }

 private:
  FA_DEVICE static int first_channel(int tile) {
    return Traits::kFirstDqChannel + (thread_index() / kWaveSize * kTiles + tile) * 16;
  }

  FA_DEVICE static uint32_t offset_of(int half) {
    return ((half * 16 + lane_index() / 16 * 4) * kWidth + first_channel(0) + lane_index() % 16) * 4;
  }

  // Half of a lane's terms, for its channel.
  FA_DEVICE static Words<2> four_keys(const Lds<char>* keys, int step, int upper, int tile) {
    const uint32_t lane = lane_index();
#if defined(__gfx950__)
    const uint32_t channel = first_channel(tile) + lane % 4 * 4;
    const Lds<char>* lane_address = keys + channel / 64 * Keys::kPanelBytes + Keys::in_panel(lane / 4, channel % 64);
    return lds_read_transposed(lane_address + (2 * step + upper) * 16 * 128);
#else
    const Lds<char>* lane_address = keys + Keys::transposed(lane / 16 * 8, first_channel(tile) + lane % 16);
    return lds_read<Words<2>>(lane_address + Keys::transposed(32 * step + 4 * upper, 0));
#endif
  }

  Fragment keys_[kTiles][kKeySteps];
  Vector<float, 4> sums_[2][kTiles];
  uint32_t offsets_[2] = {offset_of(0), offset_of(1)};
  int reading_ = 0;
  Vector<float, kKeySteps> units_;
  float unit_;
};

}  // namespace fa::cdna
