// A thread's view of its block's tile (tiling.h).
//
// Threads have two jobs. Each works on its own packs, and the first ones also work on a row each. Pieces of a row's
// sums go from the packs to the row's thread, and values that it works out go back, both through shared memory.
#pragma once

#include "portable/fused/tiled/tiling.h"

namespace fa::portable {

struct OwnRow {
  int place;  // in the tile
  int row;    // of the matrix
  bool present;
  bool leads;  // It is present, and the thread is the first of those that share it.
};

// A Piece is a few floats.
template <int kPassCount, class RowValues, class Piece>
class Tile {
 public:
  static constexpr int kPasses = kPassCount;
  using Packs = Word128[kPasses];

  const Tiling& tiling;

  // Shared memory has RowValues[row], with one to spare for idle threads, and then Piece[row][lane].
  static FA_INLINE int shared_bytes(int tile_rows, int threads) {
    return (tile_rows + 4) * sizeof(RowValues) + kPasses * threads * sizeof(Piece);
  }
  static int shared_bytes(const Tiling& tiling) { return shared_bytes(tiling.tile_rows, tiling.threads); }

  FA_FUSED Tile(const Tiling& tiling, int number)
      : Tile(tiling, number, 0, threadIdx.x, min_of(tiling.lanes.quotient(threadIdx.x), tiling.pass_rows.value)) {}

  FA_FUSED Tile(const Tiling& tiling, int number, int chunk, int thread, int team = 0)
      : tiling(tiling), thread_(thread), team_(team), chunk_(chunk) {
    const int lanes = tiling.lanes.value;
    first_row_ = tiling.first_row(number);
    const int row = first_row_ + team_, lane = thread_ - team_ * lanes;
    slot_ = Slot::of(chunk * lanes + lane, phase_of(team_), busy() ? tiling.width : kNoWidth);
    offset_ = int64_t{row} * (2 * tiling.width) + 2 * slot_.column;
    rows_left_ = slot_.present() ? tiling.rows - row : 0;
    FA_EACH (i, 4) {
      const uint32_t pair = slot_.live() >> 2 * i;
      live_bits_[i] = (pair & 1) * 0xffff + (pair & 2) * 0x7fff8000;
    }
  }

  // To a persistent block's next tile, or with -1 its previous one. What follows from the thread's place is worked out
  // again, since there are no registers to keep it.
  FA_FUSED void move(int steps) {
    const int passes = steps * kPasses;
    first_row_ += passes * tiling.pass_step, offset_ += passes * tiling.pass_bytes;
    rows_left_ -= slot_.present() ? passes * tiling.pass_step : 0;
    thread_ = recomputed(thread_), slot_.column = recomputed(slot_.column);
  }
  FA_FUSED Tile moved(int steps) const {
    Tile tile = *this;
    return tile.move(steps), tile;
  }
  FA_FUSED bool has_rows() const { return first_row_ < tiling.rows; }
  FA_FUSED int thread() const { return thread_; }
  FA_FUSED int chunk() const { return chunk_; }

  // The thread's packs.

  FA_FUSED const Slot& slot() const { return slot_; }
  FA_FUSED int phase_of(int team) const { return static_cast<uint32_t>(first_row_ + team) * tiling.width % kPack; }

  // Of a row that has a pass to itself.
  FA_FUSED int elements_of(int chunk) const {
    const int span = tiling.lanes.value * kPack, begin = chunk * span - phase_of(0);
    return max_of(min_of(begin + span, tiling.width) - max_of(begin, 0), 0);
  }

  // Only load() makes sure that all have started before any is used.
  FA_FUSED void load_ahead(const Matrix& matrix, Packs& words) const {
    const Addresses addresses = addresses_in(matrix);
    FA_EACH (pass, kPasses) words[pass] = present(pass) ? *addresses.of[pass] : Word128{};
  }
  FA_FUSED void load(const Matrix& matrix, Packs& words) const {
    load_ahead(matrix, words);
#if defined(__CUDA_ARCH__)
    __syncwarp();  // The assembler would otherwise start the last load only after the first has come.
#endif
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
    const Addresses addresses = addresses_in(matrix);
    Packs words;
    FA_EACH (pass, kPasses) {
      Word128& word = words[pass] = narrow_pack<kDType>(pack_of(pass));
      FA_EACH (i, kJoins ? 4 : 0) word.part[i] = filled(word.part[i], i, from_lane(word.part[i], lane + to_start));
      if (pass * tiling.pass_step < whole_rows) *addresses.of[pass] = word;
    }
    // Left over are the ends that are not joined, and that of the matrix's last row.
    if (own_rows <= 0 || whole_rows == own_rows || whole_rows > (kPasses - 1) * tiling.pass_step) return;
    rarely();
    uint32_t passes = 0;
    FA_EACH (pass, kPasses)
      passes |= (pass * tiling.pass_step >= whole_rows && pass * tiling.pass_step < own_rows) << pass;
    store_live_parts(addresses, words, recomputed(passes));
  }

  FA_FUSED void put(int pass, const Piece& piece) const {
    if (busy()) pieces()[pass * tiling.pass_rows.value * tiling.lanes.value + thread_] = piece;
  }
  FA_FUSED RowValues values(int pass) const { return row_values()[pass * tiling.pass_rows.value + team_]; }

