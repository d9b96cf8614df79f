// Attention for few queries over many keys. core/schedule/split.h packs a KV head's queries into rows and divides the
// keys among the blocks, and a block takes its segments through the forward pass's loop, one after another.
#pragma once

#include "amd/common/grid.hpp"
#include "amd/rdna/forward/epilogue.hpp"

namespace fa::rdna {

struct DecodeCall {
  Problem problem;
  Split split;
  ck_tile::mdiv page_size;
};

template <class Traits>
FA_DEVICE void decode_segment(const DecodeCall& call, const Segment& segment, typename Traits::Shared& shared) {
  const auto& [problem, split, page_size] = call;
  const int first_row = Traits::Waves::first_row(), lane_row = first_row + fresh_thread_index() % kWmmaRows;
  const int row = min_of(lane_row, segment.rows - 1);
  // A wave without rows spans no query, and only helps to load.
  const int first = first_row < segment.rows ? segment.query(first_row) : segment.sequence.len_q;
  const int last = segment.query(min_of(first_row + kWmmaRows, segment.rows) - 1);
  ForwardWave<Traits> wave(problem, segment.sequence,
                           {segment.head(row), segment.query(row), lane_row == row, first, last + 1 - first});

  const Interval keys =
      uniform(Mask(problem.window, segment.sequence)
                  .keys_of_any(segment.query(0), segment.queries())
                  .overlap({segment.tiles.begin * Traits::kBlockK, segment.tiles.end * Traits::kBlockK}));
  const typename Traits::Walk walk(keys);
  if (!walk.empty()) wave.mainloop({problem, segment.sequence, page_size, segment.head_k, keys}, walk, shared);
  wave.epilogue([&](float offset, float sum, bool writes_statistics)
                    FA_LAMBDA { return finish_row(problem, split, segment, row, offset, sum, writes_statistics); });
}

template <class Config>
FA_DEVICE void decode_block() {
  using Traits = ForwardTraits<Config>;
  __shared__ union {
    StreamKSpace<Traits::Waves::kThreads> space;
    typename Traits::Shared tiles;
  } shared;
  const auto& [problem, split, page_size] = first_parameter<DecodeCall>();
  constexpr TileShape kShape{Config::kBlockQ, Config::kBlockK};

  shared.space.measure(problem, split, kShape, thread_index(), []() FA_LAMBDA { lds_barrier(); });
  StreamKRange range(problem, split, kShape, __builtin_amdgcn_workgroup_id_x(), shared.space);
  for (Segment segment; range.next(problem, split, segment);) {
    range = uniform_record(range);
    decode_segment<Traits>(reread_first_parameter<DecodeCall>(), uniform_record(segment), shared.tiles);
  }
}

template <class Config>
__global__ __launch_bounds__(ForwardTraits<Config>::Waves::kThreads) void decode_kernel(DecodeCall) {
  if constexpr (kDevicePass) decode_block<Config>();
}

template <class Config>
void launch_decode(const Problem& problem, const Split& split, const Launch& launch) {
  launch_blocks(decode_kernel<Config>, "the decode kernel", split.blocks(problem),
                ForwardTraits<Config>::Waves::kThreads, launch,
                DecodeCall{problem, split, page_divisor(problem.geometry)});
}

}  // namespace fa::rdna
