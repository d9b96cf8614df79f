// Moves rows that lie anywhere in memory between there and registers, through ck_tile's tile windows.
//
// Packed heads are not evenly spaced, and may be further apart than a buffer's 32-bit offsets reach. So each lane names
// its own row, which it shares with the same lane in the other half of its wave.
#pragma once

#include "amd/common/pack.hpp"
#include "core/schedule/split.h"

namespace fa::amd {

// A window on a lane's row, padded to kWidth channels. Each of a row's lanes has runs of kRun channels: the halves of a
// wave take turns, and within a half's turn kWaves waves do. What lies past `width` reads as zero and is not stored.
template <int kWidth, int kRun, int kWaves, class Element>
FA_DEVICE auto lane_row_window(Element* row, int width) {
  using namespace ck_tile;
  using Lanes = sequence<kWaveSize / 2>;
  using Channels = tuple<sequence<kWidth / (2 * kWaves * kRun), 2, kWaves, kRun>>;
  // The lane gives the half, and the register gives the run and the channel.
  using OfOneWave = tile_distribution_encoding<Lanes, Channels, tuple<sequence<1, 1, 0>>, tuple<sequence<2, 1, 0>>,
                                               sequence<1, 1>, sequence<0, 3>>;
  using OfWaves = tile_distribution_encoding<Lanes, Channels, tuple<sequence<1>, sequence<1, 0>>,
                                             tuple<sequence<2>, sequence<1, 0>>, sequence<1, 1>, sequence<0, 3>>;

  constexpr int kVector = min_of<int>(kRun, 16 / sizeof(Element));
  const auto view = make_naive_tensor_view<address_space_enum::generic>(
      row, make_tuple(kWidth), make_tuple(number<1>{}), number<kVector>{}, number<1>{});
  const auto axes = make_tuple(sequence<0>{});
  int origin = 0;
  refresh(origin);  // or the compiler would keep one window's coordinates for the next, through a main loop
  return make_tile_window(
      transform_tensor_view(view, make_tuple(make_right_pad_transform(width, kWidth - width)), axes, axes),
      make_tuple(number<kWidth>{}), {origin},
      make_static_tile_distribution(std::conditional_t<kWaves == 1, OfOneWave, OfWaves>{}));
}

// Loads 16-bit channels, in runs of eight.
template <int kCount>
FA_DEVICE void load_lane_row(Words<4> (&runs)[kCount], const uint16_t* row, int width) {
  const auto tile = ck_tile::load_tile(lane_row_window<kCount * 16, 8, 1>((ck_tile::fp16_t*)row, width));
  unrolled<kCount>([&](auto index) FA_LAMBDA {
    using Eight = Vector<ck_tile::fp16_t, 8>;
    runs[index] =
        __builtin_bit_cast(Words<4>, tile.get_thread_buffer().template get_as<Eight>(ck_tile::number<index()>{}));
  });
}

// Stores a row of P V: whole, or as a part for the merge. sum(i) is the i-th of the channels that this lane holds.
template <DType kDType, int kWidth, int kRun, int kWaves = 1>
FA_DEVICE void store_lane_row(const RowTarget& target, int width, auto sum) {
  constexpr int kCount = kWidth / (2 * kWaves);
  const auto store = [&]<class Element>(Element* row, auto word) FA_LAMBDA {
    auto window = lane_row_window<kWidth, kRun, kWaves>(row, width);
    auto tile = ck_tile::make_static_distributed_tensor<Element>(window.get_tile_distribution());
    using Word = Vector<Element, 4 / sizeof(Element)>;
    unrolled<kCount * sizeof(Element) / 4>([&](auto index) FA_LAMBDA {
      tile.get_thread_buffer().template set_as<Word>(ck_tile::number<index()>{}, __builtin_bit_cast(Word, word(index)));
    });
    ck_tile::store_tile(window, tile);
  };
  if (uniform(static_cast<int>(target.partial))) {
    store(static_cast<float*>(target.data), sum);
  } else {
    store(static_cast<ck_tile::fp16_t*>(target.data), [&](int pair) FA_LAMBDA {
      return pack<kDType>(sum(2 * pair) * target.scale, sum(2 * pair + 1) * target.scale);
    });
  }
}

}  // namespace fa::amd
