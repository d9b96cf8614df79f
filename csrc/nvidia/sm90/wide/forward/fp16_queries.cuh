// An FP8 cache widens to fp16 in a quarter of the instructions that bf16 would take. So bf16 queries become fp16 too,
// in place. Each row is first scaled into fp16's range by a power of two.
#pragma once

#include "core/quant/fp8.h"
#include "nvidia/sm90/wide/block.cuh"

namespace fa::sm90::wide {

// Converts a warp's rows of panel_at(0) to panel_at(panels - 1), and gives the factors for its two rows' scores.
template <class PanelAt>
FA_DEVICE void convert_to_fp16(int panels, PanelAt panel_at, int warp, float (&unit)[2]) {
  constexpr int kSteps = kPanelChannels / 16;
  const auto low = [](uint32_t word) { return bit_cast<float>(word << 16); };
  const auto high = [](uint32_t word) { return bit_cast<float>(word & 0xffff0000u); };
  const auto for_each_word = [&](bool writes, auto visit) FA_INLINE_LAMBDA {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      Fragment rows[kSteps];
      panel_at(panel).load_operands(rows, warp * kWarpRows);
#pragma unroll
      for (int word = 0; word < 4 * kSteps; ++word) visit(rows[word / 4].word[word % 4], word % 2);
      if (writes) panel_at(panel).store_operands(rows, warp * kWarpRows);
    }
  };

  float largest[2] = {0x1p-110f, 0x1p-110f}, factor[2];  // That floor keeps both powers in range.
  for_each_word(false, [&](uint32_t word, int half) {
    largest[half] = fmaxf(largest[half], fmaxf(fabsf(low(word)), fabsf(high(word))));
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int exponent = static_cast<int>(bit_cast<uint32_t>(quad_maximum(largest[half])) >> 23) - 127;
    factor[half] = power_of_two(14 - exponent);
    unit[half] = power_of_two(exponent - 14);
  }
  for_each_word(true, [&](uint32_t& word, int half) {
    word = pack<DType::kFp16>(low(word) * factor[half], high(word) * factor[half]);
  });
  __syncwarp();
}

}  // namespace fa::sm90::wide
