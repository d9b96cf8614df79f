// Streams keys or values out of pages whose size is a multiple of 16, at the cost of dense rows.
//
// A wave loads its share of a tile from one group of 16 keys, which lies in one page and so needs one buffer
// descriptor. Each lane works out the descriptor of one tile, so that a wave goes through the block table once in
// kWaveSize tiles.
#pragma once

#include "amd/common/key_stream.hpp"

namespace fa::amd {

constexpr int kGroupKeys = 16;

// A group of keys, as a source for the rows of a tile that it holds. Rows past the keys read as zeros.
template <bool kFp8>
struct GroupTile {
  static constexpr bool kCopiesVerbatim = !kFp8;
  static constexpr int kElementBytes = PagedRows<kFp8>::kElementBytes;
  template <int kChannels>
  using Packet = typename GatheredTile<kFp8>::template Packet<kChannels>;

  Buffer buffer;
  uint32_t row_bytes, width;

  FA_DEVICE GroupTile for_row(uint32_t) const { return *this; }
  template <int kChannels>
  FA_DEVICE Packet<kChannels> load(uint32_t row, uint32_t channel) const {
    return buffer.load<Packet<kChannels>>(offset(row, channel));
  }
  FA_DEVICE void load_to_lds(uint32_t row, uint32_t channel, LdsBytes wave_address) const {
    buffer.load_to_lds(offset(row, channel), wave_address);
  }

 private:
  FA_DEVICE uint32_t offset(uint32_t row, uint32_t channel) const {
    return channel < width ? row % kGroupKeys * row_bytes + channel * kElementBytes : kOutOfRange;
  }
};

// The groups from `first_key` on, kStride keys apart. One that lies outside `keys` is not read.
template <bool kFp8, int kStride>
class PageStream {
 public:
  using Source = GroupTile<kFp8>;

  FA_DEVICE PageStream(const PageTable& table, const Sequence& sequence, Interval keys, int first_key,
                       const Strided& tensor, int head, int width)
      : table_(table),
        rows_(tensor, head),
        width_(width),
        positions_{sequence.begin_k + keys.begin / kGroupKeys * kGroupKeys, sequence.begin_k + keys.end},
        position_(sequence.begin_k + first_key + lane_index() * kStride),
        page_(look_up().batch) {
    describe();
  }

  FA_DEVICE Source next() {
    if (__builtin_expect(lane_ == kWaveSize, false)) describe();
    const Words<2> address{in_lane(address_.x, lane_), in_lane(address_.y, lane_)};
    const Buffer buffer(__builtin_bit_cast(const void*, address), in_lane(bytes_, lane_));
    ++lane_;
    return {buffer, rows_.row_bytes, width_};
  }

 private:
  FA_DEVICE KeyPlace look_up() const {
    return table_.look_up(clamp_to(position_, positions_.begin, positions_.end - 1));
  }

  // Describes the next kWaveSize groups, and requests the page numbers of those after them.
  FA_DEVICE void describe() {
    const int live = positions_.contains(position_) ? min_of(positions_.end - position_, kGroupKeys) : 0;
    address_ = rows_.address(table_.bounded({page_, look_up().row}));
    bytes_ = live ? (live - 1) * rows_.row_bytes + width_ * Source::kElementBytes : 0;
    // The old page number must be dead before the next is loaded, or copying the new one would wait for its load.
    pin_value(address_);
    pin_order();
    position_ += kWaveSize * kStride;
    page_ = look_up().batch;
    lane_ = 0;
  }

  PageTable table_;
  PagedRows<kFp8> rows_;
  uint32_t width_;
  Interval positions_;
  int position_, page_;  // of the group that this lane describes next
  Words<2> address_;
  uint32_t bytes_;
  int lane_;
};

}  // namespace fa::amd
