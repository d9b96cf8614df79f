// Loads K in an instance with a boolean mask or a bias. Each stage of K comes with its step's place and its bias.
#pragma once

#include "nvidia/sm90/forward/config.cuh"

namespace fa::sm90 {

// A whole warp calls this.
template <class Config>
FA_DEVICE void load_keys_and_masks(const ForwardArguments& arguments, ForwardStorage<Config>& shared) {
  using Storage = ForwardStorage<Config>;
  const Problem& problem = arguments.problem;
  if (elected()) prefetch_map(arguments.k);
  PipelineState<Config::kStages> state;
  for (uint32_t number = 0;; ++number) {
    const auto& work = shared.queue.wait_for(number);
    const int steps = work.walk.steps();
    if (steps == 0) return;
    const int head_k = work.head / problem.group_size();
    ListReader<Streams::kKeys, Config::kBlockK> reader;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      if (step == max(steps - shared.queue.kLeadTiles, 0) && elected()) shared.queue.ask_for_more();
      int first_key = work.walk.first_row(step), slot = kWhole;
      if constexpr (Storage::kListed) {
        const auto entry = reader.entry(work.list, work.walk.tile(step));
        first_key = entry.first_row();
        slot = reader.look_up(entry, problem.mask_plan.cells, work, work.head, kGroupRows);
      }
      Barrier& full = shared.k_pipeline.producer_acquire(state);
      if constexpr (Storage::kListed) reader.describe(shared.steps[state.stage], first_key, slot);
      if (elected()) fetch_tile(shared.k[state.stage], arguments.k, key_origin(work.sequence, first_key, head_k), full);
      if constexpr (Storage::kStagesBias) {
        Barrier& bias_full = shared.bias_barrier(state.stage);
        if (!arguments.bias.staged) {
          bias_full.arrive_as_warp();
        } else if (elected()) {
          shared.bias[state.stage].fetch(arguments.bias, work.sequence.index, work.head, work.first_row, first_key,
                                         bias_full);
        }
      }
    }
  }
}

}  // namespace fa::sm90
