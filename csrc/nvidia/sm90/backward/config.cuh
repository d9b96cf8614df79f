// The backward kernel's passes, arguments and shared memory.
//
// A pass keeps rows of one side resident and streams the other side past them. The same code serves both ways round,
// so it calls an operand of S = Q K^T `qk`, and an operand of dP = dO V^T `dov`:
//
//                     resident_qk  resident_dov  streamed_qk  streamed_dov
//   keys resident     K            V             Q            dO
//   queries resident  Q            dO            K            V
//
// S and dP have the resident rows as their rows, so P and dS stay in registers as the A operands of dV = P^T dO and of
// dK = dS^T Q or dQ = dS K.
#pragma once

#include <type_traits>

#include "core/softmax.h"
#include "nvidia/sm90/backward/listed.cuh"
#include "nvidia/sm90/backward/parts.cuh"
#include "nvidia/sm90/backward/schedule.cuh"
#include "nvidia/sm90/bias_tile.cuh"

namespace fa::sm90 {

enum class Outputs {
  kAll,   // dK and dV, and dQ through sums in memory: five GEMMs
  kDkDv,  // four
  kDv,    // two
  kDk,    // three
  kDq,    // three, with the queries resident
};

template <class ConfigType, Outputs kOutputs>
struct Pass {
  using Config = ConfigType;
  static constexpr bool kKeysResident = kOutputs != Outputs::kDq;
  static constexpr bool kAddsDq = kOutputs == Outputs::kAll;
  // Both consumer warpgroups have the same 64 keys, one for dV and one for dK. Otherwise each has 64 rows of its own.
  static constexpr bool kSharesRows = kOutputs == Outputs::kDkDv;
  static_assert(kAddsDq || kSharesRows || !kKeysResident);
  static constexpr bool kHasStages = Variant<Config::kFeatures>::kHasStages;
  static constexpr bool kMayDrop = has_any(Config::kFeatures, kDropout);
  // Whether a stage has a derivative, which then goes into dP before P is found.
  static constexpr bool kStagesNeedDp = has_any(Config::kFeatures, kSoftCap);
  static constexpr bool kListed = has_any(Config::kFeatures, kTileMask);
  // The other passes have no room for tiles of a bias.
  static constexpr bool kStagesBias = kAddsDq && has_any(Config::kFeatures, kBias);
  // A variant, dropout or a mask's bits leave no registers for read_ahead.cuh.
  static constexpr bool kReadsAhead = kAddsDq && !kHasStages && !kMayDrop && !kListed;
  // Shared memory answers slowly while GEMMs run. So here S and dP start from their queries' terms, not from 0.
  static constexpr bool kSeedsGemms = kSharesRows && !kHasStages && !kMayDrop;

  static constexpr int kResidentRows = kSharesRows ? kGroupRows : 2 * kGroupRows;
  static constexpr int kStreamedRows = kKeysResident ? Config::kBlockQ : Config::kDqBlock;
  static constexpr Streams kStreams = kKeysResident ? Streams::kQueries : Streams::kKeys;
  using Tiles = WithPart<TileWork<kStreams, kStreamedRows>>;
  using Item = std::conditional_t<kListed, WithList<Tiles, kStreams, kStreamedRows>, Tiles>;
  using Work = std::conditional_t<kAddsDq, WithDqShare<Item>, Item>;
};

struct BackwardArguments {
  CUtensorMap resident_qk, resident_dov, streamed_qk, streamed_dov;
  Problem problem;
  Gradients gradients;
  StaggeredSchedule schedule;
  WorkParts parts;
  int group_size;            // the query heads of a part
  float inverse_scale_log2;  // 1 / (scale * log2(e))
  // Only for the pass that does everything.
  DqSums dq_sums;
  TileLists key_lists;    // the opposite of the problem's lists
  bool adds_whole_tiles;  // to the bias's gradient
  CUtensorMap dk, dv;
  BiasSource bias;
};

struct BackwardStep {
  const WorkTile& work;
  int head, first_column;
  bool first, last;  // of the item
};

// The same with what a list says of it.
template <class Pass>
struct PassStep : BackwardStep {
  ListedStep listed;
  bool in_first_tile;  // which alone can reach past the sequence
  StepBits<Pass::kListed, Pass::kStreamedRows / 8> bits;
};

// Calls visit(head, first column). With the keys resident, work.head is a KV head, and each tile streams by for every
// query head of its group. So under a causal mask all key tiles go through the same steps, in the same order.
template <class Pass, class Work, class Visit>
FA_DEVICE void for_each_step(const Work& work, int group_size, Visit visit) {
  const int heads = Pass::kKeysResident ? group_size : 1;
  const int first_head = work.head * heads;
  int first_column = work.walk.first_row(0), head = 0;
#pragma unroll 1
  for (int tiles_left = work.walk.steps(); tiles_left > 0;) {
    visit(first_head + head, first_column);
    if (++head == heads) {
      head = 0;
      first_column = work.walk.row_after(work.walk.steps() - tiles_left--, first_column);
    }
  }
}

// Copies what for_each_step() needs of an item into uniform registers. False at the end of the queue.
template <class Work>
FA_DEVICE bool read_steps(const Work& work, Work& steps) {
  steps.walk = uniform_copy(work.walk);
  steps.head = uniform(work.head);
  return !steps.walk.empty();
}

// What a query adds to its scores and to its dP: minus its softmax offset, and minus its delta.
struct QueryTerms {
  float score, dp;
};

// Ordered so that a lane reads its four of every 16 columns at once.
template <int kQueries>
struct alignas(16) ColumnTerms {
  float score[kQueries], dp[kQueries];

  FA_DEVICE static int place_of(int column) { return 4 * patch_of(column) + slot_of(column); }

