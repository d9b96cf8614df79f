// The quantized forward kernel's producer warpgroup: one warp schedules work and loads Q, one streams K and V, one
// fetches each item's terms, and one may transpose V.
#pragma once

#include "nvidia/sm90/fp8_forward/config.cuh"

namespace fa::sm90 {

template <class Config>
class QuantizedForwardProducer {
  using Storage = QuantizedForwardStorage<Config>;
  using Work = typename Storage::Work;

 public:
  FA_DEVICE QuantizedForwardProducer(const QuantizedForwardArguments& arguments, Storage& shared)
      : arguments_(arguments), problem_(arguments.problem), operands_(arguments.operands), shared_(shared) {}

  FA_DEVICE void run(int warp) {
    if (warp == 2) {
      fetch_terms();
    } else if (warp == 3) {
      if (kernel_transposes_v()) shared_.transposer.run(problem_, operands_.v, arguments_.transpose);
    } else if (elected()) {
      if (warp == 0) schedule();
      if (warp == 1) stream_tiles();
    }
  }

 private:
  FA_DEVICE bool kernel_transposes_v() const { return transposes_v<Config>(arguments_); }
  FA_DEVICE bool has_scales(const Work& work) const { return work.has_operands() && !kernel_transposes_v(); }

  FA_DEVICE void schedule() {
    PipelineState<Storage::kItemStages> at;
    const auto serves = [&](const Sequence& sequence) {
      return sequence.len_k == 0 || !operands_.paged_rows_k || operands_.paged_rows_k[sequence.index] >= 0;
    };
    const auto describe = [&](Work& work) {
      // A sequence's first tile is its short one: under a causal mask, that has the fewest keys to waste its rows on.
      const int spare = (round_up(work.sequence.len_q, Config::kBlockQ) - work.sequence.len_q) & -kWarpRows;
      const int rows = Config::kBlockQ - (work.first_row == 0 ? spare : 0);
      work.first_row = max(work.first_row - spare, 0);
      const Interval keys = Mask(problem_.window, work.sequence).keys_of_any(work.first_row, rows);
      work.stream_operands(keys, problem_.geometry, operands_.paged_rows_k);
      work.variant = Variant<Config::kFeatures>(problem_, work.sequence.index, work.head);
      work.epilogue = epilogue_params(problem_, work);
      work.epilogue.rows = min(work.epilogue.rows, rows);
    };
    const auto load = [&](const Work& work) {
      const Origin origin = operands_.in_place ? query_origin(work.sequence, work.first_row, work.head)
                                               : row_major_origin(work.start.first_row_q + work.first_row, work.head);
      fetch_tile(shared_.q[at.stage], arguments_.q, origin, shared_.items.wait_until_early_part_is_free(at));
      at.advance();
    };
    shared_.queue.run_scheduler(arguments_.schedule, problem_, describe, load, serves);
  }

  // Each item's key tiles go from the last to the first. The block's first step has zeros for V, and its last for K.
  FA_DEVICE void stream_tiles() {
    uint32_t step = 0;
    Origin values = transposed_origin(kBeyondOperands, 0);
    const auto fetch = [&](const Origin& keys, float2 scales) {
      const auto at = PipelineState<Config::kStages>::after(step);
      shared_.steps.wait_until_early_part_is_free(at.after(step++ + Storage::kHoldsKeys));
      Barrier& filled = shared_.steps.full[at.stage];
      load_tile(shared_.v[at.stage], arguments_.v, values, filled);
      if (!Storage::kHoldsKeys) shared_.steps.producer_acquire(at);
      shared_.k_scales[at.stage] = scales;
      filled.arrive_expecting(shared_.k[0].kBytes + shared_.v[0].kBytes);
      load_tile(shared_.k[at.stage], arguments_.k, keys, filled);
    };
    for (uint32_t number = 0; !shared_.queue.wait_for(number).walk.empty(); ++number) {
      const Work& work = shared_.queue[number];
      const int head = work.head / problem_.group_size();
#pragma unroll 1
      for (int tile = work.walk.steps() - 1; tile >= 0; --tile) {
        if (tile == min(work.walk.steps(), shared_.queue.kLeadTiles) - 1) shared_.queue.ask_for_more();
        const int key = work.first_key(tile), row = work.start.first_row_k + key;
        fetch(operands_.in_place ? key_origin(work.sequence, key, head) : row_major_origin(row, head),
              has_scales(work) ? *reinterpret_cast<const float2*>(operands_.k.scale_at(head, row)) : float2{1.f, 1.f});
        if (kernel_transposes_v() && work.has_operands()) arguments_.transpose.wait_for(operands_.v, head, row);
        values = transposed_origin(row, head);
      }
    }
    if (step > 0) fetch(row_major_origin(kBeyondOperands, 0), {});
  }

  FA_DEVICE void fetch_terms() {
    for (uint32_t number = 0;; ++number) {
      const Work& work = shared_.queue.wait_for(number);
      const auto at = PipelineState<Storage::kItemStages>::after(number);
      Barrier& filled = shared_.items.producer_acquire(at);
      auto& terms = shared_.terms[at.stage];
      const int tiles = uniform(work.walk.steps());
      terms.tiles = tiles;
      if (tiles > 0) fill_terms(work, terms);
      __syncwarp();
      filled.arrive_as_warp();
      // No Q comes after the last item.
      if (tiles == 0) return filled.arrive_as_warp();
    }
  }

  FA_DEVICE void fill_terms(const Work& work, typename Storage::Terms& terms) const {
    const int rows = has_scales(work) ? work.epilogue.rows : 0;
    const fa::QueryTerms* source = operands_.terms.at(work.head, work.start.first_row_q + work.first_row);
    const int64_t pair = int64_t{work.sequence.index} * problem_.heads_k + work.head / problem_.group_size();
    const float scale_log2 = work.variant.scale_log2;
#pragma unroll
    for (int first = 0; first < Config::kBlockQ; first += kWarpSize) {
      const int row = first + lane_index();
      const fa::QueryTerms raw = row < rows ? source[row] : fa::QueryTerms{1.f, 0.f};
      terms.rows[row] = {Storage::kHasStages ? raw.scale : raw.scale * scale_log2, raw.shift * scale_log2};
    }
#pragma unroll
    for (int first = 0; first < Storage::kWidth; first += kWarpSize) {
      const int channel = first + lane_index();
      terms.v_scales[channel] = rows > 0 ? operands_.v_scales[pair * Storage::kWidth + channel] : 1.f;
    }
    const int group = lane_index(), first_row = work.first_row + group * kGroupRows;
    if (group >= Storage::kGroups) return;
    const Mask mask(problem_.window, work.sequence);
    const Interval all = mask.keys_of_all(first_row, kGroupRows), any = mask.keys_of_any(first_row, kGroupRows);
    terms.unmasked[group] = {work.tiles_below(ceil_div(all.begin, kOperandRows)),
                             work.tiles_below(all.end / kOperandRows)};
    const bool live = group * kGroupRows < work.epilogue.rows;
    terms.seen_tiles[group] = live ? max(work.tiles_below(ceil_div(any.end, kOperandRows)), 1) : 0;
  }

  const QuantizedForwardArguments& arguments_;
  const Problem& problem_;
  const ForwardOperands& operands_;
  Storage& shared_;
};

}  // namespace fa::sm90
