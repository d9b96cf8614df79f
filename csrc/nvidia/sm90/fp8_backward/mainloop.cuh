// The FP8 backward kernel's consumer warpgroups.
//
// The GEMMs with P and dS start from zero, in the registers that S and dP have just left, and the FMA that adds them
// to the fp32 sums applies the row's scale. So no scale and no 13-bit sum outlives a step.
#pragma once

#include "nvidia/sm90/backward/epilogue.cuh"
#include "nvidia/sm90/fp8_backward/dq.cuh"
#include "nvidia/sm90/fp8_backward/scores.cuh"

namespace fa::sm90 {

template <class Pass>
class QuantizedBackwardConsumer {
  using Config = typename Pass::Config;
  using Storage = QuantizedBackwardStorage<Pass>;
  using GroupPingPong = PingPong<Storage::kGroups, Config::kPingPong>;
  static constexpr int kWidth = Pass::kWidth, kSums = Storage::kSums, kBlocks = kStepRows / 8;
  static constexpr int kSlicesPerSum = kWidth / kStepRows, kSlices = kSums * kSlicesPerSum;
  static constexpr int kOfDs = 0, kOfP = kSums - 1;  // the same where a pass has one sum

  struct NoDq {
    FA_DEVICE NoDq(const Problem&, Storage&, int) {}
  };

