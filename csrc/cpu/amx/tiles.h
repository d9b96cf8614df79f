// bf16 GEMMs on AMX, whose eight tile registers each hold 16 rows of 16 words.
//
// A patch of the result is up to 2 x 2 registers: 0 and 1 above, 2 and 3 below. For each slab of 32 elements of depth,
// 4 and 5 take the left operand's upper and lower rows, and 6 and 7 the right one's first and second columns. A left
// operand has a step pitch of 1, or of 16 if it lies in squares of one register each.
#pragma once

#include "cpu/simd/operands.h"

namespace fa::cpu {
namespace {

constexpr int kAmxRows = 16;

FA_INLINE constexpr int slabs_for(int depth) { return ceil_div(depth, 2 * kAmxRows); }

// g++ does not tell its optimiser which memory the tile instructions read.
FA_INLINE void complete_stores(const void* to) { asm volatile("" : : "r"(to) : "memory"); }

// The instructions for one slab. '0' to '3' add a product to that register, '4' to '7' load that one, and 'a' to 'd'
// load 4 to 7 from the low plane instead.
struct SlabScript {
  static constexpr int kLongest = 26;

  struct Step {
    int target;
    bool low;
    int dead;  // an operand's register that holds nothing of use afterwards, or 0
  } steps[kLongest] = {};
  int count = 0;

  constexpr SlabScript(const char* text) {
    for (; *text; ++text) steps[count++] = {*text >= 'a' ? *text - 'a' + 4 : *text - '0', *text >= 'a', 0};
    for (int at = 0; at < count; ++at) {
      int mentioned = 0;
      for (int ahead = 1; ahead <= count; ++ahead) {
        const int target = steps[(at + ahead) % count].target;
        if (target >= 4 && !(mentioned >> target & 1)) steps[at].dead = target;
        mentioned |= target >= 4 ? 1 << target : 1 << (4 + target / 2) | 1 << (6 + target % 2);
      }
    }
  }
};

// Follows each tile instruction. While the core's other thread is busy, a load and an MMA take 33 ns back to back,
// 22 ns with an allocation group of other instructions after each, and 16 ns if the first of those clears a tile
// register. On an idle core they take 7 ns either way. An instruction that is `alone` has no vector work after it, and
// gets no-ops: long ones, since the cache of decoded instructions holds few from any one line.
FA_INLINE void space_out(int dead_register, bool alone) {
  if (dead_register == 4) _tile_zero(4);
  if (dead_register == 5) _tile_zero(5);
  if (dead_register == 6) _tile_zero(6);
  if (dead_register == 7) _tile_zero(7);
  if (alone) asm volatile(".rept 7; nopl 1(%rax); .endr");
}

// One patch of a GEMM, whose depth is rounded up to 32. Only one at a time can be under way.
template <class Operands, bool kTall, bool kWide>
class AmxPatch {
 public:
  static constexpr int kStages = 32;

  FA_INLINE AmxPatch(const LeftOperand& left, const RightOperand& right, const Destination& to)
      : left_(left), right_(right), to_(to) {}

  FA_INLINE void multiply(int depth) const {
    begin();
    for (int slab = 0; slab < slabs_for(depth); ++slab) {
      FA_UNROLL
      for (int step = 0; step < kSteps; ++step) add(slab, step, true);
    }
    FA_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) store(quarter, true);
  }

  // The same work in stages. The processor overlaps it with vector work only if the two are finely mixed.
  template <int kSlabs>
  FA_INLINE void multiply_stage(int stage) const {
    constexpr int kAdds = kSlabs * kSteps, kAll = kAdds + 4;
    if (stage == 0) begin();
    const int end = ceil_div((stage + 1) * kAll, kStages);
    FA_UNROLL
    for (int at = ceil_div(stage * kAll, kStages); at < end; ++at) {
      if (at < kAdds) add(at / kSteps, at % kSteps, at + 1 < end);
      if (at >= kAdds) store(at - kAdds, at + 1 < end);
    }
  }

 private:
  static constexpr int kSteps = Operands::kScript.count;

  FA_INLINE float* result(int quarter) const {
    return to_.floats + quarter / 2 * kAmxRows * to_.pitch + quarter % 2 * kLanes;
  }
  FA_INLINE static bool exists(int quarter) { return (kTall || quarter < 2) && (kWide || quarter % 2 == 0); }

  FA_INLINE void begin() const {
    complete_stores(to_.floats);
    const int64_t bytes = to_.pitch * sizeof(float);
    if (to_.accumulate) {
      FA_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        if (!exists(quarter)) continue;
        if (quarter == 0) _tile_loadd(0, result(0), bytes);
        if (quarter == 1) _tile_loadd(1, result(1), bytes);
        if (quarter == 2) _tile_loadd(2, result(2), bytes);
        if (quarter == 3) _tile_loadd(3, result(3), bytes);
        space_out(5, true);
      }
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
  }

