// The backward pass for wide heads is two kernels with one main loop: a block owns 32 keys and sums dK and dV, or owns
// 32 queries and sums dQ. Each wave keeps one slice of the own rows and of their gradients, as it would for a head of
// size 128. All four add up S and dP, and each then works out P and dS for itself.
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "amd/cdna/wide/slices.hpp"

namespace fa::cdna::wide {

template <class Config>
struct OneSlice : Config {
  static_assert(Config::kBlockQ == kMfmaRows && Config::kBlockK == kMfmaRows && modifies_scores(Config::kFeatures));
  static constexpr int kHeadDim = kSliceWidth, kHeadDimV = kSliceWidth, kReadAhead = 2;
};

template <class Config, bool kOwnsKeys>
using BackwardTraits = cdna::BackwardTraits<OneSlice<Config>, kOwnsKeys ? kDk | kDv : kDq>;

}  // namespace fa::cdna::wide
