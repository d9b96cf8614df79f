// Attention for few queries over many keys, which is bound by memory. core/schedule/split.h divides the keys among the
// blocks, and a block takes its segments one after another.
#pragma once

#include "amd/cdna/decode/epilogue.hpp"
#include "amd/cdna/decode/mainloop.hpp"
#include "amd/common/grid.hpp"

namespace fa::cdna {

struct DecodeCall {
  Problem problem;
  Split split;
  ck_tile::mdiv page_size;
};

template <class Config>
FA_DEVICE void decode_block() {
  using Traits = DecodeTraits<Config>;
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  __shared__ __attribute__((aligned(256))) int64_t lds[kDecodeWaves * Traits::kPatchBytes / sizeof(int64_t)];
  static_assert(sizeof(StreamKSpace<kDecodeThreads>) <= sizeof(lds));
  auto& space = reinterpret_cast<StreamKSpace<kDecodeThreads>&>(lds);
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};

  space.measure(problem, split, kShape, thread_index(), []() FA_LAMBDA { lds_barrier(); });
  StreamKRange range(problem, split, kShape, __builtin_amdgcn_workgroup_id_x(), space);
  lds_barrier();
  for (Segment segment; range.next(problem, split, segment);) {
    DecodeWave<Traits> wave(problem, segment);
    with_widener<Config>(problem.kv_dtype,
                         [&](auto widener) FA_LAMBDA { wave.mainloop(widener, page_size, (LdsBytes)lds); });
    wave.epilogue(split, (LdsBytes)lds);
  }
}

template <class Config>
__global__ __launch_bounds__(kDecodeThreads, Config::kResidentBlocks) void decode_kernel(DecodeCall) {
  if constexpr (kDevicePass) decode_block<Config>();
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_blocks(decode_kernel<Config>, "the decode kernel", split.blocks(problem), kDecodeThreads, launch,
                DecodeCall{problem, split, page_divisor(problem.geometry)});
}

}  // namespace fa::cdna