  FA_INLINE void add(int slab, int step, bool alone) const {
    const auto [target, low, dead] = Operands::kScript.steps[step];
    constexpr int kFirstQuarterServed[] = {0, 1, 2, 3, 0, 2, 0, 1};
    if (!exists(kFirstQuarterServed[target])) return;
    const float* left = left_.words + slab * kAmxRows * left_.step_pitch + low * kPlaneFloats;
    const float* lower = left + kAmxRows * left_.row_pitch;
    const float* right = right_.words + slab * kAmxRows * right_.pitch + low * kPlaneFloats;
    const int64_t left_bytes = (left_.step_pitch == 1 ? left_.row_pitch : kLanes) * sizeof(float);
    if (target == 0) _tile_dpbf16ps(0, 4, 6);
    if (target == 1) _tile_dpbf16ps(1, 4, 7);
    if (target == 2) _tile_dpbf16ps(2, 5, 6);
    if (target == 3) _tile_dpbf16ps(3, 5, 7);
    if (target == 4 && !Operands::kLeftStreams) _tile_loadd(4, left, left_bytes);
    if (target == 5 && !Operands::kLeftStreams) _tile_loadd(5, lower, left_bytes);
    if (target == 4 && Operands::kLeftStreams) _tile_stream_loadd(4, left, left_bytes);
    if (target == 5 && Operands::kLeftStreams) _tile_stream_loadd(5, lower, left_bytes);
    if (target == 6) _tile_loadd(6, right, right_.pitch * sizeof(float));
    if (target == 7) _tile_loadd(7, right + kLanes, right_.pitch * sizeof(float));
    space_out(dead, alone);
  }

  FA_INLINE void store(int quarter, bool alone) const {
    if (!exists(quarter)) return;
    const int64_t bytes = to_.pitch * sizeof(float);
    if (quarter == 0) _tile_stored(0, result(0), bytes);
    if (quarter == 1) _tile_stored(1, result(1), bytes);
    if (quarter == 2) _tile_stored(2, result(2), bytes);
    if (quarter == 3) _tile_stored(3, result(3), bytes);
    space_out(5, alone);
  }

  LeftOperand left_;
  RightOperand right_;
  Destination to_;
};

struct AmxOperands : Bf16Operands {
  static constexpr SlabScript kScript = "46071523";
  static constexpr bool kOnTiles = true, kLeftStreams = false;
  static constexpr int kKeyStep = kDepth * kAmxRows;
  static_assert(kBlockKeys % kKeyStep == 0 && kMaxKeyStep % kKeyStep == 0);
  // Beside such quick GEMMs, staging a block of keys is costly.
  static constexpr int kTileRows = 512;

  // Gives the thread back as it was found: released, or with the shapes that another library believes to be loaded.
  class Registers {
   public:
    Registers() {
      static constexpr Shapes kWhole{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
      _tile_storeconfig(&found_);
      complete_stores(&found_);
      complete_stores(&kWhole);
      _tile_loadconfig(&kWhole);
    }
    ~Registers() { _tile_loadconfig(&found_); }

   private:
    struct alignas(64) Shapes {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } found_;
  };

  // A tile register is loaded from whole rows, so this operand is really transposed, into squares.
  static LeftOperand transposed(const float* staged, int rows, int columns, float* spare) {
    const int steps = rows / kDepth;
    const int pitch = row_pitch(columns);
    for (int step = 0; step < steps; step += kLanes) {
      for (int column = 0; column < columns; column += kLanes) {
        Floats square[kLanes];
        const float* first = staged + kDepth * step * pitch;
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i, first += kDepth * pitch) square[i] = pair(first, first + pitch, column);
        store_transposed(square, spare + column * steps + step * kAmxRows, kLanes);
      }
    }
    return {spare, steps, kAmxRows};
  }
};

// Rows are rounded up to 16 as well, and the depth to 32: both operands hold zeros there. There are no column factors.
template <class Operands>
FA_ONE_COPY void multiply_on_tiles(const LeftOperand& left, const RightOperand& right, const Destination& to, int rows,
                                   int columns, int depth) {
  for (int row = 0; row < rows; row += 2 * kAmxRows) {
    for (int column = 0; column < columns; column += 2 * kLanes) {
      const LeftOperand some_rows{left.words + row * left.row_pitch, left.row_pitch, left.step_pitch};
      const RightOperand some_columns{right.words + column, right.pitch};
      const Destination patch{to.floats + row * to.pitch + column, to.pitch, to.accumulate};
      const bool tall = row + kAmxRows < rows, wide = column + kLanes < columns;
      if (tall && wide) AmxPatch<Operands, true, true>(some_rows, some_columns, patch).multiply(depth);
      if (tall && !wide) AmxPatch<Operands, true, false>(some_rows, some_columns, patch).multiply(depth);
      if (!tall && wide) AmxPatch<Operands, false, true>(some_rows, some_columns, patch).multiply(depth);
      if (!tall && !wide) AmxPatch<Operands, false, false>(some_rows, some_columns, patch).multiply(depth);
    }
  }
}

}  // namespace
}  // namespace fa::cpu
