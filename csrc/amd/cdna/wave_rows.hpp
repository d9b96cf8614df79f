// Moves a wave's own 32 rows of 16-bit elements between global memory and registers, through ck_tile's tile windows.
#pragma once

#include "amd/cdna/lds_tile.hpp"
#include "amd/common/buffer.hpp"

namespace fa::cdna {

// A window on rows [first, first + 32), padded to kWidth channels. A lane has row lane_column(), and the two halves of
// the wave take runs of kRun channels in turn. What lies past the rows' count or width reads as zero and is not stored.
template <int kWidth, int kRun>
FA_DEVICE auto wave_window(const Rows& rows, int first) {
  using namespace ck_tile;
  using RowLengths = sequence<kMfmaRows>;
  using ChannelLengths = sequence<kWidth / (2 * kRun), 2, kRun>;
  using Distribution = tile_distribution_encoding<sequence<>, tuple<RowLengths, ChannelLengths>, tuple<sequence<2, 1>>,
                                                  tuple<sequence<1, 0>>,            // lane: half, row
                                                  sequence<2, 2>, sequence<0, 2>>;  // register: run, channel

  // A view has 32-bit offsets, so it begins at the first row. It cannot be empty, but its padding may hide all of it.
  const int live = scalar(clamp_to(rows.count - first, 0, kMfmaRows));
  const auto view = make_naive_tensor_view<address_space_enum::global>(
      (fp16_t*)rows.at(first), make_tuple(max_of(live, 1), rows.width), make_tuple(index_t(rows.row_bytes / 2), 1),
      number<8>{}, number<1>{});
  const auto axes = make_tuple(sequence<0>{}, sequence<1>{});
  const auto padding = make_tuple(make_right_pad_transform(live, kMfmaRows - live),
                                  make_right_pad_transform(rows.width, kWidth - rows.width));
  int origin = 0;
  refresh(origin);  // or the compiler would keep one window's coordinates for the next, through a main loop
  return make_tile_window(transform_tensor_view(view, padding, axes, axes),
                          make_tuple(number<kMfmaRows>{}, number<kWidth>{}), {0, origin},
                          make_static_tile_distribution(Distribution{}));
}

// Loads the rows as the B operands of a GEMM that sums over their channels.
template <int kCount>
FA_DEVICE void load_wave_rows(Fragment (&fragments)[kCount], const Rows& rows, int first) {
  const auto tile = ck_tile::load_tile(wave_window<kCount * kMfmaDepth, 8>(rows, first));
  unrolled<kCount>([&](auto index) FA_LAMBDA {
    using Eight = Vector<ck_tile::fp16_t, 8>;
    fragments[index] =
        __builtin_bit_cast(Fragment, tile.get_thread_buffer().template get_as<Eight>(ck_tile::number<index()>{}));
  });
}

// Scales, rounds and stores the results of GEMMs whose A operands came from an MnMajorTile. An `idle` row, which has
// met no row of the other side, is zero even if its neighbours saw a NaN.
template <DType kDType, int kTiles>
FA_DEVICE void store_wave_rows(const Accumulator (&sums)[kTiles], float factor, bool idle, const Rows& rows,
                               int first) {
  auto window = wave_window<kTiles * kMfmaRows, 16>(rows, first);
  auto tile = ck_tile::make_static_distributed_tensor<ck_tile::fp16_t>(window.get_tile_distribution());
  unrolled<2 * kTiles>([&](auto index) FA_LAMBDA {
    using Eight = Vector<ck_tile::fp16_t, 8>;
    const Words<4> packed = pack_channels<kDType>(sums[index / 2], index % 2, factor);
    tile.get_thread_buffer().template set_as<Eight>(ck_tile::number<index()>{},
                                                    __builtin_bit_cast(Eight, idle ? Words<4>{} : packed));
  });
  ck_tile::store_tile(window, tile);
}

}  // namespace fa::cdna
