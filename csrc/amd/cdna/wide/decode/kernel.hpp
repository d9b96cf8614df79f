// Decoding for head sizes up to 576 and 512, and for MLA: the wide forward's main loop, on segments of 64 packed rows.
// It also serves every forward call on pages or FP8 keys.
#pragma once

#include "amd/cdna/decode/segments.hpp"
#include "amd/cdna/wide/forward/mainloop.hpp"

namespace fa::cdna::wide {

template <class Config>
FA_DEVICE void decode_block() {
  using Traits = ForwardTraits<Config>;
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  for_each_segment<Config, kLdsUsed>([&](const Segment& segment, LdsBytes lds) FA_LAMBDA {
    ForwardWave<Traits> wave(problem, segment, lds);
    if (const Interval keys = keys_of<Config>(problem, segment); !keys.empty()) {
      with_widener<Config>(problem.kv_dtype, [&](auto widener) FA_LAMBDA {
        wave.mainloop(widener,
                      {problem, segment.sequence, page_size, segment.head_k, keys, typename Traits::Walk(keys)});
      });
    }
    wave.epilogue([&](int row, float offset, float sum, bool writes_statistics)
                      FA_LAMBDA { return finish_row(problem, split, segment, row, offset, sum, writes_statistics); });
  });
}

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void decode_kernel(DecodeCall) {
  if constexpr (kDevicePass) decode_block<Config>();
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_segments(decode_kernel<Config>, problem, split, launch);
}

}  // namespace fa::cdna::wide
