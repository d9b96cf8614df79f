#include "host/plan/choose.h"

#include <cstdlib>
#include <tuple>

#include "core/schedule/forward_order.h"
#include "core/score_function/inputs.h"
#include "host/plan/cost.h"
#include "host/plan/tuning.h"

namespace fa {
namespace {

// AMD kernels tell the two FP8 encodings apart at run time.
bool reads(const KernelInfo& kernel, DType kv_dtype) {
  return kernel.kv_dtype == kv_dtype || (is_amd(kernel.arch) && is_fp8(kernel.kv_dtype) && is_fp8(kv_dtype));
}

// A long prompt's attn_mask may change any score, and is better planned where a kernel can do that.
bool suits_cache_mask(const Problem& problem) {
  constexpr int kMostDrafts = 64;
  const MaskTensor& mask = problem.mask;
  const Geometry& geometry = problem.geometry;
  return mask.data && mask.over_cache && !problem.block_mask.table &&
         (mask.from_diagonal || geometry.block_table || geometry.max_len_q <= kMostDrafts);
}

// A decode kernel has no plan: it reads a dense boolean mask as a bias. A score function gets a soft cap's tiles.
Features needed_of(const KernelInfo& kernel, const Problem& problem) {
  Features needed = problem.features();
  if (const CompiledKernels* function = problem.score_function.kernels) {
    needed = (needed & ~kScoreFunction) | kSoftCap | (function->learns ? kBiasGradient : 0);
  }
  if (has_any(kernel.features, kCacheMask)) return needed & ~(kBias | kTileMask);
  return kernel.role == Role::kDecode && problem.mask.boolean() ? (needed & ~kTileMask) | kBias : needed;
}

bool has_aligned_pages(const Geometry& geometry) {
  return !geometry.block_table || (geometry.page_size % 16 == 0 && !geometry.leftpad_k);
}

// A quantized kernel's operands can be made from any dtype and from pages.
bool serves(const KernelInfo& kernel, const Problem& problem) {
  const bool quantized = kernel.scheme != Scheme::kExact;
  if (!quantized && (kernel.dtype != problem.dtype || !reads(kernel, problem.kv_dtype))) return false;
  if (kernel.head_dim < problem.head_dim || kernel.head_dim_v < problem.head_dim_v) return false;
  // Without pages such a kernel reads whole tiles, but an FP8 cache may hold anything before a window.
  const bool reads_unseen_keys =
      !problem.geometry.block_table && is_fp8(problem.kv_dtype) && problem.window.bounded_left();
  if (kernel.aligned_pages && (!has_aligned_pages(problem.geometry) || reads_unseen_keys)) return false;
  if (has_any(kernel.features, kLatent) != problem.latent) return false;
  if (is_wide(kernel.head_dim) && !is_wide(max_of(problem.head_dim, problem.head_dim_v))) return false;
  if (has_any(kernel.features, kCacheMask) && !suits_cache_mask(problem)) return false;
  return has_all(kernel.features | (quantized ? kPages : 0), needed_of(kernel, problem));
}

}  // namespace

// The smallest bucket wins, then the fewest unneeded features, then a tuned tile, then the quicker forward tile, then
// the manifest's order. Given `rows`, the smallest tile that holds them breaks a tie, or else the largest.
const KernelInfo* choose(Arch arch, const Problem& problem, const Wanted& wanted) {
  // A call of fewer microseconds is bound by its launch, and gets the tile with the least work.
  constexpr double kShortCall = 10;
  const int64_t rows = wanted.rows;
  const int64_t keys = longest_sequence(problem.geometry).len_k;
  const bool forward = wanted.role == Role::kForward || wanted.role == Role::kQuantizedForward;
  const auto tuned = [&](const KernelInfo& kernel) { return wanted.tuned && preferred(kernel, problem); };
  const auto fit = [&](const KernelInfo& kernel) { return std::tuple(!requested(kernel), breadth(kernel)); };
  const auto cost = [&](const KernelInfo& kernel) {
    const auto misfit = std::pair(kernel.block_q < rows, rows > 0 ? std::abs(kernel.block_q - rows) : 0);
    const double time = forward ? max_of(forward_time(kernel, problem, wanted.tuned ? 0 : 1), kShortCall) : 0;
    const double work = forward ? query_tiles(problem.geometry, kernel.block_q) * rows_with_overhead(kernel) : 0;
    return std::tuple(!tuned(kernel), time, work * round_up<int64_t>(keys, kernel.block_k), misfit);
  };
  const KernelInfo* best = nullptr;
  for (const KernelInfo* kernel : kernels_of(arch, wanted.role)) {
    // Most kernels are too wide, and every call's host time pays for looking at them.
    if (best && breadth(*kernel).first > breadth(*best).first && !requested(*kernel)) continue;
    if (kernel->scheme != wanted.scheme || !serves(*kernel, problem)) continue;
    if (wanted.deterministic && !kernel->deterministic) continue;
    if (kernel->on_request && !tuned(*kernel) && !requested(*kernel)) continue;
    if (kernel->most_keys && keys > kernel->most_keys) continue;
    // block_k decides a row's bits, so a call that must not depend on its batch keeps that of the first kernel to fit.
    if (!wanted.tuned && best && fit(*kernel) == fit(*best) && kernel->block_k != best->block_k) continue;
    if (!best || fit(*kernel) < fit(*best) || (fit(*kernel) == fit(*best) && cost(*kernel) < cost(*best)))
      best = kernel;
  }
  return best;
}

const KernelInfo* choose_prefill(Arch arch, const Problem& problem, Scheme scheme, bool batch_independent) {
  Wanted wanted{scheme == Scheme::kExact ? Role::kForward : Role::kQuantizedForward, scheme};
  wanted.tuned = !batch_independent;
  return choose(arch, problem, wanted);
}

}  // namespace fa
