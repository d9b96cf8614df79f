// The FP8 backward kernel's consumer warpgroups.
//
// The products with P and dS start from zero, in the registers that S and dP have just left, and the FMA that adds them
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
  using GroupPingPong = PingPong<Storage::kGroups, Config::kTakeTurns>;
  static constexpr int kWidth = Pass::kWidth, kSums = Storage::kSums, kBlocks = kStepRows / 8;
  static constexpr int kPiecesPerSum = kWidth / kStepRows, kPieces = kSums * kPiecesPerSum;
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
      shared_.resident_pipeline.consumer_release(resident_at());
      if constexpr (Pass::kAddsDq) dq_.end_item();
      store_gradients<Pass>(problem_, arguments_.gradients, work(), warp_ * kWarpRows, sums_[kOfDs], sums_[kOfP]);
    }
  }

 private:
  FA_DEVICE const auto& work() const { return shared_.queue[items_]; }
  FA_DEVICE int part() const { return steps_ % kStepsPerTile; }
  FA_DEVICE auto resident_at() const { return PipelineState<Storage::kResidentStages>::after(items_); }
  FA_DEVICE auto step_at() const { return PipelineState<Storage::kStepStages>::after(steps_); }
  FA_DEVICE auto column_at() const { return PipelineState<Storage::kColumnStages>::after(steps_ / kStepsPerTile); }

  FA_DEVICE bool open_item() {
    TileWork steps;
    if (!read_steps(shared_.queue.wait_for(items_), steps)) return false;
    tiles_left_ = steps.tiles;
    tile_column_ = steps.last_tile() * kPackRows;
    scores_.open_item(arguments_, work());
    for (auto& sum : sums_) {
      for (Accumulator& block : sum) block = {};
    }
    shared_.resident_pipeline.consumer_wait(resident_at());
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
    tile_column_ -= ends_group ? kPackRows : 0;
    steps_ = Storage::step_after(steps_);
  }

  // After an item's last step, this reads terms that are never used.
  FA_DEVICE void open_step(bool filled) {
    if (!filled && tiles_left_ > 0) shared_.step_pipeline.consumer_wait(step_at());
    scores_.read_terms(shared_.terms[step_at().stage]);
  }

  // The warpgroups take turns on starting S and dP, or in the pass that does everything, on the exponentials.
  FA_DEVICE void take_step() {
    StepTile tiles[2];
    StepTile &p = tiles[0], &ds = tiles[1];
    if (!Pass::kAddsDq) GroupPingPong::wait(group_);
#pragma unroll
    for (int side = 0; side < Storage::kSides; ++side) {
      start_row_product<kWidth>(tiles[side], false,
                                shared_.resident[resident_at().stage][side].k_major(group_ * kGroupRows),
                                shared_.rows[step_at().stage][side].k_major());
    }
    if (!Pass::kAddsDq) GroupPingPong::signal(group_);

    const auto& terms = shared_.terms[step_at().stage];
    const BackwardStep step{work(), work().head * group_size_ + member_, tile_column_ + part() * kStepRows};
    const BarrierPhase columns = shared_.column_pipeline.full_phase(column_at());
    bool ready = columns.has_passed();
    if constexpr (Pass::kAddsDq) ready &= dq_.exchange(part()).has_passed();
    scores_.find_exponents(step, terms, p, ds, ready, [&] {
      columns.wait();
      if constexpr (Pass::kAddsDq) dq_.exchange(part()).wait();
    });
    if (Pass::kAddsDq) GroupPingPong::wait(group_);
    if constexpr (Pass::kNeedsDs) wait_for_gemms<0>(ds);
    const RowPeaks peaks = scores_.differentiate(terms, p, ds);

    if constexpr (Pass::kWritesDv) rounded_[kOfP].round(p, peaks, scores_.scales().right_columns);
    RowPeaks ds_peaks;
    if constexpr (Pass::kNeedsDs) {
      WideOperands wide;
      pack_tile<DType::kBf16>(wide, ds);
      if constexpr (Pass::kAddsDq) dq_.share(wide, part());
      ds_peaks = RowPeaks::of(wide);
    }
    __syncwarp();
    shared_.step_pipeline.consumer_release(step_at());
    if constexpr (Pass::kAddsDq) dq_.start(p, part());
    if constexpr (Pass::kNeedsDs) rounded_[kOfDs].round(ds, ds_peaks, scores_.scales().left_columns);
    add_products(tiles);
  }

  // Also opens the next step: before the last piece if there are registers for that.
  FA_DEVICE void add_products(StepTile (&partials)[2]) {
    const auto columns_at = column_at();
    const int first_row = part() * kStepRows;
    const auto sum_of = [](int piece) { return kSums - 1 - piece / kPiecesPerSum; };
    const auto start = [&](int piece, StepTile& partial, bool reused) {
      const auto& columns = shared_.columns[columns_at.stage][sum_of(piece)];
      start_column_product(partial, reused, rounded_[sum_of(piece)].operands,
                           columns.k_major(piece % kPiecesPerSum * kStepRows).past(first_row));
    };
    const auto add = [&](int piece, const StepTile& partial) {
      for_each_value<kBlocks>([&](int block, int index) {
        float& total = sums_[sum_of(piece)][piece % kPiecesPerSum * kBlocks + block].value[index];
        total = fmaf(partial[block].value[index], rounded_[sum_of(piece)].unit[index / 2], total);
        pin(total);
      });
    };
    if constexpr (Pass::kAddsDq) {
      StepTile &first = partials[1], &second = partials[0];
      start(0, first, false);
      GroupPingPong::signal(group_);
      wait_for_gemms<1>(second);
      dq_.end_step(second, tile_column_);
      // The next product in dQ's registers would have to wait until the stores have read them.
      wait_for_gemms<0>(first);
      add(0, first);
      start(1, first, false);
      start(2, second, false);
      wait_for_gemms<1>(first);
      add(1, first);
      start(3, first, false);
      count_step();
      const bool filled = shared_.step_pipeline.full_phase(step_at()).has_passed();
      wait_for_gemms<1>(second);
      add(2, second);
      open_step(filled);
      wait_for_gemms<0>(first);
      add(3, first);
    } else {
      sum_in_pieces<kPieces>(
          partials, [&](int piece, StepTile& partial) { start(piece, partial, piece >= 2 || piece < Storage::kSides); },
          add);
      count_step();
    }
    for (RoundedRows& rows : rounded_) pin(rows.operands);
    if (part() == 0) shared_.column_pipeline.consumer_release(columns_at);
    if (!Pass::kAddsDq) open_step(false);
  }

  const QuantizedBackwardArguments& arguments_;
  const Problem& problem_;
  Storage& shared_;
  const int warp_, group_;
  const int group_size_ = Pass::kKeysResident ? uniform(problem_.group_size()) : 1;
  uint32_t items_ = 0, steps_ = 0;  // so far; these give the rings' cursors
  int tiles_left_ = 0, tile_column_ = 0;
  int member_ = 0;  // the streamed head, within its group
  QuantizedScores<Pass> scores_;
  std::conditional_t<Pass::kAddsDq, WideDq<Pass>, NoDq> dq_;
  RoundedRows rounded_[kSums];
  Accumulator sums_[kSums][kWidth / 8];
};

}  // namespace fa::sm90
