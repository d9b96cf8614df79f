// One wave's sweep in the FP8 backward. It owns 16 rows, and a step takes the 32 streamed rows of one fragment.
#pragma once

#include "amd/common/running_scale.hpp"
#include "amd/rdna/dropout.hpp"
#include "amd/rdna/fp8_backward/load.hpp"
#include "amd/rdna/scores.hpp"

namespace fa::rdna {

using StepValues = Accumulator[kFragmentBytes / kWmmaRows];

FA_DEVICE void for_each_in_step(auto&& visit) {
  unrolled<kFragmentBytes / 2>([&](int index) FA_LAMBDA { visit(index / kAccumulatorSize, index % kAccumulatorSize); });
}

// kChannels of a gradient of the own rows.
template <class Sweep, int kChannels>
struct GradientSums {
  Accumulator sums[kChannels / kWmmaRows] = {};
  RunningScale scale;

  // Chooses the scale for a step's P or dS, and rounds it. The tile that it will multiply has `tile_scale`.
  FA_DEVICE Fragment round(const StepValues& values, float tile_scale) {
    float amax = 0.f;
    for_each_in_step([&](int tile, int element)
                         FA_LAMBDA { amax = __builtin_fmaxf(amax, magnitude(values[tile][element])); });
    scale.choose(amax, tile_scale, sums);
    const Fragment operand = to_byte_operand(values, [&](const float* four) FA_LAMBDA { return scale.round(four); });
    pin_value(operand);  // or the values would be kept for it
    return operand;
  }

  FA_DEVICE void add(const auto& transposed, Fragment operand) {
    const Fragment operands[] = {operand};
    gemm<Sweep::kDType, Sweep::kReadAhead>(sums, transposed, operands);
  }
};

template <class Sweep>
class QuantizedBackwardWave {
  using Shared = typename Sweep::Shared;
  static constexpr int kWidth = Sweep::kWidth;
  static constexpr Streams kStreams = Sweep::kStreams;
  static constexpr bool kOwnsKeys = Sweep::kOwnsKeys, kSumsDs = Sweep::kSumsDs, kSumsP = Sweep::kSumsP;
  static constexpr bool kHasStages = Variant<Sweep::kFeatures>::kHasStages;

 public:
  // `head` is the own rows': a KV head, or a query head. The sweep sums dK or dQ from `first_channel` on.
  FA_DEVICE QuantizedBackwardWave(const Sequence& sequence, int head, int block_first, int first_channel)
      : sequence_(sequence),
        head_(head),
        first_(block_first + wave_index() * kWmmaRows),
        first_channel_(first_channel) {}

  FA_DEVICE void load(const BackwardOperands& operands, QuantizedSequence start) {
    // Lanes past the sequence repeat its last row, and are masked.
    const int last = (kOwnsKeys ? sequence_.len_k : sequence_.len_q) - 1;
    const int begin = kOwnsKeys ? start.first_row_k : start.first_row_q;
    const auto load_own = [&](const QuantizedOperand& operand, auto& fragments) FA_LAMBDA {
      OwnRow{operand.at(head_, begin + min_of(row(), last)), kWidth / 2, 0}.load(fragments);
      await(fragments);
      return uniform(*operand.scale_at(head_, begin + min_of(first_, last)));
    };
    k_or_q_scale_ = load_own(kOwnsKeys ? operands.k : operands.q, k_or_q_);
    if constexpr (kSumsDs) v_or_do_scale_ = load_own(kOwnsKeys ? operands.v : operands.dout, v_or_do_);
  }

