// Copies a tile from global memory to LDS in two steps, so that a tile's worth of work can pass between them.
//
// request() issues the loads. commit() writes them to LDS, through convert(packet), which gives a packet's channels as
// 16-bit elements. Each also comes in numbered parts, for schedules that spread them between MFMAs. A direct copy
// (gfx950) writes LDS from request() on and has nothing to commit, but needs wait_for_loads() before the barrier that
// publishes it.
//
// A copy's parts fall into kUnits equal groups that own their registers: once a unit is committed, it can be requested
// again for a later tile.
#pragma once

#include "amd/cdna/lds_tile.hpp"
#include "amd/common/buffer.hpp"

namespace fa::cdna {

// Eight or sixteen adjacent threads copy a row of a panel. A part is one load or one store.
template <class Tile, int kThreads, class Source, bool kAllowDirect>
struct StraightCopy {
  static constexpr int kPacketChannels = Tile::kRows * 8 % kThreads == 0 ? 8 : 4;
  static constexpr int kThreadsInRow = 64 / kPacketChannels, kRowsAtOnce = kThreads / kThreadsInRow;
  static constexpr int kPanels = Tile::kChannels / 64;
  static_assert(Tile::kRows % kRowsAtOnce == 0);
  static constexpr bool kDirect = kAllowDirect && kCdna4 && Source::kCopiesVerbatim && kPacketChannels == 8;
  static constexpr int kRequests = Tile::kRows / kRowsAtOnce * kPanels, kCommits = kDirect ? 0 : kRequests;
  static constexpr int kUnits = kRequests, kPartsInRow = kPanels;

  typename Source::template Packet<kPacketChannels> packets[kRequests];
  uint32_t wave = static_cast<uint32_t>(wave_index()) % (kThreads / kWaveSize);

  FA_DEVICE static uint32_t stored_channel(uint32_t channel) { return channel; }
  FA_DEVICE static uint32_t thread() { return thread_index() % kThreads; }
  FA_DEVICE static uint32_t row(int part) { return thread() / kThreadsInRow + part / kPanels * kRowsAtOnce; }

  FA_DEVICE void request(int part, const Source& source, LdsBytes tile) {
    const int panel = part % kPanels;
    if constexpr (kDirect) {
      // Lanes write LDS in order, so the swizzle moves to the address that they read.
      const int wave_row = wave * 8 + part / kPanels * kRowsAtOnce;
      source.load_to_lds(row(part), panel * 64 + (thread() % 8 ^ Tile::swizzle(row(part))) * 8,
                         tile + (panel * Tile::kPanelBytes + wave_row * 128));
    } else {
      packets[part] =
          source.template load<kPacketChannels>(row(part), panel * 64 + thread() % kThreadsInRow * kPacketChannels);
    }
  }

  FA_DEVICE void commit(int part, const auto& convert, LdsBytes tile) const {
    // The swizzle repeats every 16 rows.
    const int first_row = part / kPanels * kRowsAtOnce;
    const LdsBytes lane_address =
        tile + Tile::in_panel(row(0) + first_row % 16, thread() % kThreadsInRow * kPacketChannels);
    lds_write(lane_address + (part % kPanels * Tile::kPanelBytes + first_row / 16 * 16 * 128), convert(packets[part]));
  }
};

// A thread loads four rows of a few channels, and stores each channel's four rows as 8 bytes. The 16 threads that LDS
// serves at once fill 128 adjacent bytes.
//
// With kWide it loads eight channels, and deals them as four to each of two neighbouring channel tiles. The channels of
// the GEMM's result are then no longer in order: see stored_channel().
template <class Tile, int kThreads, class Source, bool kWide = false>
struct TransposingCopy {
  static constexpr int kElements = Tile::kRows * Tile::kChannels / kThreads;
  static constexpr int kPacketChannels = kWide ? 8 : kElements % 16 == 0 ? 4 : 2;
  static constexpr int kPatches = kElements / (4 * kPacketChannels);
  static_assert(kPatches * 4 * kPacketChannels * kThreads == Tile::kRows * Tile::kChannels);
  static constexpr bool kDirect = false;
  static constexpr int kRequests = kPatches * 4, kCommits = kPatches * kPacketChannels, kUnits = kPatches,
                       kPartsInRow = 1;

