// The forward kernel's producer warpgroup: one warp schedules work and loads Q, one loads K, one loads V, and one
// divides each item among the consumer warps.
#pragma once

#include "nvidia/sm90/forward/config.cuh"
#include "nvidia/sm90/forward/load_masks.cuh"
#include "nvidia/sm90/forward/load_pages.cuh"

namespace fa::sm90 {

template <class Config>
FA_DEVICE void schedule_forward(const ForwardArguments& arguments, ForwardStorage<Config>& shared) {
  using Storage = ForwardStorage<Config>;
  using QTile = typename Storage::QTile;
  const Problem& problem = arguments.problem;
  prefetch_map(arguments.q);
  if (Storage::kStagesOut) prefetch_map(arguments.out);
  // The other warps wait for this thread's first item before they read what that kernel writes.
  if (arguments.order.tiles.list) wait_for_previous_kernel();
  if (arguments.order.parts.statistics) let_next_kernel_start();
  PipelineState<Config::kQStages> state;
  const auto describe = [&](typename Storage::Work& work, const ForwardItem& item) {
    const Sequence& sequence = item.sequence;
    work.slot = item.slot;
    work.seen = item.keys;
    if constexpr (ForwardStorage<Config>::kListed) {
      work.stream_listed(work.seen, problem.mask_plan.lists, item.head, item.tile);
    } else {
      work.stream(work.seen);
    }
    const int end = sequence.begin_k + sequence.len_k;
    const bool ends_in_zeros =
        (end == problem.geometry.rows_k && end > 0) || (arguments.ragged_maps && end >= Config::kBlockK);
    work.first_dead_row = ends_in_zeros ? Config::kBlockK : sequence.len_k - work.streamed_row(0);
  };
  const auto load = [&](const WorkTile& work) {
    const auto origin = [&](int part) {
      const Divisor& queries = arguments.order.packing.queries;
      const int row = part * Storage::kQPartRows;
      return query_origin(work.sequence, work.first_row + queries.remainder(row), work.head + queries.quotient(row));
    };
    for (int part = 0; part < Storage::kQParts && Storage::kQParts > 1; ++part)
      prefetch_tile<QTile>(arguments.q, origin(part));
    for (int part = 0; part < Storage::kQParts; ++part) {
      const Origin from = Storage::kQParts > 1 ? origin(part) : query_origin(work.sequence, work.first_row, work.head);
      Barrier& full = shared.q_pipeline[part].producer_acquire(state);
      full.arrive_expecting(QTile::kBytes / Storage::kQParts);
      load_tile(shared.q[state.stage], arguments.q, from, full, part * Storage::kQPartRows);
    }
    state.advance();
  };
  shared.queue.run_scheduler(ForwardSchedule{arguments.order, arguments.counter}, problem, describe, load);
  // Consumers wait only for Q, so the end of the work comes that way too.
  for (auto& pipeline : shared.q_pipeline) pipeline.producer_acquire(state).arrive();
}

template <class Config>
FA_DEVICE void divide_items(const ForwardArguments& arguments, ForwardStorage<Config>& shared) {
  using Storage = ForwardStorage<Config>;
  const Problem& problem = arguments.problem;
  const int warp = min(lane_index(), Storage::kWarps - 1);
  const PackedRow rows = arguments.order.packing.row(warp * kWarpRows);
  const int queries = min(arguments.order.packing.queries.value, kWarpRows);
  for (uint32_t number = 0, ended = false; !ended; ++number) {
    const auto& work = shared.queue.wait_for(number);
    ended = work.walk.empty();
    const WorkTile tile{work.sequence, work.head + rows.head, work.first_row + rows.query};
    if (lane_index() == warp && !ended) {
      WarpWork<Config>& own = shared.warp_work[number % Storage::kWarpWorkStages][warp];
      own.head = tile.head;
      own.first_query = tile.first_row;
      own.masking = {Mask(problem.window, tile.sequence), tile.first_row, queries};
      if constexpr (has_any(Config::kFeatures, kCacheMask)) {
        const Interval unchanged =
            arguments.unchanged.in_all(problem, arguments.order.packing, work, warp * kWarpRows, kWarpRows);
        const Interval seen = Mask(problem.window, tile.sequence).keys_of_all(tile.first_row, queries);
        own.masking = decltype(own.masking)(seen.overlap(unchanged));
      }
      own.variant = {problem, tile.sequence.index, tile.head};
      own.epilogue = epilogue_params(problem, tile);
      own.epilogue.slot = work.slot;
      if (!rows.live) own.epilogue.rows = 0;
    }
    __syncwarp();
    for (auto& pipeline : shared.q_pipeline)
      pipeline.producer_acquire(PipelineState<Config::kQStages>::after(number)).arrive_as_warp();
  }
}

// Loads K, or with kValues V. From pages that takes a whole warp, and otherwise one thread.
template <class Config, bool kValues, class Queue, class Tile>
FA_DEVICE void load_kv(const ForwardArguments& arguments, Queue& queue, Tile* tiles,
                       Pipeline<Config::kStages>& pipeline) {
  constexpr bool kPaged = has_any(Config::kFeatures, kPages);
  const Problem& problem = arguments.problem;
  const CUtensorMap& map = kValues ? arguments.v : arguments.k;
  if (!kPaged || (arguments.page_box_rows > 0 && elected())) prefetch_map(map);
  PipelineState<Config::kStages> state;
  for (uint32_t number = 0;; ++number) {
    const auto& work = queue.wait_for(number);
    const int steps = work.walk.steps();
    if (steps == 0) return;
    const int head = work.head / problem.group_size();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      const int first_key = work.streamed_row(step);
      if (!kValues && step == max(steps - queue.kLeadTiles, 0) && (!kPaged || elected())) queue.ask_for_more();
      Tile& tile = tiles[state.stage];
      if constexpr (kPaged) {
        const PagedKeys keys{problem.geometry, work.sequence, work.seen, head};
        if (arguments.page_box_rows > 0) {
          keys.load_boxes(tile, pipeline, state, map, arguments.page_box_rows, first_key);
        } else {
          keys.gather(tile, pipeline, state, kValues ? problem.v : problem.k,
                      kValues ? problem.head_dim_v : problem.head_dim, first_key);
        }
      } else {
        const Origin origin = arguments.ragged_maps ? ragged_key_origin(work.sequence, first_key, head, Tile::kRows)
                                                    : key_origin(work.sequence, first_key, head);
        fetch_tile(tile, map, origin, pipeline.producer_acquire(state));
      }
    }
  }
}

template <class Config>
FA_DEVICE void produce_forward(const ForwardArguments& arguments, ForwardStorage<Config>& shared, int warp) {
  if (warp == 0) {
    if (elected()) schedule_forward(arguments, shared);
  } else if (warp == 3) {
    divide_items(arguments, shared);
  } else if constexpr (has_any(Config::kFeatures, kTileMask | kBias)) {
    if (warp == 1) load_keys_and_masks(arguments, shared);
    if (warp == 2 && elected()) load_kv<Config, true>(arguments, shared.queue, shared.v, shared.v_pipeline);
  } else if (has_any(Config::kFeatures, kPages) || elected()) {
    if (warp == 1) load_kv<Config, false>(arguments, shared.queue, shared.k, shared.k_pipeline);
    if (warp == 2) load_kv<Config, true>(arguments, shared.queue, shared.v, shared.v_pipeline);
  }
}

}  // namespace fa::sm90
