// The backward kernel's passes, arguments and shared memory.
//
// A pass keeps rows of one side resident and streams the other side past them:
//
//                     resident: left, right    streamed: left, right
//   keys resident     K, V                     Q, dO
//   queries resident  Q, dO                    K, V
//
// S = left x left and dP = right x right have the resident rows as their rows, so P and dS stay in registers as the A
// operands of dV = P dO and of dK = dS Q or dQ = dS K.
#pragma once

#include <type_traits>

#include "core/softmax.h"
#include "nvidia/sm90/backward/dq_accumulator.cuh"
#include "nvidia/sm90/backward/head_split.cuh"
#include "nvidia/sm90/backward/schedule.cuh"

namespace fa::sm90 {

enum class Outputs {
  kAll,   // dK and dV, and dQ through sums in memory: five products
  kDkDv,  // four products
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
  using Work = std::conditional_t<kAddsDq, KeyTileWork, TileWork>;
  // Shared memory answers slowly while products run. So here S and dP start from their queries' terms, not from 0.
  static constexpr bool kSeedsProducts = kSharesRows && !Config::kGeneral;

  static constexpr int kResidentRows = kSharesRows ? kGroupRows : 2 * kGroupRows;
  static constexpr int kStreamedRows = kKeysResident ? Config::kBlockQ : Config::kDqBlock;
};

struct BackwardArguments {
  CUtensorMap resident_left, resident_right, streamed_left, streamed_right;
  Problem problem;
  Gradients gradients;
  StaggeredSchedule schedule;
  GroupParts parts;
  int group_size;            // the query heads of a part
  float products_per_score;  // 1 / (scale * log2(e))
  // Only for the pass that does everything.
  DqSums dq_sums;
  CUtensorMap dk, dv;
};

struct BackwardStep {
  const TileWork& work;
  int head, first_column;
  bool first, last;  // of the item
};

// Tiles stream from the last to the first. With the keys resident, work.head is a KV head, and each tile streams by for
// every query head of its group. So under a causal mask all key tiles go through the same steps, in the same order.
template <class Pass, class Visit>
FA_DEVICE void for_each_step(const TileWork& work, int group_size, Visit visit) {
  const int heads = Pass::kKeysResident ? group_size : 1;
  const int first_head = work.head * heads;
  int first_column = work.last_tile() * Pass::kStreamedRows, head = 0;
#pragma unroll 1
  for (int tiles_left = work.tiles; tiles_left > 0;) {
    visit(first_head + head, first_column);
    if (++head == heads) {
      head = 0;
      --tiles_left;
      first_column -= Pass::kStreamedRows;
    }
  }
}

// Copies what for_each_step() needs of an item into uniform registers. False at the end of the queue.
FA_DEVICE bool read_steps(const TileWork& work, TileWork& steps) {
  steps.tiles = uniform(work.tiles);
  if (steps.tiles == 0) return false;
  steps.head = uniform(work.head);
  steps.first_tile = uniform(work.first_tile);
  return true;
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

struct Absent {};

template <bool kPresent, class Type>
using PresentIf = std::conditional_t<kPresent, Type, Absent>;

template <class Pass>
struct BackwardStorage {
  using Config = typename Pass::Config;
  static constexpr int kGroups = 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kConsumerWarps = kGroups * kGroupWarps;

  using ResidentLeft = Tile<Pass::kResidentRows, Config::kHeadDim>;
  using ResidentRight = Tile<Pass::kResidentRows, Config::kHeadDimV>;
  using StreamedLeft = Tile<Pass::kStreamedRows, Config::kHeadDim>;
  using StreamedRight = Tile<Pass::kStreamedRows, Config::kHeadDimV>;

  // A step's dQ is two pieces, one for each warpgroup.
  static constexpr bool kDqSplitsQueries = Pass::kStreamedRows == 2 * kGroupRows;
  static_assert(!Pass::kAddsDq || Pass::kStreamedRows * ResidentLeft::kPanels == 2 * kGroupRows);
  struct DqExchange {
    Tile<Pass::kResidentRows, Pass::kStreamedRows> ds[2];
    DqPiece dq[kGroups];
  };
  // Each thread passes its values to the same thread of the other warpgroup.
  static constexpr int kWeightStages = 2;
  struct WeightExchange {
    float4 weights[kWeightStages][Pass::kStreamedRows / 8][kGroupThreads];
  };
  using Exchange = std::conditional_t<Pass::kAddsDq, DqExchange, PresentIf<Pass::kSharesRows, WeightExchange>>;

  // An item's dK leaves through its K, so the next K needs a buffer of its own.
  static constexpr int kResidentLeftStages = Pass::kAddsDq ? 2 : 1;
  static constexpr int kResidentRightStages = Pass::kAddsDq && ResidentRight::kPanels == 1 ? 2 : 1;

  // Tiles get 224 KB, and the stream takes what is left of that.
  static constexpr int kStreamBytes = 224 * 1024 - sizeof(Exchange) / 1024 * 1024 -
                                      kResidentLeftStages * ResidentLeft::kBytes -
                                      kResidentRightStages * ResidentRight::kBytes;
  static constexpr int kLeftStages = clamp_to(kStreamBytes / (StreamedLeft::kBytes + StreamedRight::kBytes), 2, 3);
  static constexpr int kRightStages =
      min_of(kLeftStages, (kStreamBytes - kLeftStages * StreamedLeft::kBytes) / StreamedRight::kBytes);

  ResidentLeft resident_left[kResidentLeftStages];
  ResidentRight resident_right[kResidentRightStages];
  StreamedLeft left[kLeftStages];
  StreamedRight right[kRightStages];
  Exchange exchange;
  ColumnTerms<Pass::kKeysResident ? Pass::kStreamedRows : 2> columns[kLeftStages];
  Ring<kResidentLeftStages> resident_left_ring;
  Ring<kResidentRightStages> resident_right_ring;
  Ring<kLeftStages> left_ring;
  Ring<kRightStages> right_ring;
  Ring<kWeightStages> weight_ring;
  DqHandover dq_handover[kGroups];
  Ring<1> gradient_ring;  // for an item's dK and dV, on their way out
  Barrier last_dq_done;
  WorkQueue<typename Pass::Work> queue;

  // An item's dV leaves through the buffers of dS.
  FA_DEVICE ResidentRight& staged_dv() { return reinterpret_cast<ResidentRight&>(exchange.ds); }

  FA_DEVICE void init() {
    constexpr int kResidentReaders = Pass::kSharesRows ? kGroupWarps : kConsumerWarps;
    resident_left_ring.init(1, kResidentReaders);
    resident_right_ring.init(1, kResidentReaders);
    left_ring.init(Pass::kKeysResident ? 2 : 1, kConsumerWarps);
    right_ring.init(1, kConsumerWarps);
    if constexpr (Pass::kSharesRows) weight_ring.init(kGroupWarps, kGroupWarps);
    if constexpr (Pass::kAddsDq) {
      for (DqHandover& handover : dq_handover) handover.init();
      gradient_ring.init(kConsumerWarps, 1);
      last_dq_done.init(kConsumerWarps);
    }
    queue.init();
  }
};

}  // namespace fa::sm90
