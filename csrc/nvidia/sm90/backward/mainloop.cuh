// Consumer warpgroups with 64 resident rows each. They ping-pong, so that one's GEMMs run during the other's
// arithmetic: on issuing S in the pass for dQ, and on storing dS in the pass that does everything.
#pragma once

#include "nvidia/sm90/backward/read_ahead.cuh"

namespace fa::sm90 {

// Turns S and dP, which have been issued into `p` and `ds`, into P and dS. P comes out dropped; dV is rescaled at the
// end.
template <class Pass, class ScoreTile>
FA_DEVICE void differentiate(BackwardGroup<Pass>& own, const PassStep<Pass>& step, ScoreTile& p, ScoreTile& ds) {
  // P = exp(S - LSE) while dP runs, unless a variant needs dP first. Then dS = P (dP - delta).
  const auto survivors = own.draw_survivors(step);
  const auto finish_dp = [&] {
    wait_for_gemms<0>(ds);
    if (!Pass::kAddsDq) own.release_dov();
    if (step.last) own.release_resident_dov();
    own.drop(ds, survivors);
    own.subtract_delta(ds);
  };
  wait_for_gemms<!Pass::kStagesNeedDp>(p);
  if (!Pass::kAddsDq && step.last) own.release_resident_qk();
  if (Pass::kStagesNeedDp) finish_dp();
  BiasTerms<Pass::Config::kFeatures, Pass::kKeysResident, BackwardGroup<Pass>::kBlocks> bias_terms(own.problem);
  const bool adds_terms = bias_terms.wanted() && !(Pass::kStagesBias && own.arguments.adds_whole_tiles);
  if (adds_terms) bias_terms.keep(p, ds);
  own.exponentiate(step, p, ds);
  if (!Pass::kStagesNeedDp) finish_dp();
  own.multiply(ds, p);
  if (adds_terms) bias_terms.add(p, ds, own.position(step), step.work.sequence.len_q);
  if (Pass::kAddsDq) own.drop(p, survivors);
}

// For the pass that keeps the queries.
template <class Pass>
class DqConsumer {
  using Group = BackwardGroup<Pass>;
  static constexpr DType kDType = Pass::Config::kDType;

 public:
  FA_DEVICE explicit DqConsumer(Group& own) : own_(own) {
    if (own.group == 0) ping_pong_signal(0);
  }

  FA_DEVICE void open_item(const WorkTile&) { own_.wait_for_resident_qk(); }

  FA_DEVICE void take_step(PassStep<Pass>& step) {
    typename Group::ScoreTile p, ds;
    typename Group::Operands ds_operands;
    // Issue S and dP.
    own_.wait_for_qk();
    own_.clear_dead_columns(step);
    ping_pong_wait(own_.group);
    own_.start_scores(p, own_.resident_qk(), own_.streamed_qk());
    own_.load_bits(step);
    own_.wait_for_resident_dov();
    own_.wait_for_dov();
    own_.start_scores(ds, own_.resident_dov(), own_.streamed_dov());
    ping_pong_signal(1 - own_.group);

    differentiate(own_, step, p, ds);

    // dQ += dS K.
    pack_tile<kDType>(ds_operands, ds);
    start_gemm_rs<kDType>(dq_, ds_operands, own_.streamed_qk().mn_major(), !step.first);
    wait_for_gemms<0>(dq_, ds_operands);
    own_.release_qk();
  }

  FA_DEVICE void end_item(const WorkTile& work) {
    const Problem& problem = own_.problem;
    store_gradient<Pass>(problem, work, own_.warp_row(), dq_, problem.scale, own_.arguments.gradients.dq,
                         problem.head_dim);
  }

 private:
  Group& own_;
  Accumulator dq_[Pass::Config::kHeadDim / 8] = {};
};

// For the pass that keeps the keys, and finds all three gradients.
//
// dQ needs the dS of both warpgroups. The first runs half a step ahead, so it finds the dQ of the step before, and
// catches up when the item ends. Two dS buffers suffice: ping-pong lets a warpgroup store only after the other's dQ
// from that buffer.
template <class Pass>
class FullConsumer {
  using Config = typename Pass::Config;
  using Storage = BackwardStorage<Pass>;
  using Group = BackwardGroup<Pass>;
  static constexpr DType kDType = Config::kDType;
  using DqPart = Accumulator[min_of(Config::kHeadDim, kPanelChannels) / 8];

