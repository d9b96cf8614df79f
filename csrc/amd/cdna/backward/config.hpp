// What one sweep of the backward pass computes, and the order in which it does so.
//
// A block owns some rows of one side (keys, or queries) and streams the other side past them in steps of 32 rows.
// Either side has a "scoring" tensor (K or Q), whose product gives S, and a "value" tensor (V or dO), whose product
// gives dP. A lane holds one own row of S and dP, so P and dS are operands of the own gradients where they lie.
//
//   matrix | S          | dP        | dQ of the step before | value gradient  | scoring gradient |
//   vector |            | P                                 | dS              | dS to LDS        |
//   memory | column forms to LDS                           [1] row forms to LDS; atomics for dQ [2]
//
// Barrier [1] exists only before gfx950, where LDS has room for one copy of each form.
#pragma once

#include "amd/cdna/mfma.hpp"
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

// A place is one matrix instruction and the work that goes before it. A span includes both of its ends.
struct Span {
  int first, last;

  // How many of `jobs`, spread evenly over the span, go before this place.
  FA_INLINE constexpr int done_before(int place, int jobs) const {
    return clamp_to(ceil_div((place - first) * jobs, last + 1 - first), 0, jobs);
  }
};

// One product. Each of its fragments is read from LDS, and then takes `places_each` places.
struct Phase {
  int first_fragment, fragments, begin, places_each;

  FA_INLINE constexpr int end() const { return begin + fragments * places_each; }
  FA_INLINE constexpr int middle() const { return (begin + end()) / 2; }
  FA_INLINE constexpr int end_fragment() const { return first_fragment + fragments; }
  FA_INLINE constexpr bool holds_place(int place) const { return begin <= place && place < end(); }
  FA_INLINE constexpr bool holds_fragment(int index) const { return first_fragment <= index && index < end_fragment(); }
  FA_INLINE constexpr int place_of(int fragment) const { return begin + (fragment - first_fragment) * places_each; }
  FA_INLINE constexpr Phase then(int count, int places = kMfmaParts) const {
    return {end_fragment(), count, end(), places};
  }
};

// A sweep for dq alone owns queries; any other owns keys.
template <class KernelConfig, int kResults>
struct SweepPlan : KernelConfig {
  using Config = KernelConfig;
  static constexpr bool kOwnsKeys = kResults != kDq;
  static constexpr bool kSumsScoring = !kOwnsKeys || (kResults & kDk), kSumsValue = kResults & kDv;
  static constexpr bool kAddsDq = kOwnsKeys && (kResults & kDq), kMakesDs = kResults != kDv;
  static constexpr int kDqChannels = Config::kHeadDim / ((kResults & kDq) == kDq ? 1 : 2);
  static constexpr int kFirstDqChannel = kResults & kLowerDq ? 0 : kDqChannels;
  static constexpr int kOwnRows = kOwnsKeys ? Config::kBlockK : Config::kBlockQ;
  static constexpr int kWaves = kOwnRows / kMfmaRows, kThreads = kWaves * kWaveSize;
  static constexpr int kAhead = Config::kReadAhead;

  static constexpr Phase kScores{0, Config::kHeadDim / kMfmaDepth, 0, kMfmaParts};
  static constexpr Phase kDp = kScores.then(kMakesDs ? Config::kHeadDimV / kMfmaDepth : 0);
  static constexpr Phase kDqSum = kDp.then(kAddsDq ? 2 * kWaves : 0, kDqChannels / 16 / kWaves);
  static constexpr Phase kValueSum = kDqSum.then(kSumsValue ? Config::kHeadDimV / kMfmaDepth : 0);
  static constexpr Phase kScoringSum = kValueSum.then(kSumsScoring ? Config::kHeadDim / kMfmaDepth : 0);
  static constexpr int kPlaces = kScoringSum.end(), kFragments = kScoringSum.end_fragment();

  FA_INLINE static constexpr Phase phase_of(int fragment) {
    for (const Phase& phase : {kScores, kDp, kDqSum, kValueSum}) {
      if (phase.holds_fragment(fragment)) return phase;
    }
    return kScoringSum;
  }
  FA_INLINE static constexpr Phase phase_at(int place) {
    int fragment = 0;
    while (!phase_of(fragment).holds_place(place)) fragment = phase_of(fragment).end_fragment();
    return phase_of(fragment);
  }
  // A fragment is read at the first place of the one kAhead before it. Those from kFragments on are the next step's.
  FA_INLINE static constexpr int place_of_read(int fragment) {
    return phase_of(fragment - kAhead).place_of(fragment - kAhead);
  }
  FA_INLINE static constexpr int read_at(int place) {
    for (int fragment = kAhead; fragment < kFragments + kAhead; ++fragment) {
      if (place_of_read(fragment) == place) return fragment;
    }
    return -1;
  }

  // A barrier follows its place's jobs and precedes its read.
  static constexpr int kFirstBarrier = place_of_read(kValueSum.first_fragment),
                       kLastBarrier = place_of_read(kFragments);
  static constexpr Span kEarly{0, max_of(kFirstBarrier - 2, 0)};
  static constexpr Span kLate{kFirstBarrier + 1, max_of(kLastBarrier - 2, kFirstBarrier + 1)};

  // Masks and score transforms. The general ones need dP too.
  static constexpr int kRules = Config::kGeneral || !kMakesDs ? kDp.end() : kDp.begin + 2;

  // P and dS each come in two halves, which the two halves of a product need in turn.
  static constexpr int kWeightsEnd = kSumsValue ? kValueSum.begin : max_of(kRules, kDqSum.middle());
  static constexpr bool kRoomy = kWeightsEnd - kRules >= kDp.end() - kDp.begin && kAddsDq;
  static constexpr int kLastWeight = kSumsValue && !kRoomy ? kValueSum.middle() : kWeightsEnd;
  static constexpr int kMiddleWeight = min_of((kRules + kLastWeight) / 2, kWeightsEnd);
  static constexpr Span kWeights[2] = {{kRules, kMiddleWeight}, {kMiddleWeight, kLastWeight}};
  static constexpr int kMiddleDs = kSumsValue ? kValueSum.middle() : kScoringSum.begin;
  static constexpr int kLastDs = !kSumsScoring ? (kMiddleDs + kLastBarrier) / 2
                                 : kSumsValue  ? kScoringSum.begin
                                               : kScoringSum.middle();
  static constexpr Span kDs[2] = {{kWeightsEnd, kMiddleDs}, {kMiddleDs, kLastDs}};
  static constexpr Span kDsWrites[2] = {{kMiddleDs, kLastDs}, {kLastDs, max_of(kLastBarrier - 2, kLastDs)}};

  static_assert(kAhead <= kScores.fragments && kFirstBarrier < kLastBarrier && kRules <= kLastBarrier);
  static_assert(!kAddsDq || (kFirstBarrier < kMiddleDs && kLastDs <= kLastBarrier));
};

}  // namespace fa::cdna
