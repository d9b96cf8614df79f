// What the decode kernels share. core/schedule/split.h divides the keys among the blocks, and a block takes its
// segments one after another.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/common/key_stream.hpp"
#include "core/schedule/split.h"

namespace fa::cdna {

using namespace amd;

constexpr int kDecodeWaves = 4, kDecodeThreads = kDecodeWaves * kWaveSize;

struct DecodeCall {
  Problem problem;
  Split split;
  ck_tile::mdiv page_size;
};

// Calls attend(segment, lds), which must leave the kBytes of LDS free again.
template <class Config, int kBytes>
FA_DEVICE void for_each_segment(auto attend) {
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  __shared__ __attribute__((aligned(256))) int64_t lds[kBytes / sizeof(int64_t)];
  static_assert(sizeof(StreamKSpace<kDecodeThreads>) <= sizeof(lds));
  auto& space = reinterpret_cast<StreamKSpace<kDecodeThreads>&>(lds);
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};

  space.measure(problem, split, kShape, thread_index(), []() FA_LAMBDA { lds_barrier(); });
  StreamKRange range(problem, split, kShape, __builtin_amdgcn_workgroup_id_x(), space);
  lds_barrier();
  for (Segment segment; range.next(problem, split, segment);) attend(segment, (LdsBytes)lds);
}

// Those of a segment's tiles that some row of it sees.
template <class Config>
FA_DEVICE Interval keys_of(const Problem& problem, const Segment& segment) {
  const Interval seen = Mask(problem.window, segment.sequence).keys_of_any(segment.query(0), segment.queries());
  return uniform(seen.overlap({segment.tiles.begin * Config::kBlockK, segment.tiles.end * Config::kBlockK}));
}

inline void launch_segments(void (*kernel)(DecodeCall), const Problem& problem, const Split& split,
                            const Launch& launch) {
  launch_blocks(kernel, "the decode kernel", split.blocks(problem), kDecodeThreads, launch,
                DecodeCall{problem, split, page_divisor(problem.geometry)});
}

}  // namespace fa::cdna
