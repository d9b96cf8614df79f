// Two ways to a bias's gradient, which is dS wherever there is no soft cap.
//
// BiasTerms adds a lane's values one by one, and serves any call. But those belong to many queries, which lie far apart
// in the gradient. So the usual call takes dS from shared memory, where it passes on its way to dQ. Read back
// transposed, it gives a lane four adjacent keys for one vector addition or store.
#pragma once

#include "core/variant/bias_gradient.h"
#include "nvidia/sm90/bias_tile.cuh"

namespace fa::sm90 {

// One step's terms of the gradients of a bias, of ALiBi's slopes, or of what a score function captures.
template <Features kFeatures, bool kTransposed, int kBlocks>
class BiasTerms {
  using Values = Accumulator[kBlocks];

 public:
  FA_DEVICE explicit BiasTerms(const Problem& problem) : problem_(problem) {}

  FA_DEVICE bool wanted() const { return wants_bias_gradients<kFeatures>(problem_); }

  // Before the variant. The terms lack its derivative, so `dp`, which is dP - delta, may have to be kept.
  FA_DEVICE void keep(const Values& products, const Values& dp) {
    for_each_value<kBlocks>(
        [&](int block, int index) { products_[block].value[index] = products[block].value[index]; });
    if (!has_derivative()) return;
    for_each_value<kBlocks>([&](int block, int index) { dp_[block][index] = dp[block].value[index]; });
  }

  // Resident queries past the sequence's end may hold anything. Streamed ones have been zeroed.
  FA_DEVICE void add(const Values& p, const Values& ds, const At<>& first, int len_q) const {
    add_bias_gradients(problem_, first.sequence, first.head, [&](auto visit) {
      for_each_score<kBlocks, kTransposed>(first, [&](int block, int index, const At<>& at) {
        const bool live = kTransposed || at.query < len_q;
        const float term = has_derivative() ? p[block].value[index] * dp_[block][index] : ds[block].value[index];
        visit(live ? term : 0.f, at, live ? products_[block].value[index] : 0.f);
      });
    });
  }

 private:
  FA_DEVICE bool has_derivative() const {
    return has_any(kFeatures, kSoftCap) && (has_any(kFeatures, kScoreFunction) || problem_.softcap > 0.f);
  }

  const Problem& problem_;
  Values products_;                // only a score function reads these
  volatile float dp_[kBlocks][4];  // in local memory, so that other calls give up no registers for it
};

inline bool adds_whole_tiles(const Problem& problem) {
  const GradientSums& sums = problem.bias_gradient;
  const SumType stored = problem.dtype == DType::kBf16 ? SumType::kBf16 : SumType::kFp16;
  const int64_t steps = sums.batch_stride | sums.head_stride | sums.query_stride | problem.mask.columns;
  return sums.data && (sums.type == SumType::kFp32 || sums.type == stored) && sums.key_stride == 1 && steps % 4 == 0 &&
         reinterpret_cast<uintptr_t>(sums.data) % 16 == 0 && !problem.slope_gradient.data &&
         !has_any(problem.features(), kSoftCap | kScoreFunction);
}

// Adds the warp's 16 keys, which are the rows of `ds` from `warp_row` on. `first` is where the first of them begins.
template <DType kDType, class DsTile>
FA_DEVICE void add_ds_tile(const Problem& problem, const DsTile& ds, int warp_row, const At<>& first) {
  const GradientSums& sums = problem.bias_gradient;
  const int lane = fresh_lane_index(), query = first.query + lane / 4, key = first.key + lane % 4 * 4;
  // One 8 x 8 block has the keys 0 1 4 5 8 9 12 13, and the next has the others.
  const uint32_t address = ds.chunk_address(warp_row + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2, lane / 16);
  const int64_t origin =
      first.sequence * sums.batch_stride + first.head * sums.head_stride + int64_t{query} * sums.query_stride + key;
  const int live_queries = key < problem.mask.columns ? problem.mask.queries - query : 0;
  const auto for_each_four = [&](auto* elements, auto write) {
    elements += origin;
#pragma unroll
    for (int run = 0; run < DsTile::kChannels / 16; ++run) {
      const Fragment blocks = load_matrices_transposed(ds.further(address, 2 * run));
#pragma unroll
      for (int half = 0; half < 2; ++half, elements += 8 * int64_t{sums.query_stride}) {
        const uint2 four{blocks.word[2 * half], blocks.word[2 * half + 1]};
        // Zeros are there already, and a step that is all hidden may lie over another item's tile.
        if (16 * run + 8 * half < live_queries && ((four.x | four.y) & 0x7fff7fffu)) write(elements, four);
      }
    }
  };
  if (sums.type == SumType::kFp32) {
    for_each_four(static_cast<float*>(sums.data), [](float* elements, uint2 four) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(elements), "f"(widen_half<kDType>(four.x, 0)),
                   "f"(widen_half<kDType>(four.x, 1)), "f"(widen_half<kDType>(four.y, 0)),
                   "f"(widen_half<kDType>(four.y, 1)));
    });
  } else {
    for_each_four(static_cast<uint16_t*>(sums.data),
                  [](uint16_t* elements, uint2 four) { *reinterpret_cast<uint2*>(elements) = four; });
  }
}

}  // namespace fa::sm90
