// Global memory through buffer descriptors, whose range check reads zeros and drops stores outside a tile.
//
// A descriptor's offsets have 32 bits, so each tile gets its own, based at its first row with a 64-bit address.
#pragma once

#include "amd/common/wave.hpp"
#include "core/sequence.h"

namespace fa::amd {

// Past every descriptor's range: a tile has at most 256 rows, and the host keeps row strides under 2^23 bytes.
constexpr uint32_t kOutOfRange = 0x80000000u;

// The base and size must be the same in all lanes.
struct Buffer {
  ck_tile::int32x4_t descriptor;

  Buffer() = default;
  FA_DEVICE Buffer(const void* base, uint32_t bytes) : descriptor(ck_tile::make_wave_buffer_resource(base, bytes)) {}

  template <class T>
  FA_DEVICE T load(uint32_t offset) const {
    if constexpr (sizeof(T) == 16) {
      return __builtin_bit_cast(T, ck_tile::llvm_amdgcn_raw_buffer_load_i32x4(descriptor, offset, 0, 0));
    } else if constexpr (sizeof(T) == 8) {
      return __builtin_bit_cast(T, ck_tile::llvm_amdgcn_raw_buffer_load_i32x2(descriptor, offset, 0, 0));
    } else if constexpr (sizeof(T) == 4) {
      return __builtin_bit_cast(T, ck_tile::llvm_amdgcn_raw_buffer_load_i32(descriptor, offset, 0, 0));
    } else {
      return __builtin_bit_cast(T, ck_tile::llvm_amdgcn_raw_buffer_load_i16(descriptor, offset, 0, 0));
    }
  }

  template <class T>
  FA_DEVICE void store(uint32_t offset, T value) const {
    using namespace ck_tile;
    if constexpr (sizeof(T) == 16) {
      llvm_amdgcn_raw_buffer_store_i32x4(__builtin_bit_cast(int32x4_t, value), descriptor, offset, 0, 0);
    } else if constexpr (sizeof(T) == 8) {
      llvm_amdgcn_raw_buffer_store_i32x2(__builtin_bit_cast(int32x2_t, value), descriptor, offset, 0, 0);
    } else {
      llvm_amdgcn_raw_buffer_store_i32(__builtin_bit_cast(int32_t, value), descriptor, offset, 0, 0);
    }
  }

  FA_DEVICE void add(uint32_t offset, float value) const {
    ck_tile::llvm_amdgcn_raw_buffer_atomic_add_fp32(value, descriptor, offset, 0, 0);
  }

  // gfx950 only. Lane i's 4 or 16 bytes land at wave_address + kBytes * i.
  template <int kBytes = 16>
  FA_DEVICE void load_to_lds([[maybe_unused]] uint32_t offset, [[maybe_unused]] LdsBytes wave_address) const {
#if defined(__gfx950__)
    ck_tile::llvm_amdgcn_raw_buffer_load_lds(descriptor, reinterpret_cast<Lds<uint32_t>*>(wave_address), kBytes, offset,
                                             0, 0, 0);
#endif
  }
};

// Up to 256 rows of 16-bit elements. Rows past the count and channels past the width read as zeros.
// This is a source for TileCopy: it yields a Packet of adjacent channels.
struct GlobalTile {
  static constexpr bool kCopiesVerbatim = true;
  template <int kChannels>
  using Packet = Words<kChannels / 2>;

  Buffer buffer;
  uint32_t row_bytes;
  uint32_t width;

  FA_DEVICE uint32_t offset(uint32_t row, uint32_t channel) const {
    return channel < width ? row * row_bytes + channel * 2 : kOutOfRange;
  }
  template <int kChannels>
  FA_DEVICE Packet<kChannels> load(uint32_t row, uint32_t channel) const {
    return buffer.load<Packet<kChannels>>(offset(row, channel));
  }
  FA_DEVICE void load_to_lds(uint32_t row, uint32_t channel, LdsBytes wave_address) const {
    buffer.load_to_lds(offset(row, channel), wave_address);
  }
};

// The rows of one (sequence, head) in a 16-bit tensor.
struct Rows {
  const char* data;
  uint32_t row_bytes;
  int count, width;

  FA_DEVICE Rows(const Strided& tensor, int batch, int begin, int head, int count, int width)
      : data(reinterpret_cast<const char*>(tensor.at<uint16_t>(batch, begin, head))),
        row_bytes(tensor.row_stride * 2),
        count(count),
        width(width) {}

  FA_DEVICE const char* at(int row) const { return data + uint64_t{row_bytes} * static_cast<uint32_t>(row); }
  FA_DEVICE void skip(int rows) {
    data = at(rows);
    count -= rows;
  }

  // These two take the rows [first, first + size), for any first >= 0.
  FA_DEVICE uint32_t bytes(int first, int size) const {
    const int live = min_of(count - first, size);
    return ((live - 1) * row_bytes + width * 2) & -live >> 31;  // 0 without rows, and no branch
  }
  FA_DEVICE GlobalTile tile(int first, int size) const {
    return {Buffer(at(first), bytes(first, size)), row_bytes, static_cast<uint32_t>(width)};
  }
};

FA_DEVICE Rows query_rows(const Strided& tensor, const Sequence& sequence, int head, int width) {
  return {tensor, sequence.batch_q, sequence.begin_q, head, sequence.len_q, width};
}

FA_DEVICE Rows key_rows(const Strided& tensor, const Sequence& sequence, int head_k, int width, int count) {
  return {tensor, sequence.batch_k, sequence.begin_k, head_k, count, width};
}

}  // namespace fa::amd
