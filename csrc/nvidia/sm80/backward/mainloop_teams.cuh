// A block of the backward pass whose warps all do the same, in step.
//
// A team of warps shares one or two strips of keys: its members divide the queries for S and dP, and the channels for
// dK and dV. A team of one feeds P and dS to those GEMMs from registers; a larger one passes them through shared
// memory.
#pragma once

#include "nvidia/sm80/backward/block.cuh"

namespace fa::sm80 {

template <class Config>
class TeamBackward {
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockQ = Config::kBlockQ, kBlockK = Config::kBlockK, kHeadDim = Config::kHeadDim;
  static constexpr int kThreads = Config::kWarps * kWarpSize, kTeam = Config::kTeam, kStages = Config::kStages;
  static constexpr int kTeamRows = kBlockK / (Config::kWarps / kTeam), kStrips = kTeamRows / kStripRows;
  static constexpr int kColumns = kBlockQ / kTeam, kBlocks = kColumns / 8;
  static_assert(kStages == 1 || kStages == 2);

  using Block = KeyBlock<Config>;
  using Keys = ResidentRows<kThreads, kBlockK, kHeadDim, kStrips, false>;
  using Values = ResidentRows<kThreads, kBlockK, Config::kHeadDimV, kStrips, Config::kValuesInRegisters>;
  using Stage = QueryStage<Config, kThreads>;
  using Scores = ScoreGradient<Config, kStrips, kBlocks, true>;
  using Masking = TileMasking<Streams::kQueries, kColumns>;
  using ScoreTile = typename Block::ScoreTile;

  // Shared memory: K, V, P, then dS and the queries for each stage.
  static constexpr int kPAt = Keys::kBytes + Values::kBytes;
  static constexpr int kStagesAt = kPAt + (kTeam > 1 ? ScoreTile::kBytes : 0);
  static constexpr int kStageBytes = ScoreTile::kBytes + Stage::kBytes;

 public:
  static constexpr int kSharedBytes = kStagesAt + kStages * kStageBytes;

  FA_DEVICE TeamBackward(const Block& block, char* shared)
      : block_(block),
        shared_(shared),
        keys_(shared_address(shared), team_row()),
        values_(shared_address(shared) + Keys::kBytes, team_row()) {}

  FA_DEVICE void run() {
    const Problem& problem = block_.problem;
    block_.sweep([&](QuerySteps<Config> steps) { accumulate(steps); });
    block_.store(dv_, team_row(), value_channel(), block_.gradients.dv, problem.dropout.keep_scale, problem.head_dim_v);
    block_.store(dk_, team_row(), key_channel(), block_.gradients.dk, problem.scale, problem.head_dim);
  }

 private:
  FA_DEVICE int team_row() const { return block_.warp / kTeam * kTeamRows; }
  FA_DEVICE uint32_t member() const { return block_.warp % kTeam; }
  FA_DEVICE uint32_t key_channel() const { return member() * (kHeadDim / kTeam); }
  FA_DEVICE uint32_t value_channel() const { return member() * (Config::kHeadDimV / kTeam); }
  FA_DEVICE ScoreTile shared_p() const { return {shared_address(shared_) + kPAt}; }
  FA_DEVICE ScoreTile score_gradients(int stage) const {
    return {shared_address(shared_) + kStagesAt + stage * kStageBytes};
  }
  FA_DEVICE Stage queries(int stage) const {
    char* memory = shared_ + kStagesAt + stage * kStageBytes + ScoreTile::kBytes;
    return {memory, shared_address(memory) + Stage::kQueryBytes};
  }

  FA_DEVICE void accumulate(const QuerySteps<Config> steps) {
    const Problem& problem = block_.problem;
    block_.start(keys_, problem.k, problem.head_dim);
    block_.start(values_, problem.v, problem.head_dim_v);
    const auto start = [&](int stage, QueryStep step) {
      queries(stage).start_dout(problem, block_.gradients, block_.origins, step, steps.has(step));
      queries(stage).start_queries(problem, block_.origins, step, steps.has(step));
    };
    QueryStep step = steps.first();
    start(0, step);
    queries(0).wait();
    if (kStages == 2) start(1, steps.after(step));

    const Masking masking(block_.mask(), block_.first_key() + team_row(), kTeamRows);
    Variant<Config::kFeatures> variant(problem, block_.item.sequence.index, step.head);
#pragma unroll 1
    for (int stage = 0; steps.has(step); stage ^= kStages - 1) {
      if (Scores::kHasFeatures && steps.opens_head(step)) variant = {problem, block_.item.sequence.index, step.head};
      add_dk_and_dv(step, stage, variant, masking, steps.walk.partial(step.number));
      // This barrier publishes dS and frees the stage. With two stages it also delivers the next one.
      const QueryStep next = steps.after(step);
      if constexpr (kStages == 2) {
        queries(stage ^ 1).wait();
      } else {
        __syncthreads();
      }
      // dQ += dS K, and load the next Q and dO.
      const auto refill = [&] { start(stage, kStages == 2 ? steps.after(next) : next); };
      if (block_.sums.data) {
        // Inside the GEMM, the refill's address arithmetic overlaps it.
        block_.add_dq(step, score_gradients(stage), keys_.tile(), [&](int k_step) {
          if (k_step == (kStages == 2 ? kBlockK / 32 : 1)) refill();
        });
      } else {
        refill();
      }
      if (kStages == 1) queries(stage).wait();
      step = next;
    }
    wait_for_copies<0>();
  }

  FA_DEVICE void add_dk_and_dv(QueryStep step, int stage, const Variant<Config::kFeatures>& variant, Masking masking,
                               bool partial) {
    const Stage tiles = queries(stage);
    const int column = member() * kColumns, first_query = step.query + column;
    const Scores scores{
        block_.problem, block_.item.sequence,        variant, step.head, block_.first_key() + team_row(),
        first_query,    masking.needed(first_query), partial};
    // S = K Q^T and dP = V dO^T.
    typename Scores::Tile p = {}, ds = {};
    gemm_k_major<kDType>(p, keys_, rows_from(tiles.queries(), column));
    if (!Scores::kHasFeatures) scores.hide(p);
    gemm_k_major<kDType>(ds, values_, rows_from(tiles.dout, column));
    // P = exp(S - LSE), and dS = P (dP - delta).
    if constexpr (Scores::kHasFeatures) {
      scores.with_features(p, ds, tiles.offsets(column), tiles.deltas(column));
    } else {
      scores.plain(p, ds, tiles.offsets(column), tiles.deltas(column));
    }

    // dV += P^T dO and dK += dS^T Q.
    const ScoreTile team_p = rows_from(shared_p(), team_row()), team_ds = rows_from(score_gradients(stage), team_row());
    Block::publish(ds, team_ds, member() * kBlocks);
    if constexpr (kTeam == 1) {
      gemm_mn_major<kDType>(dv_, rounded<kDType>(p), tiles.dout);
      gemm_mn_major<kDType>(dk_, rounded<kDType>(ds), tiles.queries());
    } else {
      Block::publish(p, team_p, member() * kBlocks);
      __syncthreads();
      gemm_mn_major<kDType>(dv_, operand_a(team_p), tiles.dout, value_channel());
      gemm_mn_major<kDType>(dk_, operand_a(team_ds), tiles.queries(), key_channel());
    }
  }

  const Block block_;
  char* const shared_;
  Keys keys_;
  Values values_;
  Accumulator dk_[kStrips][kHeadDim / kTeam / 8] = {};
  Accumulator dv_[kStrips][Config::kHeadDimV / kTeam / 8] = {};
};

}  // namespace fa::sm80
