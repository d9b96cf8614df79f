// The backward pass's loader: tiles of Q and dO with their rows' statistics, for each query head of a KV head in turn.
#pragma once

#include "core/softmax.h"
#include "nvidia/sm80/gemm.cuh"

namespace fa::sm80 {

// One tile of one head's queries.
struct QueryStep {
  int head, query;
  int number;  // in the walk

  FA_DEVICE int64_t offset(int64_t head_stride, int64_t row_stride) const {
    return static_cast<uint32_t>(head) * head_stride + static_cast<uint32_t>(query) * row_stride;
  }
};

// Where a sequence's first query of head 0 lies in each tensor that the stream touches.
struct QueryOrigins {
  struct alignas(16) Statistic {
    const float* data;
    int64_t head_stride;
  };
  Statistic lse_and_delta[2];
  const uint16_t *q, *dout;
  float* dq;
  int len_q;

  QueryOrigins() = default;
  FA_DEVICE QueryOrigins(const Problem& problem, const Gradients& gradients, const Sequence& sequence, float* dq_sums)
      : lse_and_delta{{problem.lse.at(sequence.batch_q, sequence.begin_q, 0), problem.lse.head_stride},
                      {gradients.delta.at(sequence.batch_q, sequence.begin_q, 0), gradients.delta.head_stride}},
        q(problem.q.at<uint16_t>(sequence.batch_q, sequence.begin_q, 0)),
        dout(gradients.dout.at<uint16_t>(sequence.batch_q, sequence.begin_q, 0)),
        dq(dq_sums),
        len_q(sequence.len_q) {}

  FA_DEVICE int rows_of(QueryStep step, bool exists) const { return exists ? len_q - step.query : 0; }
};

// Walks the query tiles once for each head.
template <class Config>
struct QuerySteps {
  static constexpr bool kListed = has_any(Config::kFeatures, kTileMask);

  Interval heads;
  WalkFor<Config::kFeatures, Streams::kQueries, Config::kBlockQ> walk;

  FA_DEVICE QueryStep first() const { return {heads.begin, walk.first_row(0), 0}; }
  FA_DEVICE bool has(QueryStep step) const { return step.head < heads.end; }
  FA_DEVICE bool opens_head(QueryStep step) const {
    return kListed ? step.number == 0 : step.query == walk.first_row(0);
  }
  FA_DEVICE QueryStep after(QueryStep step) const {
    const bool wraps = kListed ? step.number == walk.steps() - 1 : step.query == walk.first_row(walk.steps() - 1);
    return {step.head + wraps, wraps ? walk.first_row(0) : walk.row_after(step.number, step.query),
            wraps ? 0 : step.number + 1};
  }
};

template <class Config, int kThreads>
struct QueryStage {
  static constexpr int kBlockQ = Config::kBlockQ;
  static_assert(2 * kBlockQ <= kThreads);
  using QueryTile = HalfTile<kBlockQ, Config::kHeadDim>;
  using GradientTile = HalfTile<kBlockQ, Config::kHeadDimV>;
  static constexpr int kQueryBytes = QueryTile::kBytes + 2 * kBlockQ * sizeof(float);
  static constexpr int kBytes = kQueryBytes + GradientTile::kBytes;

  char* memory;  // Q, then the statistics
  GradientTile dout;

  FA_DEVICE QueryTile queries() const { return {shared_address(memory)}; }

  // The offset or the delta of the queries in this lane's columns, for a warp whose first column is `column`.
  FA_DEVICE auto offsets(int column) const { return lane_statistics(column); }
  FA_DEVICE auto deltas(int column) const { return lane_statistics(kBlockQ + column); }

  // Rows past the sequence's end become zeros, as do all of a step that does not exist. Without a branch, the compiler
  // can weave these into a GEMM. dO joins the next group of copies, and Q and the statistics end one.
  FA_DEVICE void start_dout(const Problem& problem, const Gradients& gradients, const QueryOrigins& origins,
                            QueryStep step, bool exists) const {
    fill(dout, origins.dout, gradients.dout, step, origins.rows_of(step, exists), problem.head_dim_v);
  }
  FA_DEVICE void start_queries(const Problem& problem, const QueryOrigins& origins, QueryStep step, bool exists) const {
    const int rows = origins.rows_of(step, exists);
    fill(queries(), origins.q, problem.q, step, rows, problem.head_dim);
    const int own_row = threadIdx.x % kBlockQ;
    const QueryOrigins::Statistic source = origins.lse_and_delta[threadIdx.x / kBlockQ % 2];
    asm volatile(
        "{.reg .pred mine; setp.lt.u32 mine, %3, %4; @mine cp.async.ca.shared.global [%0], [%1], 4, %2;}" ::"r"(
            shared_address(own_statistic())),
        "l"(source.data + step.offset(source.head_stride, 1) + own_row), "r"(own_row < rows ? 4 : 0), "r"(threadIdx.x),
        "n"(2 * kBlockQ)
        : "memory");
    commit_copies();
  }

  // Ends in a barrier. Each LSE is converted once, by the thread that copied it.
  FA_DEVICE void wait() const {
    wait_for_copies<0>();
    if (threadIdx.x < kBlockQ) *own_statistic() = backward_offset(*own_statistic());
    __syncthreads();
  }

 private:
  template <class Tile>
  FA_DEVICE static void fill(Tile tile, const uint16_t* origin, const Strided& tensor, QueryStep step, int rows,
                             uint32_t channels) {
    tile.template fill_async<kThreads>(origin + step.offset(tensor.head_stride, tensor.row_stride),
                                       tensor.row_stride * kHalfBytes, rows, channels / kChunkChannels);
  }

  // The four statistics that a lane needs from a run of 16 lie side by side, like a dropout patch.
  FA_DEVICE float* statistics() const { return reinterpret_cast<float*>(memory + QueryTile::kBytes); }
  FA_DEVICE float* own_statistic() const { return statistics() + 4 * patch_of(threadIdx.x) + slot_of(threadIdx.x); }
  FA_DEVICE auto lane_statistics(int first) const {
    const auto* runs = reinterpret_cast<const float4*>(statistics() + first) + lane_index() % 4;
    return [runs](int, int block, int index) {
      const float4 four = runs[block / 2 * 4];
      return block % 2 ? (index % 2 ? four.w : four.z) : (index % 2 ? four.y : four.x);
    };
  }
};

}  // namespace fa::sm80