 public:
  FA_DEVICE explicit FullConsumer(Group& own) : own_(own), shared_(own.shared) {}

  FA_DEVICE void open_item(const typename Pass::Work& work) {
    if (!Pass::kListed) place_ = uniform_copy(work.place);
    own_.wait_for_resident_qk();
    own_.wait_for_resident_dov();
    // Keys past the sequence's end would spoil dQ, which sums over them.
    const int begin = max(uniform(work.sequence.len_k - work.first_row), own_.group * kGroupRows);
    const int end = (own_.group + 1) * kGroupRows;
    if (begin < end) {
      own_.resident_qk().clear_rows(begin, end, own_.group);
      own_.resident_dov().clear_rows(begin, end, own_.group);
    }
  }

  FA_DEVICE void take_step(PassStep<Pass>& step) {
    typename Group::ScoreTile p, ds;
    typename Group::Operands p_operands, ds_operands;
    const bool has_dq = !leads() || !step.first;

    // Issue S and dP, and turn them into P and dS.
    own_.wait_for_qk();
    own_.clear_dead_columns(step);
    own_.wait_for_dov();
    HeldTerms terms;
    if (Pass::kReadsAhead) terms.load(shared_.columns[own_.qk_state().stage].score, 0);
    own_.start_scores(p, own_.resident_qk(), own_.streamed_qk());
    own_.load_bits(step);
    own_.start_scores(ds, own_.resident_dov(), own_.streamed_dov(), false);
    if constexpr (Pass::kReadsAhead) {
      differentiate_ahead(own_, step, terms, p, ds);
    } else {
      differentiate(own_, step, p, ds);
    }

    // Store dS for both warpgroups, and issue dV += P^T dO.
    pack_tile<kDType>(ds_operands, ds);
    if (step.first) shared_.gradient_pipeline.producer_acquire(PipelineState<1>::after(own_.items));
    if (has_dq) ping_pong_wait(own_.group);
    shared_.exchange.ds[own_.steps_taken % 2].store_operands(ds_operands, own_.warp_row());
    pack_tile<kDType>(p_operands, p);
    start_gemm_rs<kDType>(dv_, p_operands, own_.streamed_dov().mn_major(), !step.first);
    fence_for_async_readers();
    ping_pong_signal(1 - own_.group);
    if (!leads()) sync_group(own_.group);

    // Issue dQ = dS K and then dK += dS^T Q, so that dQ is staged while dK runs. dQ runs even when it is not wanted:
    // the assembler would take the GEMMs one at a time around a branch.
    DqPart dq;
    start_dq(dq);
    start_gemm_rs<kDType>(dk_, ds_operands, own_.streamed_qk().mn_major(), !step.first);

    // As each GEMM ends: release dO, stage dQ for its writer, release Q.
    wait_for_gemms<2>(dv_, p_operands);
    own_.release_dov();
    wait_for_gemms<1>(dq);
    if (!leads() && step.last) shared_.last_dq_done.arrive_as_warp();
    const int dq_tile = Pass::kListed ? step.listed.dq_turn : step.first_column;
    if (has_dq) stage_dq(dq, leads() ? latest_dq_tile_ : dq_tile);
    latest_dq_tile_ = dq_tile;
    wait_for_gemms<0>(dk_, ds_operands);
    own_.release_qk();

    if (Pass::kStagesBias && own_.arguments.adds_whole_tiles) {
      add_ds_tile<kDType>(
          own_.problem, shared_.exchange.ds[own_.steps_taken % 2], own_.warp_row(),
          {step.work.sequence.index, step.head, step.first_column, step.work.first_row + own_.warp_row()});
    }
  }

  FA_DEVICE void end_item(const typename Pass::Work& work) {
    DqPart dq;
    if (leads()) {
      ping_pong_wait(own_.group);
      start_dq(dq);
      wait_for_gemms<0>(dq);
      shared_.last_dq_done.arrive_as_warp();
    }
    if (uniform(work.part) >= 0) {
      own_.store_dv(work, dv_);
      own_.store_dk(work, dk_);
      __syncwarp();
    } else {
      stage_gradients(work);
    }
    shared_.gradient_pipeline.full[0].arrive_as_warp();
    if (leads()) stage_dq(dq, latest_dq_tile_);
  }

