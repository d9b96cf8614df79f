// A thread's view of its block's tile (tiling.h).
//
// Threads have two jobs. Each works on its own packs, and the first ones also work on a row each. Pieces of a row's
// sums go from the packs to the row's thread, and values that it works out go back, both through shared memory.
#pragma once

#include "portable/fused/read_ahead.cuh"
#include "portable/fused/tiled/tiling.h"

namespace fa::portable {

// A Piece is a few floats, with merge(other). By default it is neutral.
template <int kPasses, class RowValues, class Piece>
class Tile {
 public:
  using Packs = Word128[kPasses];

  const Tiling& tiling;

  // Shared memory has RowValues[row], with one to spare for idle threads, and then Piece[row][lane].
  static int shared_bytes(const Tiling& tiling) {
    return (tiling.tile_rows + 4) * sizeof(RowValues) + kPasses * tiling.threads * sizeof(Piece);
  }

  FA_FUSED Tile(const Tiling& tiling, int number, int chunk = 0) : tiling(tiling) { place(number, chunk); }

  FA_FUSED void place(int number, int chunk) {
    const int lanes = tiling.lanes.value, thread = recomputed<int>(threadIdx.x);
    thread_ = thread, team_ = min_of(tiling.lanes.quotient(thread), tiling.pass_rows.value);
    first_row_ = tiling.first_row(number);
    const int row = first_row_ + team_, lane = thread - team_ * lanes;
    slot_ = Slot::of(chunk * lanes + lane, phase_of(team_), busy() ? tiling.width : kNoWidth);
    offset_ = int64_t{row} * (2 * tiling.width) + 2 * slot_.column;
    rows_left_ = slot_.present() ? tiling.rows - row : 0;
    FA_EACH (i, 4) {
      const uint32_t pair = slot_.live() >> 2 * i;
      live_bits_[i] = (pair & 1) * 0xffff + (pair & 2) * 0x7fff8000;
    }
  }

  // To the block's next tile, or with -1 its previous one. What follows from the thread's place is worked out again,
  // since there are no registers to keep it.
  FA_FUSED void move(int turns) {
    const int rows = turns * tiling.tiles * tiling.tile_rows;
    first_row_ += rows, offset_ += int64_t{rows} * (2 * tiling.width);
    rows_left_ -= slot_.present() ? rows : 0;
    thread_ = recomputed(thread_), slot_.column = recomputed(slot_.column);
  }
  FA_FUSED bool has_rows() const { return first_row_ < tiling.rows; }

  // The thread's packs.

  FA_FUSED const Slot& slot() const { return slot_; }
  FA_FUSED int phase_of(int team) const { return static_cast<uint32_t>(first_row_ + team) * tiling.width % kPack; }

  FA_FUSED void load(const Matrix& matrix, Packs& words) const {
    FA_EACH (pass, kPasses) words[pass] = present(pass) ? *address(matrix, pass) : Word128{};
#if defined(__CUDA_ARCH__)
    __syncwarp();  // The assembler would otherwise start the last load only after the first has come.
#endif
  }
  FA_FUSED uint32_t load_first_of_row(const Matrix& matrix, int pass) const {
    return present(pass) ? reinterpret_cast<const uint16_t*>(address(matrix, pass))[-slot_.column] : 0;
  }

  // For a block that takes several tiles, two ways to start on the next. The second takes kPasses words from `first`
  // on.
  FA_FUSED void prefetch_next(const Matrix& matrix) const {
    if ((next_pass() + kPasses) * tiling.pass_step > rows_left_) return;
    FA_EACH (pass, kPasses) prefetch(address(matrix, next_pass() + pass));
  }
  FA_FUSED void read_next_ahead(const Matrix& matrix, const ReadAhead& ahead, int first) const {
    const char* next = reinterpret_cast<const char*>(address(matrix, next_pass()));
    FA_EACH (pass, kPasses)
      ahead.start_or_zero(first + pass, next + pass * tiling.pass_bytes, present(next_pass() + pass));
  }

  // It is laid out as Norm::weight is.
  FA_FUSED Load load_parameter(const Matrix& parameter) const {
    return {parameter[(first_row_ + team_) & (kPack - 1)], slot_};
  }

  // `filler` is two equal 16-bit values, for the elements outside the row.
  FA_FUSED Word128 filled(Word128 word, uint32_t filler = 0) const {
    FA_EACH (i, 4) word.part[i] = filled(word.part[i], i, filler);
    return word;
  }

  // The whole warp calls this, to store pack_of(pass). Written apart, a row's end and the next one's start would take
  // several small stores, and those set the pace. So where both are in one warp, the end's thread stores the two as
  // one.
  template <DType kDType, bool kJoins = true, class PackOf>
  FA_FUSED void store(const Matrix& matrix, PackOf pack_of) const {
    const int lane = thread_ % kWarp, lanes = tiling.lanes.value;
    const int to_start = (team_ + 1) * lanes - thread_;
    const int from_end = lanes - (phase_of(team_ - 1) + tiling.width - 1) / kPack;  // A row may have a spare lane.
    const bool joins = kJoins && team_ + 1 < tiling.pass_rows.value && slot_.column > 0 && lane + to_start < kWarp;
    const int own_rows = kJoins && team_ > 0 && slot_.column < 0 && lane >= from_end ? 0 : rows_left_;
    const int whole_rows = slot_.whole() ? own_rows : joins ? own_rows - 1 : 0;
    FA_EACH (pass, kPasses) {
      Word128 word = narrow_pack<kDType>(pack_of(pass));
      FA_EACH (i, kJoins ? 4 : 0) word.part[i] = filled(word.part[i], i, from_lane(word.part[i], lane + to_start));
      if (pass * tiling.pass_step < whole_rows) {
        *address(matrix, pass) = word;
      } else if (pass * tiling.pass_step < own_rows) {
        store_part(reinterpret_cast<char*>(address(matrix, pass)), recomputed(slot_.live()), word);
      }
    }
  }

