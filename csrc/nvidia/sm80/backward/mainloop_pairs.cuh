// A block of the backward pass whose warps work in pairs, on the same keys but on different GEMMs.
//
//   leader    holds K and sums dV:  S, P, dV, its part of the last step's dQ
//   follower  holds V and sums dK:  its part of the last step's dQ, dP, dS, dK
//
// Each warp has room for its A operands in registers, so shared memory serves a third fewer loads than for teams.
// The two share a scheduler, and their orders let one multiply while the other works on scores. The leader hands P
// over unrounded. Followers fetch Q, which has two stages. Leaders fetch dO, which a step needs late and leaves early.
#pragma once

#include "nvidia/sm80/backward/block.cuh"

namespace fa::sm80 {

template <class Config>
class PairBackward {
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockQ = Config::kBlockQ, kBlockK = Config::kBlockK, kHeadDim = Config::kHeadDim;
  static constexpr int kThreads = Config::kWarps * kWarpSize, kPairs = Config::kWarps / 2;
  static constexpr int kPairRows = kBlockK / kPairs, kStrips = kPairRows / kStripRows, kBlocks = kBlockQ / 8;
  static_assert(Config::kFeatures == 0 && Config::kHeadDimV == kHeadDim);

  using Block = KeyBlock<Config>;
  using Keys = ResidentRows<kThreads, kBlockK, kHeadDim, kStrips, false>;
  using Operands = ResidentRows<kThreads, kBlockK, kHeadDim, kStrips, true>;
  using Stage = QueryStage<Config, kThreads / 2>;
  using Scores = ScoreGradient<Config, kStrips, kBlocks, true>;
  using Masking = TileMasking<Streams::kQueries, kBlockQ>;
  using ScoreTile = typename Block::ScoreTile;

  // Shared memory: K, P, dO, then dS and Q for each stage.
  static constexpr int kPAt = Keys::kBytes, kDoutAt = kPAt + kBlockK * kBlockQ * sizeof(float);
  static constexpr int kStagesAt = kDoutAt + Stage::GradientTile::kBytes;
  static constexpr int kStageBytes = ScoreTile::kBytes + Stage::kQueryBytes;
  // Named barriers. Each pair has one for P.
  static constexpr int kDoutFree = 1, kPReady = 2;

 public:
  static constexpr int kSharedBytes = kStagesAt + 2 * kStageBytes;

  FA_DEVICE PairBackward(const Block& block, char* shared)
      : block_(block), shared_(shared), keys_(shared_address(shared), 0), operands_(0, pair_row()) {}

  FA_DEVICE void run() {
    const Problem& problem = block_.problem;
    block_.sweep([&](QuerySteps<Config> steps) { accumulate(steps); });
    block_.store(sums_, pair_row(), 0, leads() ? block_.gradients.dv : block_.gradients.dk,
                 leads() ? 1.f : problem.scale, leads() ? problem.head_dim_v : problem.head_dim);
  }

 private:
  // Followers come first, since a stage's first threads fetch its statistics.
  FA_DEVICE bool leads() const { return block_.warp / kPairs; }
  FA_DEVICE uint32_t pair() const { return block_.warp % kPairs; }
  FA_DEVICE int pair_row() const { return pair() * kPairRows; }
  FA_DEVICE float4& shared_p(int strip, int block) const {
    float4* own = reinterpret_cast<float4*>(shared_ + kPAt) + pair() * kStrips * kBlocks * kWarpSize + lane_index();
    return own[(block * kStrips + strip) * kWarpSize];
  }
  FA_DEVICE ScoreTile score_gradients(int stage) const {
    return {shared_address(shared_) + kStagesAt + stage * kStageBytes};
  }
  FA_DEVICE Stage queries(int stage) const {
    return {shared_ + kStagesAt + stage * kStageBytes + ScoreTile::kBytes, shared_address(shared_) + kDoutAt};
  }

