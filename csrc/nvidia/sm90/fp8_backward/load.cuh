// The FP8 backward kernel's producer warpgroup: one warp schedules work and loads the resident tiles, one streams tiles
// with their terms and scales, and two may take the consumers' tiles of dQ to memory.
#pragma once

#include "nvidia/sm90/fp8_backward/config.cuh"

namespace fa::sm90 {

template <class Pass>
class QuantizedBackwardProducer {
  using Storage = QuantizedBackwardStorage<Pass>;
  using Work = typename Pass::Work;
  static constexpr bool kKeysResident = Pass::kKeysResident;

 public:
  FA_DEVICE QuantizedBackwardProducer(const QuantizedBackwardArguments& arguments, Storage& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  FA_DEVICE void run(int warp) {
    if (warp == 0) {
      if (elected()) schedule();
    } else if (warp == 1) {
      stream();
    } else if constexpr (Pass::kAddsDq) {
      write_dq(warp - 2);
    }
  }

 private:
  FA_DEVICE static int resident_row(const Work& work) {
    return (kKeysResident ? work.start.first_row_k : work.start.first_row_q) + work.first_row;
  }

  FA_DEVICE void schedule() {
    uint32_t items = 0;
    const auto describe = [&](Work& work) {
      const Mask mask(problem_.window, work.sequence);
      work.stream_operands(kKeysResident ? mask.queries_of_any(work.first_row, Pass::kResidentRows)
                                         : mask.keys_of_any(work.first_row, Pass::kResidentRows),
                           problem_.geometry, nullptr);
      if constexpr (Pass::kAddsDq) work.template join_sums<kOperandRows, Pass::kResidentRows>(problem_);
    };
    const auto load = [&](const Work& work) {
      const auto at = PipelineState<Storage::kResidentStages>::after(items);
      const Origin origin = row_major_origin(resident_row(work), work.head);
      if constexpr (Pass::kAddsDq) {
        prefetch_tile<typename Storage::ResidentTile>(arguments_.resident_qk.map, origin);
        prefetch_tile<typename Storage::ResidentTile>(arguments_.resident_dov.map, origin);
        prefetch_tile<decltype(shared_.dq.keys)>(arguments_.k_bf16, origin);
      }
      fetch_sides(shared_.resident[at.stage], arguments_.resident_qk, arguments_.resident_dov, origin,
                  shared_.resident_pipeline.producer_acquire(at));
      if constexpr (Pass::kAddsDq) {
        fetch_tile(shared_.dq.keys, arguments_.k_bf16, origin,
                   shared_.dq_barriers.key_pipeline.producer_acquire(PipelineState<1>::after(items)));
      }
      ++items;
    };
    shared_.queue.run_scheduler(arguments_.schedule, problem_, describe, load);
    // The stream must not go on before the passes that this one has overtaken end.
    wait_for_previous_kernel();
  }

  template <class Tile, int kCount>
  FA_DEVICE static void fetch_sides(Tile (&tiles)[kCount], const MappedOperand& first, const MappedOperand& second,
                                    const Origin& origin, Barrier& filled) {
    filled.arrive_expecting(kCount * Tile::kBytes);
    load_tile(tiles[0], first.map, origin, filled);
    if constexpr (kCount > 1) load_tile(tiles[1], second.map, origin, filled);
  }

  // Calls visit(head, row) for each streamed tile of an item, with its place in the operands.
  template <class Visit>
  FA_DEVICE void for_each_tile(const Work& work, Visit visit) const {
    const int group_size = problem_.group_size();
    const int first_row = kKeysResident ? work.start.first_row_q : work.start.first_row_k;
    const int head_k = kKeysResident ? work.head : work.head / group_size;
    for_each_step<Pass>(work, group_size, [&](int head, int first_column) {
      visit(kKeysResident ? head : head_k, first_row + first_column);
    });
  }

  // Lane 4 g + i works out field i of warpgroup g's StepScales: a streamed scale, for S and dP times a resident one.
  FA_DEVICE void stream() {
    const int field = lane_index() % 4, group = lane_index() / 4 % Storage::kGroups;
    const QuantizedOperand& streamed = (field == 0   ? arguments_.streamed_qk
                                        : field == 1 ? arguments_.streamed_dov
                                        : field == 2 ? arguments_.qk_transposed
                                                     : arguments_.dov_transposed)
                                           .operand;
    const QuantizedOperand& resident = (field == 0 ? arguments_.resident_qk : arguments_.resident_dov).operand;
    uint32_t steps = 0;
    for (uint32_t number = 0; !shared_.queue.wait_for(number).walk.empty(); ++number) {
      const Work& work = shared_.queue[number];
      float factor = field == 0 && !Pass::kModifiesScores ? problem_.scale * kLog2e : 1.f;
      // A third warpgroup's rows may lie past the end of the operand.
      const int own_row = min(resident_row(work) + group * kGroupRows, resident.rows - 1);
      if (field < 2 && work.has_operands()) factor *= *resident.scale_at(work.head, own_row);
      const int64_t tiles = int64_t{work.walk.steps()} * (kKeysResident ? problem_.group_size() : 1);
      int until_asking = static_cast<int>(clamp_to<int64_t>(tiles - shared_.queue.kLeadTiles, 0, INT32_MAX));
      for_each_tile(work, [&](int head, int first_row) {
        if (until_asking-- == 0 && elected()) shared_.queue.ask_for_more();
#pragma unroll 1
        for (int row = first_row; row < first_row + kOperandRows; row += kStepRows) {
          fetch_step(work, head, row, factor * (work.has_operands() ? *streamed.scale_at(head, row) : 1.f),
                     PipelineState<Storage::kStepStages>::after(steps));
          if (row == first_row)
            fetch_transposed(head, row, PipelineState<Storage::kTransposedStages>::after(steps / kStepsPerTile));
          steps = Storage::step_after(steps);
        }
      });
    }
  }

  FA_DEVICE void fetch_transposed(int head, int row, const PipelineState<Storage::kTransposedStages>& at) {
    Barrier& filled = shared_.transposed_pipeline.producer_acquire(at);
    if (elected()) {
      fetch_sides(shared_.transposed[at.stage], Pass::kNeedsDs ? arguments_.qk_transposed : arguments_.dov_transposed,
                  arguments_.dov_transposed, transposed_origin(row, head), filled);
    }
  }

  FA_DEVICE void fetch_step(const Work& work, int head, int row, float scale,
                            const PipelineState<Storage::kStepStages>& at) {
    constexpr int kRounds = kKeysResident ? kStepRows / kWarpSize : 0;
    QueryTerms queries[max_of(kRounds, 1)];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      queries[round] = read_query_terms(arguments_, work, head, row + round * kWarpSize + lane_index());
    }
    Barrier& filled = shared_.step_pipeline.producer_acquire(at);
    if (elected()) {
      fetch_sides(shared_.rows[at.stage], arguments_.streamed_qk, arguments_.streamed_dov, row_major_origin(row, head),
                  filled);
    }
    auto& terms = shared_.terms[at.stage];
    if (lane_index() < 4 * Storage::kGroups) reinterpret_cast<float*>(terms.scales)[lane_index()] = scale;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int place = terms.columns.place_of(round * kWarpSize + lane_index());
      terms.columns.score[place] = queries[round].score;
      terms.columns.dp[place] = queries[round].dp;
    }
    __syncwarp();
    filled.arrive_as_warp();
  }

  FA_DEVICE void write_dq(int group) {
    DqWriter<kOperandRows, Pass::kResidentRows, kStepsPerTile, true> writer(
        problem_, arguments_.gradients, arguments_.dq_sums, shared_.dq.staged[group],
        shared_.dq_barriers.handover[group]);
    for (uint32_t number = 0; !shared_.queue.wait_for(number).walk.empty(); ++number) {
      const auto& work = shared_.queue[number];
      for_each_step<Pass>(work, problem_.group_size(), [&](int head, int first_query) {
        writer.take(work, head, first_query, group, 0, group * kPanelChannels);
      });
      writer.end_item();
    }
  }

  const QuantizedBackwardArguments& arguments_;
  const Problem& problem_;
  Storage& shared_;
};

}  // namespace fa::sm90
