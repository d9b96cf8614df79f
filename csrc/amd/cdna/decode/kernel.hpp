// Attention for few queries over many keys, which is bound by memory.
#pragma once

#include "amd/cdna/decode/epilogue.hpp"
#include "amd/cdna/decode/mainloop.hpp"

namespace fa::cdna {

template <class Config>
FA_DEVICE void decode_block() {
  using Traits = DecodeTraits<Config>;
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  for_each_segment<Config, kDecodeWaves * Traits::kPatchBytes>([&](const Segment& segment, LdsBytes lds) FA_LAMBDA {
    DecodeWave<Traits> wave(problem, segment);
    with_widener<Config>(problem.kv_dtype, [&](auto widener) FA_LAMBDA { wave.mainloop(widener, page_size, lds); });
    wave.epilogue(split, lds);
  });
}

template <class Config>
__global__ __launch_bounds__(kDecodeThreads, Config::kResidentBlocks) void decode_kernel(DecodeCall) {
  if constexpr (kDevicePass) decode_block<Config>();
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_segments(decode_kernel<Config>, problem, split, launch);
}

}  // namespace fa::cdna