  typename Source::template Packet<kPacketChannels> packets[kRequests];

  // The source's channel that a channel of the tile holds.
  FA_DEVICE static uint32_t stored_channel(uint32_t channel) {
    return kWide ? channel / 64 * 64 + channel % 32 / 4 * 8 + channel / 32 % 2 * 4 + channel % 4 : channel;
  }

  struct Corner {
    uint32_t row, channel;
  };
  FA_DEVICE static Corner corner(int patch) {
    constexpr int kInQuad = kPacketChannels == 2 ? 2 : 1, kGroupChannels = kWide ? 64 : 32,
                  kAcross = Tile::kChannels / kGroupChannels * kInQuad;
    const uint32_t thread = thread_index() % kThreads;
    // A wave takes all its patches side by side, so that its rows lie within 16.
    const uint32_t group = thread / kWaveSize * 4 * kPatches + 4 * patch + thread / 16 % 4;
    const uint32_t across = group % kAcross, down = group / kAcross;
    return {down / 2 * 16 + down % 2 * 4 + (thread & 8),
            across / kInQuad * kGroupChannels + thread % 8 * 4 + across % kInQuad * 2};
  }

  FA_DEVICE static uint32_t row(int part) { return corner(part / 4).row + part % 4; }

  FA_DEVICE void request(int part, const Source& source, LdsBytes) {
    packets[part] = source.template load<kPacketChannels>(row(part), stored_channel(corner(part / 4).channel));
  }

  FA_DEVICE void commit(int part, const auto& convert, LdsBytes tile) const {
    const int patch = part / kPacketChannels, channel = part % kPacketChannels;
    const auto pair = [&](int row) FA_LAMBDA {
      const uint32_t upper = convert(packets[4 * patch + row])[channel / 2];
      const uint32_t lower = convert(packets[4 * patch + row + 1])[channel / 2];
      return channel % 2 ? high_halves(upper, lower) : low_halves(upper, lower);
    };
    // Patches lie evenly spaced whatever the thread, in the order that corner() numbers them.
    const Corner first = corner(0);
    const LdsBytes lane_address = tile + Tile::transposed(first.row, first.channel);
    lds_write(lane_address + (patch * kWaveSize * kPacketChannels * 8 + channel * 128), Words<2>{pair(0), pair(2)});
  }

  // Writes a patch as it lies, to a KMajorTile. Only with kWide is that free of bank conflicts.
  FA_DEVICE void commit_k_major(int patch, const auto& convert, LdsBytes tile) const {
    const uint32_t channel = stored_channel(corner(patch).channel);
    unrolled<4>([&](int index) FA_LAMBDA {
      const int part = 4 * patch + index;
      lds_write(tile + channel / 64 * Tile::kPanelBytes + Tile::in_panel(row(part), channel % 64),
                convert(packets[part]));
    });
  }
};

template <class Tile, int kThreads, class Source = GlobalTile, bool kAllowDirect = true, bool kWide = false>
using TileCopy = std::conditional_t<Tile::kTransposedOnWrite, TransposingCopy<Tile, kThreads, Source, kWide>,
                                    StraightCopy<Tile, kThreads, Source, kAllowDirect>>;

template <class Copy, class Source>
FA_DEVICE void request(Copy& copy, const Source& source, LdsBytes tile) {
  unrolled<Copy::kRequests>([&](int part) FA_LAMBDA { copy.request(part, source, tile); });
}

template <class Copy>
FA_DEVICE void commit(const Copy& copy, const auto& convert, LdsBytes tile) {
  unrolled<Copy::kCommits>([&](int part) FA_LAMBDA { copy.commit(part, convert, tile); });
}

}  // namespace fa::cdna
