// What one sweep of the backward pass computes, and the schedule of one of its steps.
//
// A block owns some rows of one side and streams the other side past them in steps of 32 rows. Usually it owns keys,
// holds K and V, and streams Q and dO. The kernel for dQ alone runs the same loop with the sides swapped, hence names
// such as `k_or_q`. A lane holds one own row of S and dP, so P and dS are operands of the own gradients where they lie.
//
//   matrix | S = Q K' | dP = dO V' | dQ += dS K, a step late | dV += P' dO         | dK += dS' Q |
//   vector |          | P = exp2(S - LSE)                    | dS = P (dP - delta) | dS to LDS   |
//   memory | MN-major tiles to LDS                          [1] K-major tiles to LDS; dQ's atomics [2]
//
// Barrier [1] exists only before gfx950, where LDS has room for one copy of each tile.
#pragma once

#include "amd/cdna/lift.hpp"
#include "amd/cdna/schedule.hpp"
#include "amd/cdna/scores.hpp"
#include "amd/common/mask_loader.hpp"
#include "core/schedule/work_order.h"

namespace fa::cdna {

constexpr int kStepRows = kMfmaRows;

// The one parameter of the backward kernels.
struct BackwardCall {
  Problem problem;
  Gradients gradients;
  WorkOrder order;
};

// What a sweep yields. The halves of dq are halves of its channels.
enum Result { kLowerDq = 1, kUpperDq = 2, kDq = 3, kDk = 4, kDv = 8 };

// A sweep for dq alone owns queries; any other owns keys.
template <class Config, int kResults>
struct BackwardTraits : Config {
  static constexpr bool kOwnsKeys = kResults != kDq;
  static constexpr bool kSumsDkOrDq = !kOwnsKeys || (kResults & kDk), kSumsDv = kResults & kDv;
  static constexpr bool kAddsDq = kOwnsKeys && (kResults & kDq), kMakesDs = kResults != kDv;
  static constexpr int kDqChannels = Config::kHeadDim / ((kResults & kDq) == kDq ? 1 : 2);
  static constexpr int kFirstDqChannel = kResults & kLowerDq ? 0 : kDqChannels;
  static constexpr int kOwnRows = kOwnsKeys ? Config::kBlockK : Config::kBlockQ;
  static constexpr int kWaves = kOwnRows / kMfmaRows, kThreads = kWaves * kWaveSize;
  static constexpr int kAhead = Config::kReadAhead;
  static constexpr bool kModifiesScores = modifies_scores(Config::kFeatures);
  static constexpr bool kScalesDs = needs_lift(Config::kDType) && kMakesDs;

  static constexpr Streams kStreams = kOwnsKeys ? Streams::kQueries : Streams::kKeys;
  using Walk = WalkOf<Config::kFeatures, kStreams, kStepRows>;
  using Masks = MaskLoaderOf<MfmaScores, Config::kFeatures, kStreams>;
  static constexpr bool kSumsBiasGradients = has_any(Config::kFeatures, kBiasGradient) && (kResults & kDk);

  // The five GEMMs. One that the sweep does not need is empty.
  static constexpr Gemm kGemmS = Gemm::first(Config::kHeadDim / kMfmaDepth);
  static constexpr Gemm kGemmDp = kGemmS.then(kMakesDs ? Config::kHeadDimV / kMfmaDepth : 0);
  static constexpr Gemm kGemmDq = kGemmDp.then(kAddsDq ? 2 * kWaves : 0, kDqChannels / 16 / kWaves);
  static constexpr Gemm kGemmDv = kGemmDq.then(kSumsDv ? Config::kHeadDimV / kMfmaDepth : 0);
  static constexpr Gemm kGemmDkOrDq = kGemmDv.then(kSumsDkOrDq ? Config::kHeadDim / kMfmaDepth : 0);
  static constexpr int kSlots = kGemmDkOrDq.end(), kFragments = kGemmDkOrDq.end_fragment();

  FA_INLINE static constexpr Gemm gemm_of(int fragment) {
    for (const Gemm& gemm : {kGemmS, kGemmDp, kGemmDq, kGemmDv}) {
      if (gemm.holds_fragment(fragment)) return gemm;
    }
    return kGemmDkOrDq;
  }
  // A fragment is read in the first slot of the one kAhead before it. Those from kFragments on are the next step's.
  FA_INLINE static constexpr int slot_of_read(int fragment) {
    return gemm_of(fragment - kAhead).slot_of(fragment - kAhead);
  }
  FA_INLINE static constexpr int read_in(int slot) {
    for (int fragment = kAhead; fragment < kFragments + kAhead; ++fragment) {
      if (slot_of_read(fragment) == slot) return fragment;
    }
    return -1;
  }

  // A slot runs its fillers, then any barrier, then its read, and last its MFMA. So work that an MFMA needs may go as
  // late as that MFMA's own slot.
  FA_INLINE static constexpr Slots through(int first, int last) { return {first, max_of(first, last) + 1}; }

  static constexpr int kFirstBarrier = slot_of_read(kGemmDv.first_fragment), kLastBarrier = slot_of_read(kFragments);
  static constexpr Slots kEarlyLoads = through(0, kFirstBarrier - 2);
  static constexpr Slots kLateLoads = through(kFirstBarrier + 1, kLastBarrier - 2);
  static constexpr Slots kAddDq = through(kGemmDq.end() + 1, kLastBarrier);

  // The mask, and the variant and dropout, which need dP too.
  static constexpr int kModify = kModifiesScores || !kMakesDs ? kGemmDp.end() : kGemmDp.begin + 2;

  // P and dS each come in two halves of 16 streamed rows, which the two halves of a GEMM need in turn. A dS that
  // is scaled can be rounded only when both halves are known.
  static constexpr int kPDue = kSumsDv ? kGemmDv.begin : max_of(kModify, kGemmDq.middle());
  static constexpr bool kRoomy = kPDue - kModify >= kGemmDp.end() - kGemmDp.begin && kAddsDq;
  static constexpr int kLastP = kSumsDv && !kRoomy ? kGemmDv.middle() : kPDue;
  static constexpr int kMiddleP = min_of((kModify + kLastP) / 2, kPDue);
  static constexpr Slots kMakeP[2] = {through(kModify, kMiddleP), through(kMiddleP, kLastP)};
  static constexpr int kMiddleDs = kSumsDv ? kGemmDv.middle() : kGemmDkOrDq.begin;
  static constexpr int kLastDs = !kSumsDkOrDq           ? (kMiddleDs + kLastBarrier) / 2
                                 : kSumsDv || kScalesDs ? kGemmDkOrDq.begin
                                                        : kGemmDkOrDq.middle();
  static constexpr Slots kMakeDs[2] = {through(kPDue, kMiddleDs), through(kMiddleDs, kLastDs)};
  static constexpr Slots kWriteDs[2] = {kScalesDs ? through(kLastDs, kLastBarrier - 2) : through(kMiddleDs, kLastDs),
                                        through(kLastDs, kLastBarrier - 2)};

  static_assert(kAhead <= kGemmS.fragments && kFirstBarrier < kLastBarrier && kModify <= kLastBarrier);
  static_assert(!kAddsDq || (kFirstBarrier < kMiddleDs && kLastDs <= kLastBarrier));
};

}  // namespace fa::cdna