  // Calls visit(block, index, the term of that value's column).
  template <bool kOfDp, class Visit>
  FA_DEVICE void for_each_term(Visit visit) const {
    const auto* runs = reinterpret_cast<const float4*>(kOfDp ? dp : score) + lane_index() % 4;
#pragma unroll
    for (int run = 0; run < kQueries / 16; ++run) {
      const float4 four = runs[4 * run];
      const float terms[] = {four.x, four.y, four.z, four.w};
      for_each_value<2>([&](int block, int index) { visit(2 * run + block, index, terms[2 * block + index % 2]); });
    }
  }
};

template <class Pass>
struct BackwardStorage {
  using Config = typename Pass::Config;
  static constexpr int kGroups = 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kConsumerWarps = kGroups * kGroupWarps;

  using ResidentQk = Tile<Pass::kResidentRows, Config::kHeadDim>;
  using ResidentDov = Tile<Pass::kResidentRows, Config::kHeadDimV>;
  using StreamedQk = Tile<Pass::kStreamedRows, Config::kHeadDim>;
  using StreamedDov = Tile<Pass::kStreamedRows, Config::kHeadDimV>;

  // A step's dQ is two tiles of 64 x 64, one for each warpgroup.
  static constexpr bool kDqSplitsQueries = Pass::kStreamedRows == 2 * kGroupRows;
  static_assert(!Pass::kAddsDq || Pass::kStreamedRows * ResidentQk::kPanels == 2 * kGroupRows);
  struct DqExchange {
    Tile<Pass::kResidentRows, Pass::kStreamedRows> ds[2];
    DqTile dq[kGroups];
  };
  // Each thread passes its values to the same thread of the other warpgroup.
  static constexpr int kPStages = 2;
  struct PExchange {
    float4 p[kPStages][Pass::kStreamedRows / 8][kGroupThreads];
  };
  using Exchange = std::conditional_t<Pass::kAddsDq, DqExchange, PresentIf<Pass::kSharesRows, PExchange>>;

  // Each warpgroup has one tile of a bias, which is refilled during the rest of its step.
  using Bias = BiasTile<Pass::kStreamedRows, kGroupRows>;
  static constexpr int kBiasBytes = Pass::kStagesBias ? kGroups * Bias::kBytes : 0;

  // An item's dK leaves through its K, so the next K gets a buffer of its own unless a bias needs the room.
  static constexpr int kResidentQkStages = Pass::kAddsDq && !Pass::kStagesBias ? 2 : 1;
  static constexpr int kResidentDovStages = ResidentDov::kPanels == 1 && !Pass::kListed ? kResidentQkStages : 1;

  // Tiles get 224 KB, and the stream takes what is left of that.
  static constexpr int kStreamBytes = 224 * 1024 - sizeof(Exchange) / 1024 * 1024 - kBiasBytes -
                                      kResidentQkStages * ResidentQk::kBytes - kResidentDovStages * ResidentDov::kBytes;
  static constexpr int kQkStages = clamp_to(kStreamBytes / (StreamedQk::kBytes + StreamedDov::kBytes), 2, 3);
  static constexpr int kDovStages =
      min_of(kQkStages, (kStreamBytes - kQkStages * StreamedQk::kBytes) / StreamedDov::kBytes);

  ResidentQk resident_qk[kResidentQkStages];
  ResidentDov resident_dov[kResidentDovStages];
  StreamedQk streamed_qk[kQkStages];
  StreamedDov streamed_dov[kDovStages];
  Exchange exchange;
  PresentIf<Pass::kStagesBias, Bias[kGroups]> bias;
  ColumnTerms<Pass::kKeysResident ? Pass::kStreamedRows : 2> columns[kQkStages];
  Pipeline<kResidentQkStages> resident_qk_pipeline;
  Pipeline<kResidentDovStages> resident_dov_pipeline;
  Pipeline<kQkStages> qk_pipeline;
  Pipeline<kDovStages> dov_pipeline;
  Pipeline<kPStages> p_pipeline;
  DqHandover dq_handover[kGroups];
  Pipeline<1> gradient_pipeline;  // for an item's dK and dV, on their way out
  Barrier last_dq_done;
  PresentIf<Pass::kStagesBias, Pipeline<1>[kGroups]> bias_pipeline;
  PresentIf<Pass::kListed, StepRing> ring;
  // With one buffer for K, the scheduler is at most three items ahead of the writers of dQ.
  WorkQueue<typename Pass::Work, Pass::kStagesBias ? 4 : 8> queue;

  // An item's dV leaves through the buffers of dS.
  FA_DEVICE ResidentDov& staged_dv() { return reinterpret_cast<ResidentDov&>(exchange.ds); }

  FA_DEVICE void init() {
    constexpr int kResidentReaders = Pass::kSharesRows ? kGroupWarps : kConsumerWarps;
    resident_qk_pipeline.init(1, kResidentReaders);
    resident_dov_pipeline.init(1, kResidentReaders);
    qk_pipeline.init(Pass::kKeysResident ? 2 : 1, kConsumerWarps);
    dov_pipeline.init(1, kConsumerWarps);
    if constexpr (Pass::kSharesRows) p_pipeline.init(kGroupWarps, kGroupWarps);
    if constexpr (Pass::kAddsDq) {
      for (DqHandover& handover : dq_handover) handover.init();
      gradient_pipeline.init(kConsumerWarps, 1);
      last_dq_done.init(kConsumerWarps);
    }
    if constexpr (Pass::kStagesBias) {
      for (Pipeline<1>& pipeline : bias_pipeline) pipeline.init(1, kGroupWarps);
    }
    if constexpr (Pass::kListed) ring.init();
    queue.init();
  }
};

}  // namespace fa::sm90
