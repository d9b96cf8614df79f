// The forward kernel's producer warpgroup: one warp schedules work and loads Q, one loads K and one loads V.
#pragma once

#include "nvidia/sm90/forward/config.cuh"

namespace fa::sm90 {

template <class Config>
FA_DEVICE void schedule_forward(const ForwardArguments& arguments, ForwardStorage<Config>& shared) {
  using QTile = typename ForwardStorage<Config>::QTile;
  const Problem& problem = arguments.problem;
  PipelineState<Config::kQStages> state;
  const auto describe = [&](ForwardWork& work) {
    const Sequence& sequence = work.sequence;
    work.stream(Mask(problem.window, sequence).keys_of_any(work.first_row, Config::kBlockQ).tiles(Config::kBlockK));
    work.transform = ScoreTransform(problem, sequence.index, work.head);
    work.epilogue = epilogue_params(problem, work);
    const bool ends_tensor =
        sequence.begin_k + sequence.len_k == problem.geometry.rows_k && problem.geometry.rows_k > 0;
    work.first_dead_row = ends_tensor ? Config::kBlockK : sequence.len_k - work.last_tile() * Config::kBlockK;
  };
  const auto load = [&](const ForwardWork& work) {
    const Origin origin = query_origin(work.sequence, work.first_row, work.head);
    if (Config::kQStages == 1 && !Config::kQInRegisters) prefetch_tile<QTile>(arguments.q, origin);
    fetch_tile(shared.q[state.stage], arguments.q, origin, shared.q_pipeline.producer_acquire(state));
    state.advance();
  };
  shared.queue.run_scheduler(arguments.schedule, problem, describe, load);
}

// A warp copies a tile row by row from pages of any size. Rows past the sequence's end become zeros.
template <class Tile, int kStages>
FA_DEVICE void gather_tile(Tile& tile, Pipeline<kStages>& pipeline, const PipelineState<kStages>& state,
                           const Geometry& geometry, const Strided& tensor, int channels, const Sequence& sequence,
                           int head, int first_key) {
  constexpr int kRounds = ceil_div(Tile::kRows, kWarpSize);
  const int live_rows = sequence.len_k - first_key;
  int64_t offsets[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = round * kWarpSize + lane_index();
    const KeyPlace place = row < live_rows ? locate_paged_key(geometry, sequence, first_key + row) : KeyPlace{};
    offsets[round] = tensor.offset(place.batch, place.row, head);
  }
  Barrier& full = pipeline.producer_acquire(state);
  const int chunk = lane_index() % 8;
#pragma unroll
  for (int first = 0; first < Tile::kRows; first += 4) {
    const int row = first + lane_index() / 8;
    const auto* source =
        static_cast<const uint16_t*>(tensor.data) + __shfl_sync(kAllLanes, offsets[first / kWarpSize], row) + 8 * chunk;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      copy_async(tile.address(panel) + swizzled_offset(row, chunk), source + panel * kPanelChannels,
                 row < live_rows && panel * kPanelChannels + 8 * chunk < channels);
    }
  }
  commit_copies();
  wait_for_copies<0>();
  fence_for_async_readers();
  __syncwarp();
  full.arrive_as_warp();
}

template <class Config, bool kValues, class Tile>
FA_DEVICE void load_kv(const ForwardArguments& arguments, WorkQueue<ForwardWork>& queue, Tile* tiles,
                       Pipeline<Config::kStages>& pipeline) {
  const Problem& problem = arguments.problem;
  PipelineState<Config::kStages> state;
  for (uint32_t number = 0;; ++number) {
    const ForwardWork& work = queue.wait_for(number);
    const int steps = work.tiles;
    if (steps == 0) return;
    const int head = work.head / problem.group_size();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      const int first_key = (work.last_tile() - step) * Config::kBlockK;
      if (!kValues && step == max(steps - queue.kLeadTiles, 0) && (!Config::kPaged || elected())) queue.ask_for_more();
      if constexpr (Config::kPaged) {
        gather_tile(tiles[state.stage], pipeline, state, problem.geometry, kValues ? problem.v : problem.k,
                    kValues ? problem.head_dim_v : problem.head_dim, work.sequence, head, first_key);
      } else {
        const Origin origin = key_origin(work.sequence, first_key, head);
        fetch_tile(tiles[state.stage], kValues ? arguments.v : arguments.k, origin, pipeline.producer_acquire(state));
      }
    }
  }
}

template <class Config>
FA_DEVICE void produce_forward(const ForwardArguments& arguments, ForwardStorage<Config>& shared, int warp) {
  if (warp == 0) {
    if (elected()) schedule_forward(arguments, shared);
  } else if (Config::kPaged || elected()) {
    if (warp == 1) load_kv<Config, false>(arguments, shared.queue, shared.k, shared.k_pipeline);
    if (warp == 2) load_kv<Config, true>(arguments, shared.queue, shared.v, shared.v_pipeline);
  }
}

}  // namespace fa::sm90
