// Blocks that share a row, a chunk each, exchange their chunks' pieces through global memory.
#pragma once

#include "portable/fused/tiled/tile.cuh"

namespace fa::portable {

template <class Piece>
class Exchange {
  static constexpr int kWords = sizeof(Piece) / 4;

 public:
  // A piece that may not have been published yet.
  struct Reading {
    uint32_t words[kWords];

    FA_FUSED bool known() const {
      bool known = true;
      FA_EACH (i, kWords) known &= words[i] != ~0u;  // a NaN, with which they start
      return known;
    }
  };

  Exchange(const Tiling& tiling, const Launch& launch) : chunks_(tiling.chunks.value) {
    if (chunks_ == 1) return;
    const size_t bytes = sizeof(Piece) * tiling.rows * chunks_;
    words_ = static_cast<uint32_t*>(launch.workspace->allocate(bytes));
    (void)cudaMemsetAsync(words_, 0xff, bytes, static_cast<cudaStream_t>(launch.stream));
  }

  FA_FUSED void publish(int row, int chunk, const Piece& piece) const {
    FA_EACH (i, kWords) words_of(row, chunk)[i] = bit_cast<Reading>(piece).words[i];
  }

  FA_FUSED Reading read(int row, int chunk) const {
    Reading reading = bit_cast<Reading>(Piece{});
    if (chunk < chunks_)
      FA_EACH (i, kWords) reading.words[i] = words_of(row, chunk)[i];
    return reading;
  }

  // Merges every `step`-th chunk's piece, from one that has been read already. False if one does not come soon.
  FA_FUSED bool collect(int row, int chunk, int step, Reading reading, Piece& total) const {
    constexpr int kPatience = 64;  // reads, of about a microsecond each
#pragma unroll 1
    for (int reads = 0;; reading = read(row, chunk)) {
      if (!reading.known() && ++reads < kPatience) continue;
      total.merge(bit_cast<Piece>(reading));
      if (!reading.known() || (chunk += step) >= chunks_) return reading.known();
    }
  }

 private:
  FA_FUSED volatile uint32_t* words_of(int row, int chunk) const {
    return words_ + (int64_t{row} * chunks_ + chunk) * kWords;
  }

  int chunks_;
  uint32_t* words_ = nullptr;  // (rows, chunks) pieces
};

}  // namespace fa::portable