  FA_DEVICE void accumulate(const QuerySteps<Config> steps) {
    const Problem& problem = block_.problem;
    const auto start_dout = [&](QueryStep step) {
      queries(0).start_dout(problem, block_.gradients, block_.origins, step, steps.has(step));
      commit_copies();
    };
    const auto start_queries = [&](int stage, QueryStep step) {
      queries(stage).start_queries(problem, block_.origins, step, steps.has(step));
    };
    QueryStep step = steps.first();
    block_.start(keys_, problem.k, problem.head_dim);
    if (leads()) {
      start_dout(step);
    } else {
      start_queries(0, step);
    }
    block_.start(operands_, leads() ? problem.k : problem.v, leads() ? problem.head_dim : problem.head_dim_v);
    queries(0).wait();
    if (!leads()) start_queries(1, steps.after(step));

    const Masking masking(block_.mask(), block_.first_key() + pair_row(), kPairRows);
    const Variant<Config::kFeatures> variant(problem, block_.item.sequence.index, step.head);
    QueryStep published{-1};  // the latest step whose dS is complete
    // Both roles run the same code: they differ in which side of dQ they meet the block's barrier on.
#pragma unroll 1
    for (int stage = 0;; stage ^= 1) {
      const bool live = steps.has(step);
      const QueryStep next = steps.after(step);
      // The leader's S, P and dV, or the follower's dP, dS and dK.
      if (live) add_step(step, queries(stage), score_gradients(stage), variant, masking);
      // The follower waits for the next Q and loads the one after it. The leader loads the next dO.
      if (!leads()) {
        if (!live) break;
        queries(stage ^ 1).wait();
        start_queries(stage, steps.after(next));
        published = step;
      } else if (live) {
        wait_at_barrier<kThreads>(kDoutFree);
        start_dout(next);
      }
      // dQ += dS K, for the latest step whose dS is complete.
      if (block_.sums.data && published.head >= 0) {
        block_.add_dq(published, score_gradients(stage ^ leads()), keys_.tile(), [](int) {});
      }
      if (!live) break;
      if (leads()) {
        wait_for_copies<0>();
        __syncthreads();
      }
      published = step;
      step = next;
    }
    wait_for_copies<0>();
  }

  FA_DEVICE void add_step(QueryStep step, Stage tiles, ScoreTile ds, const Variant<Config::kFeatures>& variant,
                          Masking masking) {
    typename Scores::Tile values = {};
    Fragment a[kStrips][kBlocks / 2];
    const auto round = [&] { unrolled<kStrips>([&](int strip) { pack_tile<kDType>(a[strip], values[strip]); }); };
    // S = K Q^T, or dP = V dO^T.
    gemm_k_major<kDType>(values, operands_, leads() ? tiles.queries() : tiles.dout);
    if (leads()) {
      const Scores scores{
          block_.problem, block_.item.sequence,      variant, step.head, block_.first_key() + pair_row(),
          step.query,     masking.needed(step.query)};
      scores.hide(values);
      scores.exponentiate(values, tiles.offsets(0));
      hand_over(values);
      round();
    } else {
      arrive_at_barrier<kThreads>(kDoutFree);
      take_over(values, tiles.deltas(0));
      Block::publish(values, rows_from(ds, pair_row()), 0);
      round();
    }
    // dV += P^T dO, or dK += dS^T Q.
    gemm_mn_major<kDType>(
        sums_, [&](int strip, int k_step) { return a[strip][k_step]; }, leads() ? tiles.dout : tiles.queries());
  }

  FA_DEVICE void hand_over(const typename Scores::Tile& p) const {
    unrolled<kBlocks>([&](int block) {
      unrolled<kStrips>([&](int strip) {
        const float* four = p[strip][block].value;
        shared_p(strip, block) = {four[0], four[1], four[2], four[3]};
      });
    });
    arrive_at_barrier<2 * kWarpSize>(kPReady + pair());
  }

  // From dP to dS.
  template <class Delta>
  FA_DEVICE void take_over(typename Scores::Tile& ds, Delta delta) const {
    Scores::for_each(
        [&](int strip, int block, int index) { ds[strip][block].value[index] -= delta(strip, block, index); });
    wait_at_barrier<2 * kWarpSize>(kPReady + pair());
    unrolled<kBlocks>([&](int block) {
      unrolled<kStrips>([&](int strip) {
        const float4 p = shared_p(strip, block);
        float* gradients = ds[strip][block].value;
        gradients[0] *= p.x, gradients[1] *= p.y, gradients[2] *= p.z, gradients[3] *= p.w;
      });
    });
  }

  const Block block_;
  char* const shared_;
  Keys keys_;
  Operands operands_;
  Accumulator sums_[kStrips][kHeadDim / 8] = {};
};

}  // namespace fa::sm80