 public:
  FA_DEVICE QuantizedBackwardConsumer(const QuantizedBackwardArguments& arguments, Storage& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        warp_(warp),
        group_(warp / kGroupWarps),
        scores_(problem_, warp),
        dq_(problem_, shared, warp) {}

  FA_DEVICE void run() {
    GroupPingPong::begin(group_);
    for (; open_item(); ++items_) {
      open_step(false);
#pragma unroll 1
      do {
        take_step();
      } while (tiles_left_ > 0);
      shared_.resident_pipeline.consumer_release(resident_state());
      if constexpr (Pass::kAddsDq) dq_.end_item();
      store_gradients<Pass>(problem_, arguments_.gradients, work(), warp_ * kWarpRows, sums_[kOfDs], sums_[kOfP]);
    }
  }

 private:
  FA_DEVICE const auto& work() const { return shared_.queue[items_]; }
  FA_DEVICE int part() const { return steps_ % kStepsPerTile; }
  FA_DEVICE auto resident_state() const { return PipelineState<Storage::kResidentStages>::after(items_); }
  FA_DEVICE auto step_state() const { return PipelineState<Storage::kStepStages>::after(steps_); }
  FA_DEVICE auto transposed_state() const {
    return PipelineState<Storage::kTransposedStages>::after(steps_ / kStepsPerTile);
  }

  FA_DEVICE bool open_item() {
    typename Pass::Work steps;
    if (!read_steps(shared_.queue.wait_for(items_), steps)) return false;
    tiles_left_ = steps.walk.steps();
    tile_column_ = steps.walk.first_row(0);
    scores_.open_item(arguments_, work());
    for (auto& sum : sums_) {
      for (Accumulator& block : sum) block = {};
    }
    shared_.resident_pipeline.consumer_wait(resident_state());
    if constexpr (Pass::kAddsDq) dq_.open_item(work().place, items_);
    return true;
  }

  // In the order of for_each_step().
  FA_DEVICE void count_step() {
    const bool ends_tile = part() == kStepsPerTile - 1;
    member_ += ends_tile;
    const bool ends_group = member_ == group_size_;
    member_ = ends_group ? 0 : member_;
    tiles_left_ -= ends_group;
    tile_column_ -= ends_group ? kOperandRows : 0;
    steps_ = Storage::step_after(steps_);
  }

  // After an item's last step, this reads terms that are never used.
  FA_DEVICE void open_step(bool filled) {
    if (!filled && tiles_left_ > 0) shared_.step_pipeline.consumer_wait(step_state());
    scores_.read_terms(shared_.terms[step_state().stage]);
  }

  // The warpgroups ping-pong on starting S and dP, or in the pass that does everything, on the exponentials.
  FA_DEVICE void take_step() {
    StepTile tiles[2];
    StepTile &p = tiles[0], &ds = tiles[1];
    // Start S = Q K^T and dP = dO V^T, or their transposes if the keys are resident.
    if (!Pass::kAddsDq) GroupPingPong::wait(group_);
#pragma unroll
    for (int side = 0; side < Storage::kSides; ++side) {
      start_gemm8_ss<kWidth>(tiles[side], false,
                             shared_.resident[resident_state().stage][side].k_major(group_ * kGroupRows),
                             shared_.rows[step_state().stage][side].k_major());
    }
    if (!Pass::kAddsDq) GroupPingPong::signal(group_);

    // Wait for S and for the transposed tiles. S becomes the exponent of P.
    const auto& terms = shared_.terms[step_state().stage];
    const BackwardStep step{work(), work().head * group_size_ + member_, tile_column_ + part() * kStepRows};
    const BarrierPhase transposed = shared_.transposed_pipeline.full_phase(transposed_state());
    bool ready = transposed.has_passed();
    if constexpr (Pass::kAddsDq) ready &= dq_.exchange(part()).has_passed();
    scores_.find_exponents(step, terms, p, ds, ready, [&] {
      transposed.wait();
      if constexpr (Pass::kAddsDq) dq_.exchange(part()).wait();
    });
    // P = exp2(S - LSE) and dS = P (dP - delta).
    if (Pass::kAddsDq) GroupPingPong::wait(group_);
    if constexpr (Pass::kNeedsDs) wait_for_gemms<0>(ds);
    const RowAmax amax = scores_.differentiate(terms, p, ds);

    // Round both to E4M3, release the row-major tiles, and start dQ = dS K of the step before.
    if constexpr (Pass::kWritesDv) rounded_[kOfP].round(p, amax, scores_.scales().dov_transposed);
    RowAmax ds_amax;
    if constexpr (Pass::kNeedsDs) {
      Bf16Fragments ds_bf16;
      pack_tile<DType::kBf16>(ds_bf16, ds);
      if constexpr (Pass::kAddsDq) dq_.share(ds_bf16, part());
      ds_amax = RowAmax::of(ds_bf16);
    }
    __syncwarp();
    shared_.step_pipeline.consumer_release(step_state());
    if constexpr (Pass::kAddsDq) dq_.start(p, part());
    if constexpr (Pass::kNeedsDs) rounded_[kOfDs].round(ds, ds_amax, scores_.scales().qk_transposed);
    // dV += P^T dO and dK += dS^T Q, or dQ += dS K, in slices of 64 channels.
    add_gradients(tiles);
  }

  // Also opens the next step: before the last slice if there are registers for that.
  FA_DEVICE void add_gradients(StepTile (&partials)[2]) {
    const auto state = transposed_state();
    const int first_row = part() * kStepRows;
    const auto sum_of = [](int slice) { return kSums - 1 - slice / kSlicesPerSum; };
    const auto start = [&](int slice, StepTile& partial, bool reused) {
      const auto& transposed = shared_.transposed[state.stage][sum_of(slice)];
      start_gemm8_rs(partial, reused, rounded_[sum_of(slice)].operands,
                     transposed.k_major(slice % kSlicesPerSum * kStepRows).past(first_row));
    };
    const auto add = [&](int slice, const StepTile& partial) {
      for_each_value<kBlocks>([&](int block, int index) {
        float& total = sums_[sum_of(slice)][slice % kSlicesPerSum * kBlocks + block].value[index];
        total = fmaf(partial[block].value[index], rounded_[sum_of(slice)].unit[index / 2], total);
        pin(total);
      });
    };
    if constexpr (Pass::kAddsDq) {
      StepTile &first = partials[1], &second = partials[0];
      start(0, first, false);
      GroupPingPong::signal(group_);
      wait_for_gemms<1>(second);
      dq_.end_step(second, tile_column_);
      // The next GEMM in dQ's registers would have to wait until the stores have read them.
      wait_for_gemms<0>(first);
      add(0, first);
      start(1, first, false);
      start(2, second, false);
      wait_for_gemms<1>(first);
      add(1, first);
      start(3, first, false);
      count_step();
      const bool filled = shared_.step_pipeline.full_phase(step_state()).has_passed();
      wait_for_gemms<1>(second);
      add(2, second);
      open_step(filled);
      wait_for_gemms<0>(first);
      add(3, first);
    } else {
      gemm_in_parts<kSlices>(
          partials, [&](int slice, StepTile& partial) { start(slice, partial, slice >= 2 || slice < Storage::kSides); },
          add);
      count_step();
    }
    for (RoundedRows& rows : rounded_) pin(rows.operands);
    if (part() == 0) shared_.transposed_pipeline.consumer_release(state);
    if (!Pass::kAddsDq) open_step(false);
  }

  const QuantizedBackwardArguments& arguments_;
  const Problem& problem_;
  Storage& shared_;
  const int warp_, group_;
  const int group_size_ = Pass::kKeysResident ? uniform(problem_.group_size()) : 1;
  uint32_t items_ = 0, steps_ = 0;  // so far; these give the pipelines' states
  int tiles_left_ = 0, tile_column_ = 0;
  int member_ = 0;  // the streamed head, within its group
  QuantizedScores<Pass> scores_;
  std::conditional_t<Pass::kAddsDq, Bf16Dq<Pass>, NoDq> dq_;
  RoundedRows rounded_[kSums];
  Accumulator sums_[kSums][kWidth / 8];
};

}  // namespace fa::sm90
