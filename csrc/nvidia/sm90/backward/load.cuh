// The backward kernel's producer warpgroup: one warp schedules work and loads the resident tiles, one streams, and two
// take the consumers' tiles of dQ to memory.
#pragma once

#include "nvidia/sm90/backward/config.cuh"
#include "nvidia/sm90/backward/preprocess.cuh"

namespace fa::sm90 {

// The rows after a ragged sequence belong to the next one, and TMA would overwrite them.
template <class Pass>
FA_DEVICE bool leaves_by_tma(const Problem& problem, const WorkTile& work) {
  return !problem.geometry.cu_seqlens_k || work.first_row + Pass::kResidentRows <= work.sequence.owned_k;
}

// Sends off the dV and dK that the consumers stage for an item. That frees its buffer of K.
template <class Pass>
FA_DEVICE void send_gradients(const BackwardArguments& arguments, BackwardStorage<Pass>& shared, uint32_t number) {
  const auto& work = shared.queue[number];
  const Origin origin = key_origin(work.sequence, work.first_row, work.head);
  const bool sends = work.part < 0 && leaves_by_tma<Pass>(arguments.problem, work);
  shared.gradient_pipeline.consumer_wait(PipelineState<1>::after(number));
  fence_for_async_readers();
  if (sends) {
    start_storing(shared.staged_dv(), arguments.dv, origin);
    start_storing(shared.resident_qk[number % BackwardStorage<Pass>::kResidentQkStages], arguments.dk, origin);
    wait_until_boxes_are_read<1>();
  }
  shared.gradient_pipeline.empty[0].arrive();
  wait_until_boxes_are_read();
}

template <class Pass>
FA_DEVICE void schedule_backward(const BackwardArguments& arguments, BackwardStorage<Pass>& shared) {
  using Storage = BackwardStorage<Pass>;
  const Problem& problem = arguments.problem;
  uint32_t items = 0;
  const auto describe = [&](typename Pass::Work& work, const BackwardItem& item) {
    Interval rows = Mask(problem.window, work.sequence).met_by_any<Pass::kStreams>(work.first_row, Pass::kResidentRows);
    if constexpr (Pass::kKeysResident)
      rows = work.take_part(arguments.parts, item.last_part, rows, Pass::kStreamedRows);
    if constexpr (Pass::kListed) {
      const int head = Pass::kKeysResident ? work.head * arguments.group_size : work.head;
      const int tile = static_cast<uint32_t>(work.first_row) / Pass::kResidentRows;
      if (!work.stream_listed(rows, problem.mask_plan.lists, head, tile)) {
        // With no streamed rows at all, the gradients are zeros whatever the hidden rows hold.
        (Pass::kKeysResident ? work.sequence.len_q : work.sequence.len_k) = 0;
        work.stream_listed({}, problem.mask_plan.lists, head, tile);
      }
    } else {
      work.stream(rows);
    }
    if constexpr (Pass::kAddsDq) work.template join_sums<Pass::kStreamedRows, Pass::kResidentRows>(problem);
  };
  const auto send_latest = [&] {
    if constexpr (Pass::kAddsDq) {
      if (items > 0) send_gradients(arguments, shared, items - 1);
    }
  };
  const auto load = [&](const WorkTile& work) {
    const Origin origin = (Pass::kKeysResident ? key_origin : query_origin)(work.sequence, work.first_row,
                                                                            work.head / arguments.parts.of_heads);
    const auto qk_state = PipelineState<Storage::kResidentQkStages>::after(items);
    const auto dov_state = PipelineState<Storage::kResidentDovStages>::after(items);
    if (Pass::kAddsDq && Storage::kResidentDovStages == 1) {
      prefetch_tile<typename Storage::ResidentDov>(arguments.resident_dov, origin);
    }
    const auto fetch_qk = [&] {
      fetch_tile(shared.resident_qk[qk_state.stage], arguments.resident_qk, origin,
                 shared.resident_qk_pipeline.full[qk_state.stage]);
    };
    constexpr bool kWaitsForDk = Pass::kAddsDq && Storage::kResidentQkStages == 1;
    if (!Pass::kAddsDq) shared.resident_qk_pipeline.producer_acquire(qk_state);
    kWaitsForDk ? prefetch_tile<typename Storage::ResidentQk>(arguments.resident_qk, origin) : fetch_qk();
    fetch_tile(shared.resident_dov[dov_state.stage], arguments.resident_dov, origin,
               shared.resident_dov_pipeline.producer_acquire(dov_state));
    send_latest();
    if (kWaitsForDk) fetch_qk();
    ++items;
  };
  shared.queue.run_scheduler(arguments.schedule, problem, describe, load);
  send_latest();
  // The stream must not go on before the kernels that this one has overtaken end.
  wait_for_previous_kernel();
}

// Reads the terms of query(0) and so on. Returns whether the whole warp has found its deltas known.
template <int kCount, class Query>
FA_DEVICE bool read_query_terms(QueryTerms (&terms)[kCount], const BackwardArguments& arguments,
                                const Sequence& sequence, int head, Query query) {
  float lse[kCount], delta[kCount];
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const int row = sequence.begin_q + query(index);
    const bool live = query(index) < sequence.len_q;
    lse[index] = live ? *arguments.problem.lse.at(sequence.batch_q, row, head) : kInfinity;
    delta[index] = live ? read_delta(arguments.gradients.delta.at(sequence.batch_q, row, head)) : 0.f;
  }
  bool known = true;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    terms[index] = {-backward_offset(lse[index]), -delta[index]};
    known &= __float_as_uint(delta[index]) != kUnknownDelta;
  }
  return __all_sync(kAllLanes, known);
}