  // The thread's row, which it shares with a few neighbours. If the tile has more rows than threads, they take turns.

  FA_FUSED int row_lanes() const { return 1 << tiling.row_lanes_log2; }
  FA_FUSED int row_lane() const { return thread_ & (row_lanes() - 1); }
  FA_FUSED OwnRow own_row(int turn = 0) const {
    const int place = (turn * tiling.threads + thread_) >> tiling.row_lanes_log2;
    const int row = first_row_ + place + tiling.pass_rows.quotient(place) * (tiling.pass_step - tiling.pass_rows.value);
    const bool present = place < tiling.tile_rows && row < tiling.rows;
    return {place, row, present, present && row_lane() == 0};
  }
  FA_FUSED bool warp_has_turn(int turn) const {
    return (turn * tiling.threads + thread_ / kWarp * kWarp) >> tiling.row_lanes_log2 < tiling.tile_rows;
  }

  // The whole warp calls these two, if it has the turn. The first merges the term() of each piece that was put before
  // the latest barrier. A term has merge(other), and by default it is neutral.
  template <class Term>
  FA_FUSED auto merge_pieces(const OwnRow& own, Term term) const {
    decltype(term(Piece{})) total;
    const int lanes = own.present ? tiling.lanes.value : 0;
#pragma unroll 4
    for (int lane = row_lane(); lane < lanes; lane += row_lanes()) total.merge(term(piece(own, lane)));
    return merge_lanes(total);
  }

  template <class Total>
  FA_FUSED Total merge_lanes(Total total) const {
    FA_EACH (level, 5) {
      if (level >= tiling.row_lanes_log2) break;
      auto floats = bit_cast<Floats<Total>>(total);
      for (float& value : floats.values) value = from_lane_xor(value, 1 << level);
      total.merge(bit_cast<Total>(floats));
    }
    return total;
  }

  FA_FUSED Piece piece(const OwnRow& own, int lane) const { return pieces()[own.place * tiling.lanes.value + lane]; }
  FA_FUSED float from_leader(float value) const {
    return bit_cast<float>(from_lane(bit_cast<uint32_t>(value), thread_ % kWarp - row_lane()));
  }

  // Leaves what find() returns in the row's leader for values(), after the next barrier.
  template <class Find>
  FA_FUSED void share(const OwnRow& own, Find find) const {
    if (own.place < tiling.tile_rows && row_lane() == 0) row_values()[own.place] = own.present ? find() : RowValues{};
  }

  FA_FUSED void use_shared_memory(int first_byte) { shared_offset_ = first_byte; }
  FA_FUSED Word128* shared_memory() const {
    extern __shared__ Word128 shared_words[];
    return reinterpret_cast<Word128*>(reinterpret_cast<char*>(shared_words) + shared_offset_);
  }

 private:
  template <class Value>
  struct Floats {
    float values[sizeof(Value) / sizeof(float)];
  };
  struct Addresses {
    Word128* of[kPasses];
  };

  FA_FUSED bool busy() const { return team_ < tiling.pass_rows.value; }
  FA_FUSED bool present(int pass) const { return pass * tiling.pass_step < rows_left_; }

  FA_FUSED uint32_t filled(uint32_t part, int i, uint32_t filler) const {
    return (part & live_bits_[i]) | (filler & ~live_bits_[i]);
  }

  // As store_part(), for the passes whose bits are set. The branches serve all of them at once.
  FA_FUSED void store_live_parts(const Addresses& addresses, const Packs& words, uint32_t passes) const {
    const uint32_t live = recomputed(slot_.live()), pairs = live & live >> 1 & 0x55, singles = live ^ pairs * 3;
    const auto store_as = [&](auto type, int j) {
      rarely();
      FA_EACH (pass, kPasses) {
        auto* parts = reinterpret_cast<decltype(type)*>(addresses.of[pass]);
        if (passes >> pass & 1) parts[2 * j / sizeof(type)] = words[pass].part[j / 2] >> j % 2 * 16;
      }
    };
    FA_EACH (j, kPack) {
      if (j % 2 == 0 && pairs >> j & 1) store_as(uint32_t{}, j);
      if (singles >> j & 1) store_as(uint16_t{}, j);
    }
  }

  // Each comes from the one before. Left alone, nvcc works each out from the start, wherever it is used.
  FA_FUSED Addresses addresses_in(const Matrix& matrix) const {
    Addresses addresses;
    char* address = matrix.data + offset_;
    FA_EACH (pass, kPasses) {
#if defined(__CUDA_ARCH__)
      asm volatile("" : "+l"(address));
      __builtin_assume(__isGlobal(address));
#endif
      addresses.of[pass] = reinterpret_cast<Word128*>(address), address += tiling.pass_bytes;
    }
    return addresses;
  }

  FA_FUSED RowValues* row_values() const { return reinterpret_cast<RowValues*>(shared_memory()); }
  FA_FUSED Piece* pieces() const { return reinterpret_cast<Piece*>(row_values() + tiling.tile_rows + 4); }

  int thread_, team_;  // The team is the thread's row within a pass.
  int chunk_;
  int shared_offset_ = 0;
  int first_row_;   // of the tile
  int rows_left_;   // from the thread's first on; 0 if it has no pack
  int64_t offset_;  // of its first pack, in bytes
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
