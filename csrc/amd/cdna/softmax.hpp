// P and dropout in the forward pass, where a lane holds one query, and 16 of a step's 32 keys.
#pragma once

#include "amd/cdna/lift.hpp"
#include "amd/cdna/scores.hpp"
#include "amd/common/softmax.hpp"
#include "core/dropout.h"

namespace fa::cdna {

constexpr int kStepKeys = kMfmaRows;

template <Features kFeatures, int kKeys = kStepKeys>
using ScoreModifier = KeyScoreModifier<MfmaScores, kFeatures, kKeys>;

// Turns a step's scores into P, as the two operands of the GEMM with V. The work comes in fillers, and a score passes
// through three of them, so that no instruction waits for the one before.
template <DType kDType>
struct Probabilities {
  static constexpr int kFillers = kAccumulatorSize + 2;
  // The fillers leave this many of P for add_to_sum() to sum, which evens out the vector work of a step.
  static constexpr int kLateSums = 8;

  float values[kAccumulatorSize];
  Fragment operands[2];  // operand i is whole after 8 * i + 10 fillers

  Probabilities() = default;
  // All at once.
  FA_DEVICE Probabilities(const Accumulator& scores, OnlineSoftmax<kDType>& softmax) {
    unrolled<kFillers>([&](auto filler) FA_LAMBDA { exponentiate(filler, scores, softmax); });
    unrolled<kLateSums>([&](int index) FA_LAMBDA { add_to_sum(index, softmax); });
  }

  template <int kFiller>
  FA_DEVICE void exponentiate(Constant<kFiller>, const Accumulator& scores, OnlineSoftmax<kDType>& softmax) {
    if constexpr (kFiller < kAccumulatorSize) values[kFiller] = softmax.exponent(scores[kFiller]);
    if constexpr (kFiller >= 1 && kFiller <= kAccumulatorSize) values[kFiller - 1] = fast_exp2(values[kFiller - 1]);
    if constexpr (constexpr int kElement = kFiller - 2; kElement >= 0) {
      if constexpr (kElement < kAccumulatorSize - kLateSums) softmax.sum += values[kElement];
      if constexpr (kElement % 2) {
        const uint32_t packed = pack_operand<kDType>(values[kElement - 1], values[kElement]);
        operands[kElement / 8][kElement % 8 / 2] = packed;
        pin_value(packed);
        pin_value(softmax.sum);
      }
    }
  }

  FA_DEVICE void add_to_sum(int index, OnlineSoftmax<kDType>& softmax) const {
    softmax.sum += values[kAccumulatorSize - kLateSums + index];
    pin_value(softmax.sum);
  }
};

// A step holds four patches of keys for each lane, and four lanes hold a patch's queries. Each of these lanes draws one
// patch, and they trade words, so that Philox runs once for 16 scores.
struct DropoutDraws {
  uint32_t words[4];

  // `query` and the lane agree in their low four bits, and `first_key` is a multiple of 16.
  FA_DEVICE void draw(const DropoutStream& stream, int query, int first_key) {
    const bool odd = lane_index() & 1, upper = lane_index() & 8;
    const PhiloxWords drawn = stream.draw(patch_of(query), patch_of(first_key) + 4 * upper + 2 * lane_half() + odd);
    unrolled<4>([&](int word) FA_LAMBDA { words[word] = drawn.word[word]; });
    constexpr int kSwapNeighbours = 0xb1, kRotateByEight = 0x128;
    trade<kSwapNeighbours>(words[0], words[1], odd);
    trade<kSwapNeighbours>(words[2], words[3], odd);
    trade<kRotateByEight>(words[0], words[2], upper);
    trade<kRotateByEight>(words[1], words[3], upper);
  }

  // Whether the probability in this element of the lane's accumulator stays.
  FA_DEVICE bool keeps(const DropoutStream& stream, int element) const {
    return stream.keeps(words[element / 8 * 2 + element / 2 % 2], element / 4 % 2 * 2 + element % 2);
  }

  FA_DEVICE void drop(const DropoutStream& stream, Fragment& operand, int index) const {
    unrolled<4>([&](int pair) FA_LAMBDA {
      const uint32_t word = words[2 * index + pair % 2];
      operand[pair] &=
          (stream.keeps(word, pair / 2 * 2) ? 0xffffu : 0) | (stream.keeps(word, pair / 2 * 2 + 1) ? 0xffff0000u : 0);
    });
  }

 private:
  // Transposes the 2 x 2 words of two partner lanes.
  template <int kControl>
  FA_DEVICE static void trade(uint32_t& first, uint32_t& second, bool is_second) {
    const uint32_t received = __builtin_amdgcn_mov_dpp(is_second ? first : second, kControl, 0xf, 0xf, true);
    first = is_second ? received : first;
    second = is_second ? second : received;
  }
};

}  // namespace fa::cdna
