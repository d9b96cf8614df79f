// Where the scores of an MFMA's accumulator lie.
#pragma once

#include "amd/cdna/mfma.hpp"
#include "amd/common/scores.hpp"

namespace fa::cdna {

// A lane holds one resident row, and 16 of every 32 streamed rows.
struct MfmaScores {
  using Accumulator = cdna::Accumulator;
  FA_DEVICE static int first_row() { return 4 * lane_half(); }
  FA_DEVICE static constexpr int row(int element) { return accumulator_row(element); }
};

template <Streams kStreams, int kStepRows = kMfmaRows>
using ScoreLayout = LaneScores<MfmaScores, kStreams, kStepRows>;

}  // namespace fa::cdna
