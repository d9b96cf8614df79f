// Streams the keys or values of one (sequence, KV head) out of pages, giving a TileCopy source for each tile in turn.
//
// No stream reads a row past the keys that it serves, so whatever lies there cannot reach a result.
#pragma once

#include "amd/common/buffer.hpp"
#include "amd/common/fp8.hpp"
#include "amd/common/row_cursor.hpp"

namespace fa::amd {

// The page size, prepared on the host for quick division. Without a table, one page holds everything.
inline ck_tile::mdiv page_divisor(const Geometry& geometry) {
  return ck_tile::mdiv(geometry.block_table ? geometry.page_size : kMaxLength);
}

// One row for each lane, anywhere in memory. Channels past the width repeat the first ones, where K meets zeros of Q,
// and V gives results that nobody stores.
template <bool kFp8>
struct GatheredTile {
  static constexpr bool kCopiesVerbatim = false;
  template <int kChannels>
  using Packet = std::conditional_t<kFp8, Fp8Packet<kChannels>, Words<kChannels / 2>>;

  Words<2> address;
  uint32_t width;

  // A stream's source has row i in lane i. This brings each lane the row that it is to load.
  FA_DEVICE GatheredTile for_row(uint32_t row) const {
    return {{from_lane(address.x, row), from_lane(address.y, row)}, width};
  }
  template <int kChannels>
  FA_DEVICE Packet<kChannels> load(uint32_t /*row*/, uint32_t channel) const {
    using Global = const __attribute__((address_space(1))) Packet<kChannels>;
    const uint32_t offset = channel < width ? channel * (kFp8 ? 1 : 2) : 0;
    return *reinterpret_cast<Global*>(__builtin_bit_cast(uint64_t, address) + offset);
  }
};

// One sequence's row of the block table. This is locate_key() in two halves, so that page numbers can be loaded ahead.
class PageTable {
 public:
  FA_DEVICE PageTable(const Problem& problem, const ck_tile::mdiv& page_size, const Sequence& sequence)
      : page_size_(page_size) {
    const Geometry& geometry = problem.geometry;
    if (geometry.block_table) {
      pages_ = geometry.block_table + sequence.index * geometry.block_table_stride;
      first_page_ = 0;
      last_page_ = geometry.entries_k - 1;
    } else {
      // Any readable word will do for the number of the only page, since it is clamped.
      pages_ = static_cast<const int32_t*>(problem.v.data);
      first_page_ = last_page_ = sequence.batch_k;
    }
  }

  FA_DEVICE KeyPlace look_up(uint32_t position) const {
    uint32_t column, row;
    page_size_.divmod(position, column, row);
    return {pages_[column], static_cast<int>(row)};
  }
  FA_DEVICE KeyPlace bounded(KeyPlace place) const {
    return {clamp_to(place.batch, first_page_, last_page_), place.row};
  }

 private:
  ck_tile::mdiv page_size_;
  const int32_t* pages_;
  int first_page_, last_page_;
};

// One head's rows in a pool of pages.
template <bool kFp8>
struct PagedRows {
  static constexpr int kElementBytes = kFp8 ? 1 : 2;

  uint64_t base, page_bytes;
  uint32_t row_bytes;

  FA_DEVICE PagedRows(const Strided& tensor, int head)
      : base(reinterpret_cast<uint64_t>(tensor.data) + tensor.offset(0, 0, head) * kElementBytes),
        page_bytes(tensor.batch_stride * kElementBytes),
        row_bytes(tensor.row_stride * kElementBytes) {}

  FA_DEVICE Words<2> address(KeyPlace place) const {
    const uint32_t page = place.batch, row = place.row;
    // In two halves, the product with the page's size takes fewer moves.
    const Words<2> size = __builtin_bit_cast(Words<2>, page_bytes);
    Words<2> address = __builtin_bit_cast(Words<2>, base + uint64_t{page} * size.x + uint64_t{row} * row_bytes);
    address.y += page * size.y;
    return address;
  }
};

// Finds the keys of each tile, one for each lane, in pages of any size or in none. A lane outside `keys` repeats the
// nearest one inside, and the mask hides it. Page numbers are loaded a tile ahead.
// With kInAgprs they wait in CDNA's accumulation registers, from which the compiler might otherwise fetch them early.
template <class Walk, bool kInAgprs = false>
class KeyCursor {
 public:
  FA_DEVICE KeyCursor(const Problem& problem, const ck_tile::mdiv& page_size, const Sequence& sequence, Interval keys,
                      const RowCursor<Walk>& cursor)
      : lowest_(sequence.begin_k + keys.begin),
        highest_(sequence.begin_k + keys.end - 1),
        position_(cursor.shifted(sequence.begin_k)),
        table_(problem, page_size, sequence) {
    look_up();
  }

  FA_DEVICE KeyPlace next() {
    if constexpr (kInAgprs) asm volatile("" : "+a"(place_.batch));
    const KeyPlace place = table_.bounded(place_);
    // The old page number must be dead before the next is loaded, or copying the new one would wait for its load.
    pin_value(place.batch);
    pin_order();
    position_.advance();
    look_up();
    return place;
  }

 private:
  FA_DEVICE void look_up() {
    place_ = table_.look_up(clamp_to<int>(position_.row() + lane_index(), lowest_, highest_));
    pin_order();
  }

  int lowest_, highest_;
  RowCursor<Walk> position_;
  PageTable table_;
  KeyPlace place_;  // of this lane's key in the next tile
};

// The rows of any type that a cursor's next() finds.
template <bool kFp8, class Cursor>
class GatherStream {
 public:
  using Source = GatheredTile<kFp8>;

  FA_DEVICE GatherStream(const Cursor& cursor, const Strided& tensor, int head, int width)
      : cursor_(cursor), rows_(tensor, head), width_(width) {}

  FA_DEVICE Source next() { return {rows_.address(cursor_.next()), width_}; }

 private:
  Cursor cursor_;
  PagedRows<kFp8> rows_;
  uint32_t width_;
};

}  // namespace fa::amd
