// Moves the row that a lane owns between global memory and registers. Each lane has a view of its own, with a 64-bit
// address, so a wave's rows may belong to different heads.
#pragma once

#include "amd/rdna/windows.hpp"
#include "core/problem.h"

namespace fa::rdna {

// Some of a row's channels. Those past `width` read as zeros and are not stored; a row that does not exist has none.
struct OwnRow {
  void* data;
  int width;
  int first_channel;

  // A window on the 16 channels of one WMMA.
  template <class Encoding, int kInWord>
  FA_DEVICE auto window(int tile) const {
    using namespace ck_tile;
    const int words = width / kInWord;
    int origin = first_channel;
    refresh(origin);  // or the compiler would keep one window's coordinates for the next, through a main loop
    const auto view = make_naive_tensor_view_packed<address_space_enum::generic>(
        static_cast<int32_t*>(data), make_tuple(words), number<kChunkWords>{});
    const auto axis = make_tuple(sequence<0>{});
    const auto padding = make_tuple(make_right_pad_transform(words, kMaxLength));
    return window_on<Encoding>(transform_tensor_view(view, padding, axis, axis),
                               {(origin + tile * kWmmaRows) >> kInWord / 2});
  }

  // As the B operands of a GEMM that sums over the channels.
  template <int kCount>
  FA_DEVICE void load(Fragment (&fragments)[kCount]) const {
    using Encoding =
        std::conditional_t<kGfx11, distribution::WholeRow<kWmmaRows / 2>, distribution::SharedRow<kWmmaRows / 2, 4>>;
    unrolled<kCount>([&](int tile) FA_LAMBDA { fragments[tile] = load_share<Fragment>(window<Encoding, 2>(tile)); });
  }

  // Scales, rounds and stores a GEMM's sums. An `idle` row, which has met no row of the other side, is zero even if
  // its neighbours saw a NaN.
  template <DType kDType, int kCount>
  FA_DEVICE void store(const Accumulator (&sums)[kCount], float factor, bool idle) const {
    constexpr int kInWord = 4 / element_bytes(kDType), kWords = kAccumulatorSize / kInWord;
    unrolled<kCount>([&](int tile) FA_LAMBDA {
      const Accumulator values = idle ? Accumulator{} : sums[tile] * factor;
      Words<kWords> words;
      unrolled<kWords>([&](int word) FA_LAMBDA {
        if constexpr (kDType == DType::kFp32) {
          words[word] = bit_cast<uint32_t, float>(values[word]);
        } else {
          words[word] = pack<kDType>(values[2 * word], values[2 * word + 1]);
        }
      });
      store_share(window<distribution::SharedRow<2 * kWords, kWords>, kInWord>(tile), words);
    });
  }
};

// Waits for a loaded row. A wait that was left to the main loop would be repeated there, and stall its own loads.
template <int kCount>
FA_DEVICE void await(const Fragment (&fragments)[kCount]) {
  unrolled<kCount>([&](int tile) FA_LAMBDA { pin_value(fragments[tile]); });
}

}  // namespace fa::rdna
