// Blocks that share a row, a chunk each, exchange their chunks' sums through global memory.
//
// They are neighbours in the grid, so they nearly always run together, but nothing promises that. So a block waits only
// briefly. Then it marks the launch as late, and all go on without waiting, publishing their sums as before. A second
// launch ends at once unless the first was late. Otherwise it finds every sum, and writes the results again.
#pragma once

#include "portable/fused/tiled/tile.cuh"

namespace fa::portable {

class Exchange {
  static constexpr uint64_t kUnset = ~uint64_t{0};  // two NaNs

 public:
  static constexpr int kMostReads = 17;  // of a thread, for one row

  // The sums of every `step`-th chunk of a row, from `first` on.
  struct Readings {
    int first, step, chunks;
    SumPair sums[kMostReads];

    // Calls visit(chunk, sums). Past the last chunk, the sums are zeros. As a loop, clang would not unroll it, and the
    // sums would go to scratch.
    template <int kRead = 0, class Visit>
    FA_FUSED void for_each(Visit visit) {
      if (kRead * step >= chunks) return;
      visit(first + kRead * step, sums[kRead]);
      if constexpr (kRead + 1 < kMostReads) for_each<kRead + 1>(visit);
    }
  };

  bool second_launch = false;

  Exchange(const Tiling& tiling, const Launch& launch) : chunks_(tiling.chunks.value) {
    const size_t bytes = sizeof(uint64_t) * (1 + int64_t{tiling.rows} * chunks_);
    words_ = static_cast<uint64_t*>(launch.workspace->allocate(bytes));
    (void)cudaMemsetAsync(words_, 0xff, bytes, static_cast<cudaStream_t>(launch.stream));
  }

  FA_FUSED bool is_done() const { return second_launch && late_mark() == kUnset; }

  FA_FUSED void publish(int row, int chunk, SumPair sums) const { words_of(row)[chunk] = bit_cast<uint64_t>(sums); }

  // Reads until they have all been published, or the launch is late.
  FA_FUSED Readings collect(const OwnRow& own, int first, int step) const {
    constexpr int kPatience = 256;  // reads, of about a microsecond each
    bool late = second_launch;
#pragma unroll 1
    for (int reads = 0;; ++reads) {
      Readings readings{first, step, chunks_};
      readings.for_each([&](int chunk, SumPair& sums) {
        if (own.present && chunk < chunks_) sums = bit_cast<SumPair, uint64_t>(words_of(own.row)[chunk]);
      });
      if (reads > 0) late = late_mark() != kUnset;
      bool unset = false;
      readings.for_each([&](int, SumPair sums) { unset |= bit_cast<uint64_t>(sums) == kUnset; });
      if (!unset || late) return readings;
      if (reads == kPatience) late_mark() = 0;
    }
  }

 private:
  FA_FUSED volatile uint64_t& late_mark() const { return words_[0]; }
  FA_FUSED volatile uint64_t* words_of(int row) const { return words_ + 1 + int64_t{row} * chunks_; }

  int chunks_;
  uint64_t* words_;  // the late mark, and then (rows, chunks) sums
};

}  // namespace fa::portable
