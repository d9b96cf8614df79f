// One wave of the forward pass below 16 bits. As in forward/config.hpp, it owns 16 queries, both GEMMs are transposed,
// and its steps come in plain order. A step takes the 64 keys that share a scale.
#pragma once

#include "amd/common/quantized_softmax.hpp"
#include "amd/rdna/dropout.hpp"
#include "amd/rdna/fp8_forward/load.hpp"
#include "amd/rdna/scores.hpp"

namespace fa::rdna {

template <class Traits>
class QuantizedForwardWave {
  static constexpr int kWidth = Traits::kWidth, kScoreTiles = kScaleRows / kWmmaRows;
  using Qk = DotProducts<Traits::kScheme>;
  using Softmax = QuantizedSoftmax<Traits, WmmaScores, kScoreTiles>;
  using Products = Vector<typename Qk::Element, kAccumulatorSize>;

 public:
  FA_DEVICE QuantizedForwardWave(const Problem& problem, const Sequence& sequence, QuantizedSequence start, int head,
                                 int block_first)
      : sequence_(sequence),
        start_(start),
        head_(head),
        first_query_(block_first + wave_index() * kWmmaRows),
        modifier_(problem, Mask(problem.window, sequence), sequence.index, head, live_query(), first_query_,
                  kWmmaRows) {
    // Loaded values move to scalar registers now, or the main loop would wait for them, and so for every load.
    modifier_.variant = uniform_record(modifier_.variant);
  }

  // `keys` is what the whole block sees, and is not empty.
  FA_DEVICE void mainloop(const QuantizedForwardCall& call, Interval keys, typename Traits::Shared& shared) {
    const Problem& problem = call.problem;
    Fragment q[kWidth / kFragmentBytes];
    query_row(call).load(q);
    const float query_scale = terms(call).scale * (modifier_.variant.plain() ? modifier_.exponent_scale() : 1.f);
    const typename Traits::Walk walk(keys);
    QuantizedForwardLoader<Traits> loader(call, sequence_, start_.first_row_k, uniform(head_k(problem)), keys);
    const WaveDropout<Traits::kFeatures, Streams::kKeys> dropout(problem, sequence_.index, head_);
    // The wave helps to load all of the block's tiles, and computes on those that its own queries see.
    const Interval seen = uniform(Mask(problem.window, sequence_).keys_of_any(first_query_, kWmmaRows));
    Products zeros = bit_cast<typename Qk::Element>(Qk::kZero);
    if constexpr (Qk::kInt8) refresh(zeros);  // or each step would fill every sum anew
    await(q);
    pin_value(query_scale);

    for (int step = 0; step < walk.steps(); ++step) {
      const float key_scale = loader.advance(shared);
      const int key = walk.first_row(step);
      if (seen.overlap({key, key + kScaleRows}).empty()) continue;

      // S' = K Q'. Then the variant, the mask and rescaling, which most tiles do not need.
      Products s[kScoreTiles];
      unrolled<kScoreTiles>([&](int tile) FA_LAMBDA { s[tile] = zeros; });
      gemm<Traits::kDType, Traits::kReadAhead>(s, typename Traits::Keys(shared.keys), q);
      auto top = Qk::kLeast;
      for_each_score([&](int tile, int element) FA_LAMBDA { top = Qk::larger(top, s[tile][element]); });
      softmax_.update_maximum(softmax_.prepare(key, query_scale * key_scale, modifier_), s, top, modifier_, out_);

      // P = exp2(scale * S - offset), rounded to E4M3.
      Accumulator p[kScoreTiles];
      exponentiate(p);
      if (__builtin_expect(dropout.used(), false)) {
        unrolled<kScoreTiles>([&](int tile)
                                  FA_LAMBDA { p[tile] = dropout.draw(first_query_, key + tile * kWmmaRows)(p[tile]); });
      }
      Fragment operands[kScoreTiles / 2];
      unrolled<kScoreTiles / 2>([&](int pair) FA_LAMBDA {
        operands[pair] = to_byte_operand(
            p + 2 * pair, [](const float* four) FA_LAMBDA { return pack_e4m3(four[0], four[1], four[2], four[3]); });
      });

      // O' += V' P'.
      gemm<Traits::kDType, Traits::kReadAhead>(out_, typename Traits::Values(shared.values), operands);
    }
  }

