// Brings the streamed rows into LDS. Each load is issued a step before it is awaited.
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "amd/cdna/tile_copy.hpp"
#include "amd/common/row_cursor.hpp"

namespace fa::cdna {

// One streamed tensor, in the layouts that a sweep needs: K-major for S or dP, and MN-major for a gradient.
//
// Before gfx950 each layout has one buffer and loads of its own. The MN-major tile is filled while the K-major one is
// read, and the other way round. On gfx950 one copy serves both, and goes straight into a ring of three stages.
template <class Traits, int kWidth, bool kKMajor, bool kMnMajor>
class TensorLoader {
  using Walk = typename Traits::Walk;
  using KMajor = KMajorTile<kStepRows, kWidth>;
  using MnMajor = MnMajorTile<kStepRows, kWidth>;
  using KMajorCopy = TileCopy<KMajor, Traits::kThreads>;
  using MnMajorCopy = TileCopy<MnMajor, Traits::kThreads>;
  static_assert(KMajorCopy::kDirect == kCdna4);
  static constexpr int kMnMajorAt = kKMajor && !kCdna4 ? KMajor::kBytes : 0;
  static constexpr int kKMajorFillers = kKMajor || kCdna4 ? KMajorCopy::kUnits : 0;
  // Whether the other registers are all taken, so that loads in flight must wait in AGPRs.
  static constexpr bool kInAgprs = kWidth == 256 || (Traits::kHeadDim == 128 && has_any(Traits::kFeatures, kBias));

 public:
  static constexpr int kStageBytes = (kCdna4 ? 1 : kKMajor + kMnMajor) * KMajor::kBytes;
  static constexpr int kEarlyFillers = kCdna4 ? kKMajorFillers : kMnMajor ? MnMajorCopy::kUnits : 0;
  static constexpr int kLateFillers = kCdna4 ? 0 : kKMajorFillers;

  // Requests the first step, and the K-major tile of the second.
  FA_DEVICE TensorLoader(const Rows& rows, Lift<Traits::kDType> lift, const Walk& walk, LdsBytes stage,
                         LdsBytes next_stage)
      : stream_(rows, RowCursor(walk)), lift_(lift), later_(stream_.next()), sooner_(later_) {
    look_ahead();
    if constexpr (kKMajorFillers) request(first_k_major_, sooner_, stage);
    if constexpr (kMnMajor && !kCdna4) request(mn_major_, sooner_, stage);
    if constexpr (kKMajorFillers) request(k_major_, later_, next_stage);
  }

  FA_DEVICE void prime(LdsBytes stage) const {
    if constexpr (kKMajorFillers) commit(first_k_major_, lift_, stage);
  }

  // Before a step's fillers.
  FA_DEVICE void look_ahead() {
    sooner_ = later_;
    later_ = stream_.next();
  }

  FA_DEVICE void load_early(int filler, LdsBytes stage) {
    if constexpr (kCdna4) {
      k_major_.request(filler, later_, stage);
    } else {
      refill(mn_major_, filler, sooner_, stage + kMnMajorAt);
    }
  }

  FA_DEVICE void load_late(int filler, LdsBytes stage) { refill(k_major_, filler, later_, stage); }

  FA_DEVICE static Fragment k_major(const Lds<char>* stage, int index) { return KMajor::fragment(stage, 0, index); }
  // The first half of the rows for each tile of channels, and then the second.
  FA_DEVICE static Fragment mn_major(const Lds<char>* stage, int index) {
    constexpr int kTiles = kWidth / kMfmaRows;
    return MnMajor::fragment(stage + kMnMajorAt, index / kTiles, index % kTiles);
  }

 private:
  template <class Copy>
  FA_DEVICE void refill(Copy& copy, int unit, const GlobalTile& next, LdsBytes tile) const {
    constexpr int kCommits = Copy::kCommits / Copy::kUnits, kRequests = Copy::kRequests / Copy::kUnits;
    const auto lift = [&](auto packet) FA_LAMBDA { return lift_.template of_prefetched<kInAgprs>(packet); };
    unrolled<kCommits>([&](int part) FA_LAMBDA { copy.commit(unit * kCommits + part, lift, tile); });
    unrolled<kRequests>([&](int part) FA_LAMBDA { copy.request(unit * kRequests + part, next, tile); });
  }