// Publishes step `number` of the block, which is at `place` in its item's list. Returns its first streamed row.
template <class Pass, class Reader>
FA_DEVICE int publish_step(const BackwardArguments& arguments, StepRing& ring, uint32_t number,
                           const typename Pass::Work& work, int head, Reader& reader, uint32_t place) {
  const Problem& problem = arguments.problem;
  const auto entry = reader.entry(work.list, place);
  auto& steps = ring.steps[number % ring.kSlots];
  if constexpr (Pass::kAddsDq) {
    steps[lane_index() % 2].dq_turn = listed_turn<Pass::kStreamedRows, Pass::kResidentRows>(
                                          problem, arguments.key_lists, work, head, entry.first_row())
                                          .word;
  }
  reader.describe(steps, entry.first_row(),
                  reader.look_up(entry, problem.mask_plan.cells, work, head, Pass::kSharesRows ? 0 : kGroupRows));
  ring.published[number % ring.kSlots].arrive_as_warp();
  return entry.first_row();
}

template <class Pass>
FA_DEVICE void load_bias(const BiasSource& source, BackwardStorage<Pass>& shared, uint32_t number, const WorkTile& work,
                         int head, int first_query) {
#pragma unroll 1
  for (int group = 0; group < shared.kGroups; ++group) {
    Barrier& full = shared.bias_pipeline[group].producer_acquire(PipelineState<1>::after(number));
    if (elected()) {
      shared.bias[group].fetch(source, work.sequence.index, head, first_query, work.first_row + group * kGroupRows,
                               full);
    }
  }
}

