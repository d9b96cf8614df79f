// How a wave's lanes share each kind of tile, as ck_tile's distributions, and windows that load and store them.
//
// Tiles are made of 32-bit words, so that the compiler never takes a pair of 16-bit values apart. A chunk is four
// words: eight values, and the most that a lane moves at once.
//
// An encoding splits each of a tile's axes into factors. It then says which factors number the lanes, slowest first,
// and which number a lane's registers. A factor is named by its axis and its place there. Axis 0 repeats the data.
#pragma once

#include "amd/rdna/wmma.hpp"

namespace fa::rdna {

constexpr int kChunkWords = 4, kChunkValues = 8;
using Chunk = Words<kChunkWords>;

namespace distribution {

using ck_tile::sequence;
using ck_tile::tile_distribution_encoding;
using ck_tile::tuple;

// A patch of (8 rows, 8 chunks, words). Eight adjacent lanes cover a row's 128 bytes, and each has two adjacent rows.
using Patch = tile_distribution_encoding<sequence<>, tuple<sequence<4, 2>, sequence<8>, sequence<kChunkWords>>,
                                         tuple<sequence<1, 2>>, tuple<sequence<0, 0>>,  // lane: pair of rows, chunk
                                         sequence<1, 3>, sequence<1, 0>>;               // register: row, word

// The same once each lane has transposed its two rows: (4 x 2 chunks, 8 channels, 4 pairs of rows).
using TransposedPatch =
    tile_distribution_encoding<sequence<>, tuple<sequence<4>, sequence<2>, sequence<8>, sequence<4>>,
                               tuple<sequence<4, 1, 2>>, tuple<sequence<0, 0, 0>>,  // lane: pair of rows, chunk
                               sequence<3>, sequence<0>>;                           // register: channel

// WMMA's A operand: (2 x 8 rows, 2 chunks, words). On gfx11 adjacent lanes take rows that lie eight apart.
using OperandAxes = tuple<sequence<2>, sequence<8>, sequence<2>, sequence<kChunkWords>>;
using Operand = std::conditional_t<kGfx11,
                                   tile_distribution_encoding<sequence<2>, OperandAxes, tuple<sequence<0, 2, 1>>,
                                                              tuple<sequence<0, 0, 0>>, sequence<3, 4>, sequence<0, 0>>,
                                   tile_distribution_encoding<sequence<>, OperandAxes, tuple<sequence<3, 1, 2>>,
                                                              tuple<sequence<0, 0, 0>>, sequence<4>, sequence<0>>>;

// kWords of a row that two lanes share, which take runs of kRun in turn. Each of the 16 such pairs has its own view.
template <int kWords, int kRun>
using SharedRow = tile_distribution_encoding<sequence<kWmmaRows>, tuple<sequence<kWords / (2 * kRun), 2, kRun>>,
                                             tuple<sequence<1, 0>>, tuple<sequence<1, 0>>,  // lane: half, view
                                             sequence<1, 1>, sequence<0, 2>>;               // register: run, word

// kWords of a row that every lane holds whole.
template <int kWords>
using WholeRow = tile_distribution_encoding<sequence<kLanes>, tuple<sequence<kWords>>, tuple<sequence<0>>,
                                            tuple<sequence<0>>, sequence<1>, sequence<0>>;

}  // namespace distribution

// A window on one tile of a view, from `origin` on.
template <class Encoding, class View>
FA_DEVICE auto window_on(const View& view, const typename View::TensorIndex& origin = {}) {
  constexpr auto kDistribution = ck_tile::make_static_tile_distribution(Encoding{});
  return ck_tile::make_tile_window(view, kDistribution.get_lengths(), origin, kDistribution);
}

// A window on LDS, with each axis's stride in words.
template <class Encoding, int... kStrides>
FA_DEVICE auto lds_window(int32_t* origin) {
  using namespace ck_tile;
  constexpr auto kLengths = make_static_tile_distribution(Encoding{}).get_lengths();
  return window_on<Encoding>(make_naive_tensor_view<address_space_enum::lds>(
      origin, kLengths, make_tuple(number<kStrides>{}...), number<kChunkWords>{}, number<1>{}));
}

// These move a lane's share of a window, as any type of that size.
template <class Share>
FA_DEVICE Share load_share(const auto& window) {
  return __builtin_bit_cast(Share, ck_tile::load_tile(window).get_thread_buffer());
}
FA_DEVICE void store_share(auto window, const auto& share) {
  auto tile = ck_tile::make_static_distributed_tensor<int32_t>(window.get_tile_distribution());
  tile.get_thread_buffer() = __builtin_bit_cast(std::remove_cvref_t<decltype(tile.get_thread_buffer())>, share);
  ck_tile::store_tile(window, tile);
}

}  // namespace fa::rdna
