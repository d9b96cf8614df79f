// Merges the four waves' softmax states and their O through LDS, and stores the result or the block's part of it.
#pragma once

#include "amd/cdna/decode/mainloop.hpp"

namespace fa::cdna {

// A lane holds four runs of four channels in each tile of O. Wave i adds up run i of all the waves.
template <class Traits>
FA_DEVICE void DecodeWave<Traits>::epilogue(const Split& split, LdsBytes lds) const {
  using Run = Vector<float, 4>;
  const auto address = [&](int wave, int run) FA_LAMBDA {
    return lds + wave * Traits::kPatchBytes + (run * kWaveSize + lane_index()) * 16;
  };
  const int wave = wave_index();

  // Each wave's rescale factor, and the row's sum.
  lds_write(address(wave, 0), Run{softmax_.row_offset(), softmax_.row_sum()});
  lds_barrier();
  Run states[kDecodeWaves];
  float offset = -kInfinity, sum = 0.f, rescale[kDecodeWaves];
  unrolled<kDecodeWaves>([&](int other) FA_LAMBDA {
    states[other] = lds_read<Run>(address(other, 0));
    offset = __builtin_fmaxf(offset, states[other].x);
  });
  unrolled<kDecodeWaves>([&](int other) FA_LAMBDA {
    rescale[other] = fast_exp2(states[other].x - offset_for(offset));
    sum += rescale[other] * states[other].y;
  });

  // O, a tile at a time.
  Run totals[kOutTiles] = {};
  unrolled<kOutTiles>([&](int tile) FA_LAMBDA {
    lds_barrier();
    unrolled<4>([&](int run) FA_LAMBDA {
      const auto channel = [&](int index) FA_LAMBDA { return out_[tile][element_of_channel(4 * run + index)]; };
      lds_write(address(wave, run), Run{channel(0), channel(1), channel(2), channel(3)});
    });
    lds_barrier();
    unrolled<kDecodeWaves>([&](int other) FA_LAMBDA {
      // Channel by channel, since gfx950 executes one form of the packed multiply-add wrongly.
      const Run run = lds_read<Run>(address(other, wave));
      unrolled<4>([&](int index) FA_LAMBDA { totals[tile][index] += rescale[other] * run[index]; });
    });
  });
  lds_barrier();

  // Where V is transposed as it is written, the runs of two tiles are adjacent: see TransposingCopy.
  constexpr int kRun = Traits::Values::kTransposedOnWrite ? 8 : 4;
  const bool live = lane_column() < static_cast<uint32_t>(segment_.rows);
  const RowTarget target = finish_row(problem_, split, segment_, row_, offset, sum, live && thread_index() < kMfmaRows);
  // A row without keys is zero even if its neighbours saw a NaN.
  store_lane_row<kDType, Traits::kHeadDimV, kRun, kDecodeWaves>(
      target, live ? problem_.head_dim_v : 0,
      [&](int index) FA_LAMBDA { return sum == 0.f ? 0.f : totals[index / 4][index % 4]; });
}

}  // namespace fa::cdna