  DenseStream<kStepRows, Walk> stream_;
  Lift<Traits::kDType> lift_;
  GlobalTile later_, sooner_;  // two steps ahead, and one
  KMajorCopy first_k_major_, k_major_;
  MnMajorCopy mn_major_;
};

template <class Traits>
class BackwardLoader {
  using QOrK = TensorLoader<Traits, Traits::kHeadDim, true, Traits::kSumsDkOrDq>;
  using DoOrV = TensorLoader<Traits, Traits::kHeadDimV, Traits::kMakesDs, Traits::kSumsDv>;
  static constexpr int kDoOrVAt = QOrK::kStageBytes, kStageBytes = kDoOrVAt + DoOrV::kStageBytes;

 public:
  static constexpr int kBytes = (kCdna4 ? 3 : 1) * kStageBytes;
  static constexpr int kEarlyFillers = QOrK::kEarlyFillers + DoOrV::kEarlyFillers;
  static constexpr int kLateFillers = QOrK::kLateFillers + DoOrV::kLateFillers;

  // The loader starts one step before the first, so prime() and advance() must follow.
  FA_DEVICE BackwardLoader(LdsBytes lds, const Rows& q_or_k, const Rows& do_or_v, const auto& lifts,
                           const typename Traits::Walk& walk)
      : lds_(lds),
        q_or_k_(q_or_k, lifts.q_or_k, walk, lds, lds + kStageBytes),
        do_or_v_(do_or_v, lifts.do_or_v, walk, lds + kDoOrVAt, lds + kStageBytes + kDoOrVAt) {}

  // A load still pending when the loop begins would make the compiler shorten that load's distance in every step.
  FA_DEVICE void prime() const {
    pin_order();
    wait_for_loads();
    q_or_k_.prime(lds_);
    do_or_v_.prime(lds_ + kDoOrVAt);
  }

  FA_DEVICE void look_ahead() {
    q_or_k_.look_ahead();
    do_or_v_.look_ahead();
  }
  FA_DEVICE void load_early(int filler) {
    if (filler < QOrK::kEarlyFillers) return q_or_k_.load_early(filler, lds_ + filling_);
    do_or_v_.load_early(filler - QOrK::kEarlyFillers, lds_ + filling_ + kDoOrVAt);
  }
  FA_DEVICE void load_late(int filler) {
    if (filler < QOrK::kLateFillers) return q_or_k_.load_late(filler, lds_);
    do_or_v_.load_late(filler - QOrK::kLateFillers, lds_ + kDoOrVAt);
  }

  FA_DEVICE void publish_mn_major() const {
    if constexpr (!kCdna4) lds_barrier();
  }

  // Ends a step that has made kOtherAccesses to global memory beside this loader's.
  template <int kOtherAccesses>
  FA_DEVICE void advance() {
    if constexpr (kCdna4) {
      barrier_after<kEarlyFillers + kOtherAccesses, 0>();
      const int freed = reading_;
      reading_ = 3 * kStageBytes - reading_ - filling_;
      filling_ = freed;
    } else {
      lds_barrier();
    }
  }

  // Ends the loads that ran past the last step, which kLaterAccesses have followed, and leaves LDS free.
  template <int kLaterAccesses>
  FA_DEVICE void drain() const {
    pin_order();
    wait_for_loads<kLaterAccesses>();
    lds_barrier();
  }

  FA_DEVICE Fragment q_or_k(int index) const { return QOrK::k_major(stage(), index); }
  FA_DEVICE Fragment q_or_k_transposed(int index) const { return QOrK::mn_major(stage(), index); }
  FA_DEVICE Fragment do_or_v(int index) const { return DoOrV::k_major(stage() + kDoOrVAt, index); }
  FA_DEVICE Fragment do_transposed(int index) const { return DoOrV::mn_major(stage() + kDoOrVAt, index); }

 private:
  FA_DEVICE const Lds<char>* stage() const { return lds_ + reading_; }

  LdsBytes lds_;
  QOrK q_or_k_;
  DoOrV do_or_v_;
  int reading_ = kCdna4 ? 2 * kStageBytes : 0, filling_ = kCdna4 ? kStageBytes : 0;
};

}  // namespace fa::cdna
