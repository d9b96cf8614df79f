// From S and dP to P and dS, in an instance that has the registers to read its queries' terms ahead of their use.
//
// Shared memory answers slowly while GEMMs run, and a warpgroup's own chain of instructions sets the kernel's pace. So
// the offsets are read before S is issued, and the deltas take their registers while P is being exponentiated.
#pragma once

#include "nvidia/sm90/backward/warpgroup.cuh"

namespace fa::sm90 {

// A lane's terms of 64 queries.
class HeldTerms {
 public:
  static constexpr int kBlocks = 8;

  // `terms` is either array of a ColumnTerms.
  FA_DEVICE void load(const float* terms, int first_block) {
    const uint32_t first = shared_address(terms + 8 * first_block + lane_index() % 4 * 4);
#pragma unroll
    for (int run = 0; run < kBlocks / 2; ++run) runs_[run] = load_shared_16(first + 16 * run * sizeof(float));
  }

  // Calls visit(a value of the blocks from `blocks` on, the term of its column).
  template <class Visit>
  FA_DEVICE void apply(Accumulator* blocks, Visit visit) const {
    for_each_value<kBlocks>([&](int block, int index) {
      const uint4& four = runs_[block / 2];
      const uint32_t terms[] = {four.x, four.y, four.z, four.w};
      visit(blocks[block].value[index], __uint_as_float(terms[block % 2 * 2 + index % 2]));
    });
  }

 private:
  uint4 runs_[kBlocks / 2];
};

// S and dP have been issued into `p` and `ds`, and `terms` holds the first offsets.
template <class Pass, int kBlocks>
FA_DEVICE void differentiate_ahead(BackwardGroup<Pass>& own, const PassStep<Pass>& step, HeldTerms& terms,
                                   Accumulator (&p)[kBlocks], Accumulator (&ds)[kBlocks]) {
  constexpr int kHeld = HeldTerms::kBlocks, kLast = kBlocks - kHeld;
  static_assert(kLast == 0 || kLast == kHeld);
  const auto& columns = own.shared.columns[own.qk_state().stage];
  const float scale = own.problem.scale * kLog2e;
  const auto add_offset = [&](float& score, float term) { score = fmaf(score, scale, term); };
  const auto add_delta = [](float& dp, float term) { dp += term; };
  const auto exponentiate = [](Accumulator* blocks) {
    for_each_value<kHeld>(
        [&](int block, int index) { blocks[block].value[index] = probability(blocks[block].value[index]); });
  };

  // P = exp(S - LSE) while dP runs.
  wait_for_gemms<1>(p);
  terms.apply(p, add_offset);
  pin(p);
  if (kLast > 0) {
    terms.load(columns.score, kLast);
    exponentiate(p);
    terms.apply(p + kLast, add_offset);
    pin(p);
  }
  // Left to itself, the assembler reads the deltas too early for the registers, or too late to hide the wait.
  keep_instruction_order();
  terms.load(columns.dp, 0);
  keep_instruction_order();
  exponentiate(p + kLast);
  own.hide(step, p);

  // dS = P (dP - delta).
  wait_for_gemms<0>(ds);
  terms.apply(ds, add_delta);
  if (kLast > 0) {
    terms.load(columns.dp, kLast);
    terms.apply(ds + kLast, add_delta);
  }
  own.multiply(ds, p);
  if (step.last) own.release_resident_dov();
}

}  // namespace fa::sm90