  // Normalizes the rows of O, applies V's scales, and stores the rows with their LSE. Unless it has `attended`, the
  // sequence may have no operands.
  FA_DEVICE void epilogue(const QuantizedForwardCall& call, bool attended) {
    const Problem& problem = call.problem;
    const float shift = attended ? terms(call).shift * modifier_.variant.scale_log2 : 0.f;
    const RowResult result =
        RowFinisher(problem, sequence_.index, head_)(softmax_.row_offset() + shift, softmax_.row_sum());
    const int query = first_query_ + lane_column(), row = sequence_.begin_q + query;
    if (query >= sequence_.len_q) return;
    if (lane_half() == 0) *problem.lse.at(sequence_.batch_q, row, head_) = result.lse;

    const int64_t pair = int64_t{sequence_.index} * problem.heads_k + uniform(head_k(problem));
    const Buffer scales(call.operands.v_scales + pair * kWidth, attended ? kWidth * sizeof(float) : 0);
    unrolled<kWidth / kWmmaRows>([&](int tile) FA_LAMBDA {
      const uint32_t offset = (tile * kWmmaRows + WmmaScores::first_row()) * sizeof(float);
      using Quad = Vector<float, 4>;
      // Rows come first: a plain sum times a large scale of V could overflow.
      out_[tile] *= result.out_scale;
      out_[tile].lo *= scales.load<Quad>(offset);
      out_[tile].hi *= scales.load<Quad>(offset + sizeof(Quad));
      // Left to itself, the compiler would hold all the scales at once, in as many registers as O.
      refresh(out_[tile]);
      if (tile % 4 == 3) pin_order();
    });
    store_row_as(problem.dtype, problem.out, problem.out.offset(sequence_.batch_q, row, head_), problem.head_dim_v, 0,
                 out_, 1.f, !modifier_.layout.meets_any());
  }

 private:
  // Lanes past the sequence repeat its last query.
  FA_DEVICE int live_query() const { return min_of<int>(first_query_ + lane_column(), sequence_.len_q - 1); }
  FA_DEVICE int head_k(const Problem& problem) const { return head_ / problem.group_size(); }
  FA_DEVICE QueryTerms terms(const QuantizedForwardCall& call) const {
    return *call.operands.terms.at(head_, start_.first_row_q + live_query());
  }

  FA_DEVICE OwnRow query_row(const QuantizedForwardCall& call) const {
    if (!Traits::in_place(call.operands)) {
      return {call.operands.q.at(head_, start_.first_row_q + live_query()), kWidth / 2, 0};
    }
    const Problem& problem = call.problem;
    return {problem.q.at<uint8_t>(sequence_.batch_q, sequence_.begin_q + live_query(), head_), problem.head_dim / 2, 0};
  }

  FA_DEVICE static void for_each_score(auto&& visit) {
    unrolled<kScoreTiles * kAccumulatorSize>(
        [&](int index) FA_LAMBDA { visit(index / kAccumulatorSize, index % kAccumulatorSize); });
  }

  // Two running sums, so that the additions can issue in pairs.
  FA_DEVICE void exponentiate(Accumulator (&p)[kScoreTiles]) {
    float sums[2] = {softmax_.sum, -0.f};
    for_each_score([&](int tile, int element) FA_LAMBDA {
      p[tile][element] = fast_exp2(softmax_.exponent(tile * kAccumulatorSize + element));
      sums[element % 2] += p[tile][element];
    });
    softmax_.sum = sums[0] + sums[1];
    pin_value(softmax_.sum);  // or P would be kept for it through dropout
  }

  const Sequence& sequence_;
  QuantizedSequence start_;
  int head_, first_query_;
  typename Softmax::Modifier modifier_;
  Softmax softmax_;
  Accumulator out_[kWidth / kWmmaRows] = {};
};

}  // namespace fa::rdna
