// fp16 on AMX's bf16 GEMMs, for the backward pass. An fp16 number is exactly the sum of two bf16 numbers.
#pragma once

#include "cpu/amx/tiles.h"

namespace fa::cpu {
namespace {

struct SplitOperands : AmxOperands {
  static constexpr int kPlanes = 2;
  // A panel takes twice the memory.
  static constexpr int kTileRows = AmxOperands::kTileRows / 2;
  // All four products of the parts, so scores and dP are as exact as in fp32: low x high, high x high, high x low,
  // low x low. Each keeps one operand of the product before.
  static constexpr SlabScript kScript =
      "a6071b23"
      "401523"
      "c02d13"
      "a01b23";

  // Keeps 16 bits of each value, where the results have 11.
  FA_INLINE static void store_packed(float* to, const Floats (&values)[kDepth]) {
    const auto rest = [](Floats value) { return value - Floats((Words(value) + 0x8000) & 0xffff0000); };
    store(to, pack(values));
    store(to + kPlaneFloats, pack({rest(values[0]), rest(values[1])}));
  }

  FA_INLINE static void stage(const char* from, DType, int count, float* to) {
    const Ints lanes = lane_numbers();
    const Ints evens_then_odds = ((lanes & 7) * 4 + (lanes >> 3)) * 0x10001 + (2 << 16);
    for (int done = 0; done < count; done += 2 * kLanes, to += kLanes) {
      const __m512i halves = from ? _mm512_maskz_loadu_epi16(leading(count - done), from + 2 * done) : __m512i{};
      Halves sorted[2];
      store(sorted, _mm512_permutexvar_epi16(__m512i(evens_then_odds), halves));
      const Floats even = widen_lanes<DType::kFp16>(sorted), odd = widen_lanes<DType::kFp16>(sorted + 1);
      const Words high = Words(pack_results(even, odd));
      store(to, high);
      store(to + kPlaneFloats, pack_results(even - Floats(high << 16), odd - Floats(high & 0xffff0000)));
    }
  }

  static LeftOperand transposed(const float* staged, int rows, int columns, float* spare) {
    AmxOperands::transposed(staged + kPlaneFloats, rows, columns, spare + kPlaneFloats);
    return AmxOperands::transposed(staged, rows, columns, spare);
  }
};

// Leaves out low x low, which is no larger than what P and dS have already lost.
struct SplitSums : SplitOperands {
  static constexpr SlabScript kScript =
      "a6071b23"
      "401523"
      "c02d13";
};

template <>
struct ForGradients<SplitOperands> {
  using Type = SplitSums;
};

}  // namespace
}  // namespace fa::cpu