 private:
  FA_DEVICE bool leads() const { return own_.group == 0; }
  FA_DEVICE uint32_t dq_parity() const { return (own_.steps_taken - leads()) % 2; }

  FA_DEVICE DqRows dq_rows() const { return {shared_.exchange.dq[own_.group], own_.warp % kGroupWarps * kWarpRows}; }

  FA_DEVICE void start_dq(DqPart& dq) {
    begin_gemms();
    start_gemm_ss<kDType, Pass::kResidentRows>(
        dq, shared_.exchange.ds[dq_parity()].mn_major(Storage::kDqSplitsQueries ? own_.group : 0),
        own_.resident_qk().mn_major(Storage::kDqSplitsQueries ? 0 : own_.group));
  }

  // `tile` is the first query, or with lists the word of a DqTurn.
  FA_DEVICE void stage_dq(const DqPart& dq, int tile) {
    const DqRows rows = Pass::kReadsAhead ? dq_rows_ : dq_rows();
    DqHandover& handover = shared_.dq_handover[own_.group];
    handover.offered.wait(dq_parity());
    if (Pass::kListed ? DqTurn{tile}.is_last() : place_.is_last(tile)) {
      rows.finish<kDType>(dq, Pass::kListed ? DqTurn{tile}.is_first() : place_.is_first(tile), own_.problem.scale);
    } else {
      rows.store(dq, Storage::kDqSplitsQueries || leads() ? kPanelChannels : Config::kHeadDim - kPanelChannels);
    }
    __syncwarp();
    handover.staged.arrive_as_warp();
  }

  // dV leaves through the buffers of dS, and dK through that of K, once the last dQ has read both.
  FA_DEVICE void stage_gradients(const typename Pass::Work& work) {
    const Problem& problem = own_.problem;
    const Gradients& gradients = own_.arguments.gradients;
    const int begin = own_.warp_row(), end = begin + kWarpRows;
    const Interval seen = work.seen_keys;
    const bool by_tma = leaves_by_tma<Pass>(problem, work),
               whole = by_tma && seen.covers(work.first_row + begin, kWarpRows);
    shared_.last_dq_done.wait(own_.items % 2);
    const float keep_scale = Pass::kMayDrop ? problem.dropout.keep_scale : 1.f;
    stage_rows<kDType>(dv_, {keep_scale, keep_scale}, shared_.staged_dv(), begin);
    stage_rows<kDType>(dk_, {problem.scale, problem.scale}, own_.resident_qk(), begin);
    __syncwarp();
    if (!uniform(whole)) {
      // A key that no query sees gets zeros, whatever it holds.
      const auto mend = [&](auto& staged, const Strided& tensor, int channels) {
        const int lane = fresh_lane_index(), owned_end = min(end, work.sequence.owned_k - work.first_row);
        staged.zero_rows(begin, clamp_to(seen.begin - work.first_row, begin, end), lane, kWarpSize);
        staged.zero_rows(clamp_to(seen.end - work.first_row, begin, end), end, lane, kWarpSize);
        __syncwarp();
#pragma unroll 1
        for (int panel = 0; panel < staged.kPanels && !by_tma; ++panel) {
          copy_rows<uint16_t>(staged, panel, begin, owned_end, tensor,
                              key_origin(work.sequence, work.first_row, work.head), panel * kPanelChannels, channels);
        }
        __syncwarp();
      };
      mend(shared_.staged_dv(), gradients.dv, problem.head_dim_v);
      mend(own_.resident_qk(), gradients.dk, problem.head_dim);
    }
  }

  Group& own_;
  Storage& shared_;
  const DqRows dq_rows_ = dq_rows();  // kept where there is a register for it
  DqPlace place_ = {};
  int latest_dq_tile_ = 0;
  Accumulator dk_[Config::kHeadDim / 8] = {};
  Accumulator dv_[Config::kHeadDimV / 8] = {};
};

}  // namespace fa::sm90
