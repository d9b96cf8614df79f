// Shares a wide head among waves, none of which has the registers for all of its channels.
//
// kSlices waves own the same 16 rows, and each holds a slice of their channels. A GEMM that sums over the channels then
// leaves each wave with part of every sum, and the waves add their parts through LDS. No GEMM is computed twice.
#pragma once

#include "amd/rdna/wmma.hpp"

namespace fa::rdna {

// For a block that owns kRows rows.
template <int kRows, int kSlices>
struct Slices {
  static constexpr int kWaves = kRows / kWmmaRows * kSlices, kThreads = kWaves * kLanes;

  // This wave's slice, and the first of its rows in the block.
  FA_DEVICE static int slice() { return wave_of_lane() % kSlices; }
  FA_DEVICE static int first_row() { return static_cast<uint32_t>(wave_index()) / kSlices * kWmmaRows; }

  // In LDS. All of a block's waves call add_up() or skip() together, and pass a barrier before they do so again.
  template <int kCount>
  class Exchange {
    using Quad = Vector<float, 4>;

   public:
    template <int... kSizes>
    FA_DEVICE void add_up(Accumulator (&... groups)[kSizes]) {
      if constexpr (kSlices > 1) {
        int written = 0, read = 0;
        (unrolled<kSizes>([&](int tile) FA_LAMBDA { write(groups[tile], written++); }), ...);
        lds_barrier();
        (unrolled<kSizes>([&](int tile) FA_LAMBDA { add_others(groups[tile], read++); }), ...);
      }
    }
    FA_DEVICE void skip() const {
      if constexpr (kSlices > 1) lds_barrier();
    }

   private:
    FA_DEVICE Quad& part(int of_slice, int quad) {
      return parts_[wave_of_lane() - slice() + of_slice][quad][lane_index()];
    }

    FA_DEVICE void write(const Accumulator& sum, int index) {
      part(slice(), 2 * index) = sum.lo;
      part(slice(), 2 * index + 1) = sum.hi;
    }
    // Every slice adds in the same order, and so gets the same bits.
    FA_DEVICE void add_others(Accumulator& sum, int index) {
      const auto of = [&](int other) FA_LAMBDA {
        return __builtin_shufflevector(part(other, 2 * index), part(other, 2 * index + 1), 0, 1, 2, 3, 4, 5, 6, 7);
      };
      if constexpr (kSlices == 2) {
        sum += of(slice() ^ 1);
      } else {
        sum = of(0);
        unrolled<kSlices - 1>([&](int other) FA_LAMBDA {
          sum += of(other + 1);
          pin_value(sum);  // or all the parts would be in registers at once
          pin_memory();
        });
      }
    }

    Quad parts_[kSlices > 1 ? kWaves : 1][kSlices > 1 ? 2 * kCount : 1][kSlices > 1 ? kLanes : 1];
  };
};

}  // namespace fa::rdna
