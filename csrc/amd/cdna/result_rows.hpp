// Stores a wave's 32 rows of results in fp16, bf16 or fp32, chosen at run time.
#pragma once

#include "amd/cdna/byte_rows.hpp"
#include "amd/cdna/mfma.hpp"

namespace fa::cdna {

// A lane stores to row lane_column(). Rows past the count and channels past the width are left alone.
class ResultRows {
 public:
  // The tensor's rows from `first_row` on, of which `count` exist; it may be negative or more than 32.
  FA_DEVICE ResultRows(const Strided& tensor, DType dtype, int batch, int first_row, int head, int count, int width)
      : dtype_(dtype) {
    const uint32_t size = dtype == DType::kFp32 ? 4 : 2;
    const uint8_t* data = static_cast<const uint8_t*>(tensor.data) + tensor.offset(batch, first_row, head) * size;
    // A tensor of one row may have a stride of 0, with which the range check would not stop the other rows' lanes.
    const uint32_t stride = max_of<uint32_t>(tensor.row_stride, width) * size;
    tile_ = ByteRows{data, stride, width * size, count}.tile(0, kMfmaRows);
    // After a divergent branch the compiler may lose sight of this, and would put a loop round each store.
    unrolled<3>([&](int word) FA_LAMBDA { tile_.buffer.descriptor[word] = uniform(tile_.buffer.descriptor[word]); });
  }

  // Element e of tiles[t] is channel first_channel + 32 * t + 16 * lane_half() + e, as a PackColumnTile's GEMM has it.
  template <int kTiles>
  FA_DEVICE void store(const Accumulator (&tiles)[kTiles], int first_channel = 0) const {
    if (dtype_ == DType::kFp32) {
      store_as<DType::kFp32>(tiles, first_channel);
    } else if (dtype_ == DType::kFp16) {
      store_as<DType::kFp16>(tiles, first_channel);
    } else {
      store_as<DType::kBf16>(tiles, first_channel);
    }
  }

 private:
  template <DType kDType, int kTiles>
  FA_DEVICE void store_as(const Accumulator (&tiles)[kTiles], int first_channel) const {
    constexpr int kSize = element_bytes(kDType), kAtOnce = 16 / kSize;
    unrolled<kTiles * kAccumulatorSize / kAtOnce>([&](int index) FA_LAMBDA {
      const int tile = index * kAtOnce / kAccumulatorSize, element = index * kAtOnce % kAccumulatorSize;
      Words<4> words;
      unrolled<4>([&](int word) FA_LAMBDA {
        if constexpr (kDType == DType::kFp32) {
          words[word] = bit_cast<uint32_t, float>(tiles[tile][element + word]);
        } else {
          words[word] = pack<kDType>(tiles[tile][element + 2 * word], tiles[tile][element + 2 * word + 1]);
        }
      });
      const uint32_t channel = first_channel + 32 * tile + 16 * lane_half() + element;
      tile_.buffer.store(tile_.offset(lane_column(), channel * kSize), words);
    });
  }

  DType dtype_;
  GlobalByteTile tile_;
};

}  // namespace fa::cdna
