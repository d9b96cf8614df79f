// The FP8 backward kernel's passes, arguments and shared memory.
//
// As in backward/config.cuh, a pass keeps 64 rows of one side resident for each warpgroup, and streams the other side
// past them. The streamed side comes twice: row-major, a step of 64 at a time, for S and dP; and transposed, two steps
// at a time, for the gradients.
#pragma once

#include "nvidia/sm90/backward/config.cuh"
#include "nvidia/sm90/tile8.cuh"

namespace fa::sm90 {

template <class ConfigType, Outputs kOutputs>
struct QuantizedPass {
  using Config = ConfigType;
  static constexpr bool kKeysResident = kOutputs != Outputs::kDq;
  static constexpr bool kAddsDq = kOutputs == Outputs::kAll;
  static constexpr bool kNeedsDs = kOutputs != Outputs::kDv;
  static constexpr bool kWritesDv = kKeysResident && kOutputs != Outputs::kDk;
  // Whether anything comes between S and its exponential, or between dP and dS.
  static constexpr bool kModifiesScores = has_any(Config::kFeatures, kVariantFeatures | kDropout);
  static constexpr int kStreamedRows = kOperandRows;
  static constexpr int kWidth = Config::kHeadDim;
  static constexpr int kGroups = kKeysResident ? 2 : Config::kDqGroups, kResidentRows = kGroups * kGroupRows;
  using StreamedWork = QuantizedWork<kKeysResident ? Streams::kQueries : Streams::kKeys>;
  using Work = std::conditional_t<kAddsDq, WithDqShare<StreamedWork>, StreamedWork>;
  static_assert(Config::kHeadDimV == kWidth && (!kAddsDq || kWidth == 2 * kPanelChannels));
};

constexpr int kStepRows = kScaleRows;
constexpr int kStepsPerTile = kOperandRows / kStepRows;

// An operand and its tensor map.
struct MappedOperand {
  CUtensorMap map;
  QuantizedOperand operand;
};

struct QuantizedBackwardArguments {
  MappedOperand resident_qk, resident_dov, streamed_qk, streamed_dov, qk_transposed, dov_transposed;
  PerRow<float> offset, delta;
  Problem problem;
  Gradients gradients;
  StaggeredSchedule schedule;
  // Only for the pass that does everything.
  CUtensorMap k_bf16;
  DqSums dq_sums;
};

// The scales of a warpgroup's four GEMMs in one step. Unless kModifiesScores, `score` leads to log2 units.
struct alignas(16) StepScales {
  float score, dp, qk_transposed, dov_transposed;
};

template <class Pass>
struct QuantizedBackwardStorage {
  static constexpr int kGroups = Pass::kGroups;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kConsumerWarps = kGroups * kGroupWarps;

  using ResidentTile = RowMajorTile<Pass::kResidentRows, Pass::kWidth>;
  using StreamedTile = RowMajorTile<kStepRows, Pass::kWidth>;
  using StreamedTransposedTile = TransposedTile<Pass::kWidth>;
  static constexpr int kSides = 1 + Pass::kNeedsDs;               // Q or K, then dO or V
  static constexpr int kSums = Pass::kNeedsDs + Pass::kWritesDv;  // dK or dQ, then dV

  struct DqTiles {
    Tile<Pass::kResidentRows, Pass::kWidth> keys;
    Tile<Pass::kResidentRows, kStepRows> ds[2];
    DqTile staged[kGroups];
  };
  struct DqBarriers {
    Pipeline<1> key_pipeline;
    Barrier exchanged;  // every warp has stored a step's dS, and has ended its dQ of the step before
    DqHandover handover[kGroups];
  };

  // Tiles get 224 KB. Two stages of each stream come first, then a second resident one, then more row-major steps.
  static constexpr int kTransposedStages = 2;
  static constexpr int kResidentBytes = kSides * ResidentTile::kBytes, kStepBytes = kSides * StreamedTile::kBytes;
  static constexpr int kSpareBytes =
      224 * 1024 - kTransposedStages * kSums * StreamedTransposedTile::kBytes - Pass::kAddsDq * sizeof(DqTiles);
  static constexpr int kResidentStages = 2 * (kResidentBytes + kStepBytes) <= kSpareBytes ? 2 : 1;
  static constexpr int kStepStages = min_of((kSpareBytes - kResidentStages * kResidentBytes) / kStepBytes, 4);

  struct StepTerms {
    StepScales scales[kGroups];
    ColumnTerms<Pass::kKeysResident ? kStepRows : 2> columns;
  };

  ResidentTile resident[kResidentStages][kSides];
  StreamedTile rows[kStepStages][kSides];
  StreamedTransposedTile transposed[kTransposedStages][kSums];
  PresentIf<Pass::kAddsDq, DqTiles> dq;
  StepTerms terms[kStepStages];
  DqBarriers dq_barriers;
  Pipeline<kResidentStages> resident_pipeline;
  Pipeline<kStepStages> step_pipeline;
  Pipeline<kTransposedStages> transposed_pipeline;
  WorkQueue<typename Pass::Work> queue;

  // Counts steps. Every pipeline's state repeats after 24.
  FA_DEVICE static uint32_t step_after(uint32_t step) { return kStepStages == 3 && step == 23 ? 0 : step + 1; }

  FA_DEVICE void init() {
    resident_pipeline.init(1, kConsumerWarps);
    step_pipeline.init(2, kConsumerWarps);
    transposed_pipeline.init(1, kConsumerWarps);
    if constexpr (Pass::kAddsDq) {
      dq_barriers.key_pipeline.init(1, kConsumerWarps);
      dq_barriers.exchanged.init(kConsumerWarps);
      for (DqHandover& handover : dq_barriers.handover) handover.init();
    }
    queue.init();
  }
};

// `row` counts in the operands.
template <class Work>
FA_DEVICE QueryTerms read_query_terms(const QuantizedBackwardArguments& arguments, const Work& work, int head,
                                      int row) {
  if (!work.has_operands()) return {-kInfinity, 0.f};
  return {-*arguments.offset.at(head, row), -*arguments.delta.at(head, row)};
}

}  // namespace fa::sm90