  FA_FUSED void put(int pass, const Piece& piece) const {
    if (busy()) pieces()[pass * tiling.pass_rows.value * tiling.lanes.value + thread_] = piece;
  }
  FA_FUSED RowValues values(int pass) const { return row_values()[pass * tiling.pass_rows.value + team_]; }

  // The thread's row, which it shares with a few neighbours.

  FA_FUSED int row_lanes() const { return 1 << tiling.row_lanes_log2; }
  FA_FUSED int row_lane() const { return thread_ & (row_lanes() - 1); }
  FA_FUSED int own_row() const {
    return first_row_ + own_place() +
           tiling.pass_rows.quotient(own_place()) * (tiling.pass_step - tiling.pass_rows.value);
  }
  FA_FUSED bool has_place() const { return own_place() < tiling.tile_rows; }
  FA_FUSED bool has_row() const { return has_place() && own_row() < tiling.rows; }
  FA_FUSED bool leads_row() const { return has_row() && row_lane() == 0; }

  // The whole block calls these three. The first merges what has been put, for the row's leader.
  FA_FUSED Piece merge_pieces() const {
    __syncthreads();
    Piece total;
    if (has_row()) {
      const Piece* piece = pieces() + own_place() * tiling.lanes.value;
      total = piece[row_lane()];
#pragma unroll 1
      for (int lane = row_lane() + row_lanes(); lane < tiling.lanes.value; lane += row_lanes())
        total.merge(piece[lane]);
    }
    return merge_lanes(total);
  }

  FA_FUSED Piece merge_lanes(Piece total) const {
    if (thread_ / kWarp * kWarp >> tiling.row_lanes_log2 >= tiling.tile_rows) return total;
#pragma unroll 1
    for (int distance = row_lanes() / 2; distance > 0; distance /= 2) {
      auto floats = bit_cast<Floats<Piece>>(total);
      for (float& value : floats.values) value = from_lane_xor(value, distance);
      total.merge(bit_cast<Piece>(floats));
    }
    return total;
  }

  // Calls find(row) in each row's leader, and leaves the result for values().
  template <class Find>
  FA_FUSED void share(Find find) const {
    if (has_place() && row_lane() == 0) row_values()[own_place()] = has_row() ? find(own_row()) : RowValues{};
    __syncthreads();
  }

  // For other uses, once the tiles are done: a pack of floats for each thread.
  FA_FUSED float* scratch() const { return reinterpret_cast<float*>(row_values()); }
  // Whatever the launch has beyond shared_bytes().
  FA_FUSED Word128* spare_words() const { return reinterpret_cast<Word128*>(pieces() + kPasses * tiling.threads); }

 private:
  template <class Value>
  struct Floats {
    float values[sizeof(Value) / sizeof(float)];
  };

  FA_FUSED bool busy() const { return team_ < tiling.pass_rows.value; }
  FA_FUSED bool present(int pass) const { return pass * tiling.pass_step < rows_left_; }
  FA_FUSED int next_pass() const { return kPasses * tiling.tiles >> __popc(tiling.interleaved - 1); }
  FA_FUSED int own_place() const { return thread_ >> tiling.row_lanes_log2; }

  FA_FUSED uint32_t filled(uint32_t part, int i, uint32_t filler) const {
    return (part & live_bits_[i]) | (filler & ~live_bits_[i]);
  }
  FA_FUSED Word128* address(const Matrix& matrix, int pass) const {
    return reinterpret_cast<Word128*>(matrix.data + offset_ + pass * tiling.pass_bytes);
  }

  FA_FUSED RowValues* row_values() const {
    extern __shared__ Word128 shared_words[];
    return reinterpret_cast<RowValues*>(shared_words);
  }
  FA_FUSED Piece* pieces() const { return reinterpret_cast<Piece*>(row_values() + tiling.tile_rows + 4); }

  int thread_, team_;  // The team is the thread's row within a pass.
  int first_row_;      // of the tile
  int rows_left_;      // from the thread's first on; 0 if it has no pack
  int64_t offset_;     // of its first pack, in bytes
  Slot slot_;
  uint32_t live_bits_[4];  // of a 16-bit pack
};

// Two plain sums.
struct alignas(8) SumPair {
  float first = 0.f, second = 0.f;

  FA_FUSED void merge(const SumPair& other) { first += other.first, second += other.second; }
};

template <class Kernel, class... Arguments>
void launch_tiled(const char* what, Kernel kernel, const Tiling& tiling, int shared_bytes, const Launch& launch,
                  const Arguments&... arguments) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  kernel<<<tiling.blocks(), tiling.threads, shared_bytes, stream>>>(tiling, arguments...);
  check_launch(what);
}

}  // namespace fa::portable
