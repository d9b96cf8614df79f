// From S and dP to the operands P and dS, in a step with no variant, no hidden score and no huge LSE.
//
// A warpgroup's own chain of instructions, more than the tensor cores, sets the backward kernel's pace. Most steps need
// no branch, so here each wait for shared memory runs under a GEMM, and the multiplications under the exponentials.
#pragma once

#include "nvidia/sm90/backward/warpgroup.cuh"

namespace fa::sm90 {

// A lane's terms of some runs of 16 queries, read ahead of their use.
template <int kRuns>
struct HeldTerms {
  uint4 runs[kRuns];

  FA_DEVICE void load(const float* terms, int first_run) {
    const uint32_t first = shared_address(terms) + lane_index() % 4 * sizeof(uint4);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs[run] = load_shared_16(first + (first_run + run) * 4 * sizeof(uint4));
  }
  FA_DEVICE float of(int block, int index) const {
    const uint4& four = runs[block / 2 % kRuns];
    return __uint_as_float(block % 2 ? (index % 2 ? four.w : four.z) : (index % 2 ? four.y : four.x));
  }
};

// S and dP must have been issued, and `offsets` loaded for the first runs.
template <class Pass, int kRuns, class ScoreTile, class Operands>
FA_DEVICE void take_plain_step(BackwardGroup<Pass>& own, HeldTerms<kRuns>& offsets, ScoreTile& p, ScoreTile& ds,
                               Operands& p_operands, Operands& ds_operands) {
  constexpr DType kDType = Pass::Config::kDType;
  constexpr int kBlocks = BackwardGroup<Pass>::kBlocks, kHeld = 2 * kRuns;
  const auto& columns = own.shared.columns[own.qk_state().stage];
  const float scale = own.problem.scale * kLog2e;
  const auto for_blocks = [](int begin, int end, auto visit) {
    for_each_value<kBlocks>([&](int block, int index) {
      if (begin <= block && block < end) visit(block, index);
    });
  };
  const auto add_offsets = [&](int first) {
    for_blocks(first, first + kHeld, [&](int block, int index) {
      p[block].value[index] = fmaf(p[block].value[index], scale, offsets.of(block, index));
    });
  };
  const auto exponentiate = [&](int begin, int end) {
    for_blocks(begin, end, [&](int block, int index) { p[block].value[index] = fast_exp2(p[block].value[index]); });
  };
  HeldTerms<kRuns> deltas;
  const auto multiply = [&](int first) {
    for_blocks(first, first + kHeld, [&](int block, int index) {
      ds[block].value[index] = (ds[block].value[index] + deltas.of(block, index)) * p[block].value[index];
    });
  };

  // Half of P while dP runs. The assembler would move the wait for dP above it.
  wait_for_gemms<1>(p);
  add_offsets(0);
  if (kHeld < kBlocks) {
    offsets.load(columns.score, kRuns);
    exponentiate(0, kBlocks / 4);
    add_offsets(kHeld);
  }
  deltas.load(columns.dp, 0);
  exponentiate(kHeld < kBlocks ? kBlocks / 4 : 0, kBlocks / 2);
  pin(p);
  keep_instruction_order();

  // The other half, and dS = P (dP - delta).
  wait_for_gemms<0>(ds);
  exponentiate(kBlocks / 2, kBlocks);
  multiply(0);
  if (kHeld < kBlocks) {
    deltas.load(columns.dp, kRuns);
    multiply(kHeld);
  }
  pack_tile<kDType>(ds_operands, ds);
  pack_tile<kDType>(p_operands, p);
}

}  // namespace fa::sm90