template <class Pass>
FA_DEVICE void stream_backward(const BackwardArguments& arguments, BackwardStorage<Pass>& shared) {
  using Storage = BackwardStorage<Pass>;
  constexpr int kRounds = Pass::kKeysResident ? ceil_div(Pass::kStreamedRows, kWarpSize) : 0;
  const int group_size = arguments.group_size;
  const float score_unit = Pass::kSeedsGemms ? arguments.inverse_scale_log2 : 1.f;
  PipelineState<Storage::kQkStages> qk_state;
  PipelineState<Storage::kDovStages> dov_state;
  uint32_t steps_taken = 0;
  for (uint32_t number = 0; !shared.queue.wait_for(number).walk.empty(); ++number) {
    const auto& work = shared.queue[number];
    PresentIf<Pass::kListed, ListReader<Pass::kStreams, Pass::kStreamedRows>> reader;
    const int64_t steps = int64_t{work.walk.steps()} * (Pass::kKeysResident ? group_size : 1);
    int steps_left = static_cast<int>(clamp_to<int64_t>(steps, shared.queue.kLeadTiles, INT32_MAX));
    for_each_step<Pass>(work, group_size, [&](int head, int first_column) {
      if (steps_left-- == shared.queue.kLeadTiles && elected()) shared.queue.ask_for_more();
      if constexpr (Pass::kListed) {
        first_column = publish_step<Pass>(arguments, shared.ring, steps_taken, work, head, reader,
                                          static_cast<uint32_t>(first_column) / Pass::kStreamedRows);
      }
      const Origin origin = Pass::kKeysResident ? query_origin(work.sequence, first_column, head)
                                                : key_origin(work.sequence, first_column, head / group_size);
      QueryTerms terms[max_of(kRounds, 1)];
      const auto query = [&](int round) { return first_column + round * kWarpSize + lane_index(); };
      while (Pass::kKeysResident && !read_query_terms(terms, arguments, work.sequence, head, query)) continue;
      Barrier& qk_full = shared.qk_pipeline.producer_acquire(qk_state);
      if (elected()) fetch_tile(shared.streamed_qk[qk_state.stage], arguments.streamed_qk, origin, qk_full);
      if constexpr (Pass::kKeysResident) {
        auto& columns = shared.columns[qk_state.stage];
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          const int column = round * kWarpSize + lane_index();
          if (column >= Pass::kStreamedRows) continue;
          columns.score[columns.place_of(column)] = terms[round].score * score_unit;
          columns.dp[columns.place_of(column)] = terms[round].dp;
        }
        __syncwarp();
        qk_full.arrive_as_warp();
      }
      Barrier& dov_full = shared.dov_pipeline.producer_acquire(dov_state);
      if (elected()) fetch_tile(shared.streamed_dov[dov_state.stage], arguments.streamed_dov, origin, dov_full);
      if constexpr (Pass::kStagesBias) {
        if (arguments.bias.staged) load_bias(arguments.bias, shared, steps_taken, work, head, first_column);
      }
      ++steps_taken;
      qk_state.advance();
      dov_state.advance();
    });
  }
}

template <class Pass>
FA_DEVICE void write_dq(const BackwardArguments& arguments, BackwardStorage<Pass>& shared, int group) {
  constexpr bool kSplitsQueries = BackwardStorage<Pass>::kDqSplitsQueries;
  const Problem& problem = arguments.problem;
  DqWriter<Pass::kStreamedRows, Pass::kResidentRows> writer(problem, arguments.gradients, arguments.dq_sums,
                                                            shared.exchange.dq[group], shared.dq_handover[group]);
  const int row = kSplitsQueries ? group * kGroupRows : 0, channel = kSplitsQueries ? 0 : group * kPanelChannels;
  uint32_t steps_taken = 0;
  for (uint32_t number = 0; !shared.queue.wait_for(number).walk.empty(); ++number) {
    const auto& work = shared.queue[number];
    for_each_step<Pass>(work, arguments.group_size, [&](int head, int first_query) {
      if constexpr (Pass::kListed) {
        const ListedStep& step = shared.ring.wait_for(steps_taken++, group);
        const DqTurn turn{step.dq_turn};
        writer.take_turn(work, head, step.first_row, group, row, channel, turn.is_first(), turn.is_last(),
                         [&] { return turn.earlier(); });
      } else {
        writer.take(work, head, first_query, group, row, channel);
      }
    });
    writer.end_item();
  }
}

template <class Pass>
FA_DEVICE void produce_backward(const BackwardArguments& arguments, BackwardStorage<Pass>& shared, int warp) {
  if (warp == 0) {
    if (elected()) schedule_backward(arguments, shared);
  } else if (warp == 1) {
    stream_backward(arguments, shared);
  } else if constexpr (Pass::kAddsDq) {
    write_dq(arguments, shared, warp - 2);
  }
}

}  // namespace fa::sm90
