// Tiles of 16-bit elements in shared memory, as TMA writes them and wgmma reads them.
//
// A tile is a run of panels of 64 channels. A panel's rows are 128 bytes each, and chunk p of row r, 16 bytes, lies at
// chunk p ^ (r % 8). A head size that is no multiple of 64 leaves part of its last panel unused.
#pragma once

#include "nvidia/sm90/pipeline.cuh"

namespace fa::sm90 {

constexpr int kPanelChannels = 64;
constexpr int kPanelRowBytes = 128;

FA_DEVICE uint32_t swizzled_offset(int row, int chunk) { return row * kPanelRowBytes + ((chunk ^ row) & 7) * 16; }

// Lanes 8i to 8i + 7 give the addresses of the rows of word i's 8 x 8 block.
FA_DEVICE void store_matrices(uint32_t address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b),
               "r"(c), "r"(d)
               : "memory");
}

// A wgmma operand in shared memory: the low word of its descriptor, in units of 16 bytes. A K-major
// operand is summed along the tile's channels, and an MN-major one down its rows.
template <int kPanelBytes, bool kMnMajor>
struct Descriptor {
  static constexpr int kTransposed = kMnMajor;
  uint32_t word;

  FA_DEVICE explicit Descriptor(uint32_t address) : word(address / 16 + (kMnMajor ? kPanelBytes / 16 : 1) * 0x10000) {}

  // The descriptor of the 16 values of K from 16 * step on. Its high word says: 1,024 bytes to the next 8 rows,
  // swizzled.
  FA_DEVICE uint64_t at(int step) const {
    const int bytes = kMnMajor ? step * 16 * kPanelRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    return uint64_t{0x40000040} << 32 | (word + bytes / 16);
  }

  // The same operand from `bytes` further along its rows, within their panel.
  FA_DEVICE Descriptor past(int bytes) const {
    Descriptor later = *this;
    later.word += bytes / 16;
    return later;
  }
};

template <int kRowCount, int kChannelCount>
struct alignas(1024) Tile {
  static constexpr int kRows = kRowCount, kChannels = kChannelCount;
  static constexpr int kPanels = ceil_div(kChannels, kPanelChannels);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 16 == 0 && kChannels % 16 == 0);

  uint8_t bytes[kBytes];

  FA_DEVICE uint32_t address(int panel = 0) const { return shared_address(bytes) + panel * kPanelBytes; }
  FA_DEVICE uint32_t chunk_address(int row, int chunk) const {
    return address(chunk / 8) + swizzled_offset(row, chunk);
  }

  FA_DEVICE auto k_major(int first_row = 0) const {
    return Descriptor<kPanelBytes, false>(address() + first_row * kPanelRowBytes);
  }
  FA_DEVICE auto mn_major(int first_panel = 0) const { return Descriptor<kPanelBytes, true>(address(first_panel)); }

  // The address `chunks` further along a row, for an even count from chunk 0 or 1. Deriving each from the first keeps
  // the compiler from holding them all in registers.
  FA_DEVICE static uint32_t further(uint32_t first, int chunks) {
    return (first ^ chunks % 8 * 16) + chunks / 8 * kPanelBytes;
  }

  // The warp's 16 rows from `first_row` on, as A operands.
  FA_DEVICE void load_operands(Fragment (&operands)[kChannels / 16], int first_row) const {
    const uint32_t first = chunk_address(first_row + lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) operands[step] = load_matrices(further(first, 2 * step));
  }

  template <int kSteps>
  FA_DEVICE void store_operands(const Fragment (&operands)[kSteps], int first_row, int lane = lane_index()) {
    const uint32_t first = chunk_address(first_row + lane % 16, lane / 16);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* word = operands[step].word;
      store_matrices(further(first, 2 * step), word[0], word[1], word[2], word[3]);
    }
  }

  FA_DEVICE void zero_rows(int begin, int end, int thread, int threads) {
#pragma unroll 1
    for (int chunk = 8 * begin + thread; chunk < 8 * end; chunk += threads) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) reinterpret_cast<uint4*>(bytes + panel * kPanelBytes)[chunk] = {};
    }
  }

  // A whole-tile load also brings the rows after a sequence's end, and a P of 0 would not silence a NaN there.
  // The warpgroup zeroes rows [begin, end); another may zero the same ones meanwhile.
  FA_DEVICE void clear_rows(int begin, int end, int group) {
    zero_rows(begin, end, fresh_thread_index() & (kGroupThreads - 1), kGroupThreads);
    fence_for_async_readers();
    sync_group(group);
  }
};

}  // namespace fa::sm90
