// One pass of the wide backward kernel. With the keys resident it sums dK and dV, and with the queries dQ. Nothing is
// summed in memory, so every result is deterministic.
#pragma once

#include "nvidia/common/wide_backward.cuh"
#include "nvidia/sm80/backward/scores.cuh"
#include "nvidia/sm80/wide/load.cuh"

namespace fa::sm80::wide {

constexpr int kStreamedRows = 16, kBackwardBlocks = kStreamedRows / 8;

struct BackwardMemory {
  // Two stages, each with an operand of S and one of dP.
  alignas(128) char stages[2][2][HalfTile<kStreamedRows, kMaxHeadDim>::kBytes];
  ScoreExchange<kBackwardBlocks> exchanges[2];
};

template <class Config, bool kKeysResident>
FA_DEVICE void run_backward_pass(const Problem& problem, const Gradients& gradients,
                                 const GradientItem<Config::kFeatures, kStreamedRows>& item, BackwardMemory& memory) {
  constexpr DType kDType = Config::kDType;
  constexpr Streams kStreams = kKeysResident ? Streams::kQueries : Streams::kKeys;
  using Copies = RowCopies<kStreamedRows, kMaxHeadDim, kDType, kDType>;
  const Sequence& sequence = item.sequence;
  const int first_row = item.first_row + own_first_row(), head_k = item.first_query_head / problem.group_size();

  // Operand 0 is that of S, and 1 that of dP.
  const auto operand_row = [&](bool keys, int operand, int row, int head, bool live) -> RowParts {
    const Strided& tensor = keys ? (operand ? problem.v : problem.k) : (operand ? gradients.dout : problem.q);
    const void* first = keys ? tensor.at<uint16_t>(sequence.batch_k, sequence.begin_k + row, head_k)
                             : tensor.at<uint16_t>(sequence.batch_q, sequence.begin_q + row, head);
    return {first, nullptr, !live ? 0 : operand ? problem.head_dim_v : problem.head_dim, 0};
  };
  const auto tile = [&](int number, int operand) {
    return typename Copies::Tile{shared_address(memory.stages[number % 2][operand])};
  };
  // Steps are numbered through the heads at each place of the walk.
  const int heads = item.query_heads, steps = item.walk.steps() * heads;
  const auto start = [&](int number) {
    const int row = item.walk.first_row(number / heads) + Copies::own_row(),
              head = item.first_query_head + number % heads;
    unrolled<2>([&](int operand) {
      Copies::start(tile(number, operand), operand_row(!kKeysResident, operand, row, head, item.met.contains(row)));
    });
  };

  if (steps > 0) start(0);
  ResidentQuarter<kDType> resident[2];
  unrolled<4>([&](int index) {
    const int row = first_row + lane_row(index % 2), rows = kKeysResident ? sequence.len_k : sequence.len_q;
    resident[index / 2].load(index % 2, operand_row(kKeysResident, index / 2, row, item.head, row < rows));
  });
  const TileMasking<kStreams, kStreamedRows> masking(Mask(problem.window, sequence), first_row, kStripRows);
  QuarterSums<kDType> dk_or_dq, dv;

#pragma unroll 1
  for (int number = 0; number < steps; ++number) {
    // Wait for this step's tiles, and load the next one's.
    Copies::finish(tile(number, 0));
    if (number + 1 < steps) start(number + 1);
    // S and dP.
    Accumulator scores[2][1][kBackwardBlocks] = {};
    unrolled<2>([&](int operand) { resident[operand].multiply(scores[operand], tile(number, operand)); });
    unrolled<2>([&](int operand) { memory.exchanges[operand].add_up(scores[operand][0]); });
    // P and dS.
    const int first_column = item.walk.first_row(number / heads), head = item.first_query_head + number % heads;
    const auto statistics = [&](int block, int index) {
      const int query =
          kKeysResident ? first_column + 8 * block + lane_column() + index % 2 : first_row + lane_row(index / 2);
      return query_statistics(problem, gradients, sequence, query, head);
    };
    const Variant<Config::kFeatures> variant(problem, sequence.index, head);
    ScoreGradient<Config, 1, kBackwardBlocks, kKeysResident>{problem,
                                                             sequence,
                                                             variant,
                                                             head,
                                                             first_row,
                                                             first_column,
                                                             masking.needed(first_column),
                                                             item.walk.partial(number / heads),
                                                             own_quarter() == 0}
        .with_features(
            scores[0], scores[1], [&](int, int block, int index) { return statistics(block, index).x; },
            [&](int, int block, int index) { return statistics(block, index).y; });
    // The gradients.
    dk_or_dq.add(scores[1], tile(number, 0));
    if (kKeysResident) dv.add(scores[0], tile(number, 1));
  }

  unrolled<2>([&](int half) {
    const int row = first_row + lane_row(half);
    item.template store<kStreams>(problem, dk_or_dq, half, row, kKeysResident ? gradients.dk : gradients.dq,
                                  problem.head_dim, problem.scale);
    if (kKeysResident) {
      item.template store<kStreams>(problem, dv, half, row, gradients.dv, problem.head_dim_v,
                                    problem.dropout.keep_scale);
    }
  });
}

}  // namespace fa::sm80::wide