  // Adds what the rows `range` of one query head, or of its KV head, give to the own gradients.
  FA_DEVICE void mainloop(const QuantizedBackwardCall& call, QuantizedSequence start, int query_head, Interval range,
                          Shared& shared) {
    refresh_uniform(first_);  // or what follows from it would be kept for the next head
    const Problem& problem = call.problem;
    const typename Sweep::Walk walk(range);
    const ScoreModifier<Sweep::kFeatures, kStreams, 2> modifier(problem, sequence_, query_head, row(), first_,
                                                                kWmmaRows);
    const float exponent_scale = modifier.exponent_scale(), keep_scale = problem.dropout.keep_scale;
    const WaveDropout<Sweep::kFeatures, kStreams> dropout(problem, sequence_.index, query_head);
    // The wave helps to load all of the block's tiles, and computes on the rows that its own rows meet.
    const Interval met = uniform(Mask(problem.window, sequence_).met_by_any<kStreams>(first_, kWmmaRows));
    QuantizedBackwardLoader<Sweep> loader(call.operands,
                                          kOwnsKeys ? query_head : uniform(query_head / problem.group_size()),
                                          kOwnsKeys ? start.first_row_q : start.first_row_k, range, first_channel_,
                                          {call.operands, query_head, start.first_row_q, sequence_.len_q, row()});

    for (int step = 0; step < walk.steps(); ++step) {
      const TileScales scales = loader.advance(shared);
      const float s_unit = k_or_q_scale_ * scales.q_or_k;
#pragma nounroll
      for (int in_tile = 0; in_tile < kScaleRows; in_tile += kFragmentBytes) {
        const int first = walk.first_row(step) + in_tile;
        if (met.overlap({first, first + kFragmentBytes}).empty()) continue;
        Kept kept[2];
        if (__builtin_expect(dropout.used(), false)) {
          unrolled<2>([&](int tile) FA_LAMBDA { kept[tile] = dropout.draw(first_, first + tile * kWmmaRows); });
        }
        const auto drop = [&](StepValues& values, float scale) FA_LAMBDA {
          if (__builtin_expect(!dropout.used(), true)) return;
          unrolled<2>([&](int tile) FA_LAMBDA { values[tile] = kept[tile](values[tile], scale); });
        };
        const auto scale_and_subtract = [&](StepValues& values, float scale, auto statistic) FA_LAMBDA {
          for_each_in_step([&](int tile, int element) FA_LAMBDA {
            const int row = in_tile + tile * kWmmaRows + WmmaScores::first_row() + element;
            values[tile][element] = values[tile][element] * scale - statistic(row);
            if (element < kAccumulatorSize - 1) return;
            pin_value(values[tile]);  // so that few statistics are in registers at a time
            pin_order();
          });
        };

        // dP - delta.
        StepValues p = {}, ds = {};
        if constexpr (kSumsDs) {
          multiply(ds, shared.do_or_v, in_tile, v_or_do_);
          drop(ds, keep_scale);
          scale_and_subtract(ds, v_or_do_scale_ * scales.do_or_v,
                             [&](int row) FA_LAMBDA { return loader.statistics.delta(shared, row); });
        }

        // P = exp2(scale * S - offset). A variant needs true values, so there the operands' scales come first.
        multiply(p, shared.q_or_k, in_tile, k_or_q_);
        if constexpr (kHasStages) unrolled<2>([&](int tile) FA_LAMBDA { p[tile] *= s_unit; });
        modifier.apply_variant(p, ds, first);
        scale_and_subtract(p, kHasStages ? exponent_scale : exponent_scale * s_unit,
                           [&](int row) FA_LAMBDA { return loader.statistics.offset(shared, row); });
        // An offset is the difference of an LSE and a shift that may both be huge, so P may come out far past 1. The
        // exponential clamps its result for free, but that makes 0 of a NaN, which only dS gets back from delta.
        if constexpr (kSumsP) {
          for_each_in_step([&](int tile, int element)
                               FA_LAMBDA { p[tile][element] -= __builtin_fmaxf(p[tile][element], 0.f); });
        }
        modifier.apply_mask(p, first);
        for_each_in_step([&](int tile, int element) FA_LAMBDA {
          const float value = fast_exp2(p[tile][element]);
          p[tile][element] = kSumsP ? value : __builtin_amdgcn_fmed3f(value, 0.f, 1.f);
        });

        // dS = P (dP - delta). dV' += dO' P, and dK' += Q' dS or dQ' += K' dS'.
        Fragment ds_operand;
        if constexpr (kSumsDs) {
          unrolled<2>([&](int tile) FA_LAMBDA { ds[tile] *= p[tile]; });
          ds_operand = dk_or_dq_.round(ds, scales.q_or_k_transposed);
        }
        if constexpr (kSumsP) {
          drop(p, 1.f);
          dv_.add(shared.do_transposed().from(0, in_tile / 2), dv_.round(p, scales.do_or_v));
        }
        if constexpr (kSumsDs) {
          dk_or_dq_.add(typename Sweep::QOrKTransposed(shared.q_or_k_transposed).from(0, in_tile / 2), ds_operand);
        }
      }
    }
  }

  FA_DEVICE void epilogue(const QuantizedBackwardCall& call) {
    refresh_uniform(first_);
    const Problem& problem = call.problem;
    if (row() >= (kOwnsKeys ? sequence_.owned_k : sequence_.len_q)) return;
    const bool idle = Mask(problem.window, sequence_).met_by<kStreams>(row()).empty();
    const auto store = [&](const auto& gradient, const Strided& tensor, int width, int channel,
                           float factor) FA_LAMBDA {
      const int64_t offset = kOwnsKeys ? tensor.offset(sequence_.batch_k, sequence_.begin_k + row(), head_)
                                       : tensor.offset(sequence_.batch_q, sequence_.begin_q + row(), head_);
      store_row_as(problem.dtype, tensor, offset, width, channel, gradient.sums, gradient.scale.unit() * factor, idle);
    };
    if constexpr (kSumsDs) {
      store(dk_or_dq_, kOwnsKeys ? call.gradients.dk : call.gradients.dq, problem.head_dim, first_channel_,
            problem.scale);
    }
    if constexpr (kSumsP) store(dv_, call.gradients.dv, problem.head_dim_v, 0, problem.dropout.keep_scale);
  }

 private:
  using Own = Fragment[kWidth / kFragmentBytes];

  FA_DEVICE int row() const { return first_ + lane_column(); }

  FA_DEVICE static void multiply(StepValues& sums, typename Sweep::RowMajor tile, int in_tile, const Own& own) {
    gemm<Sweep::kDType, Sweep::kReadAhead>(sums, tile.from(in_tile, 0), own);
  }

  const Sequence& sequence_;
  int head_, first_, first_channel_;
  Own k_or_q_, v_or_do_;
  float k_or_q_scale_, v_or_do_scale_;
  GradientSums<Sweep, Sweep::kDsChannels> dk_or_dq_;
  GradientSums<Sweep, kWidth> dv_;
};

}  // namespace fa::rdna
