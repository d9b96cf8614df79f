// A block for each tile.
#include "portable/fused/logit_gradient.cuh"
#include "portable/fused/tiled/tile.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kForwardPasses = 8, kForwardTurns = 4, kBackwardPasses = 4;

// As LogSum, but the maximum is never -inf, so that a merge needs one exponential and no test.
struct alignas(8) ScoreSums {
  float maximum = -kLargestFloat, exponentials = -0.f;

  FA_FUSED void merge(const ScoreSums& other) {
    const float rescale = ScalarMath::exp(-fabsf(other.maximum - maximum));
    exponentials = other.maximum > maximum ? exponentials * rescale + other.exponentials
                                           : other.exponentials * rescale + exponentials;
    maximum = fmaxf(maximum, other.maximum);
  }
};

using ForwardTile = Tile<kForwardPasses, float, ScoreSums>;
using BackwardTile = Tile<kBackwardPasses, LogitGradient, char>;

// Without smoothing or a scale.
template <DType kDType>
__global__ __launch_bounds__(kMostThreads) void tiled_cross_entropy_kernel(const Tiling tiling,
                                                                           CrossEntropyForward call) {
  constexpr uint32_t kMinusInfinities = kDType == DType::kBf16 ? 0xff80ff80 : 0xfc00fc00;
  call.logits.dtype = kDType, call.smoothing = 0.f, call.logit_scale = 1.f;
  const ForwardTile tile(tiling, blockIdx.x);
  Word128 logits[kForwardPasses];
  tile.load(call.logits, logits);
  OwnRow own = tile.own_row();
  int64_t label = own.leads ? call.labels[own.row] : 0;
  FA_EACH (pass, kForwardPasses) {
    ScoreSums sums;
    const Pack scores = widen_pack<kDType>(tile.filled(logits[pass], kMinusInfinities));
    FA_EACH (j, kPack) sums.maximum = fmaxf(sums.maximum, scores[j]);
    FA_EACH (j, kPack) sums.exponentials += ScalarMath::exp(scores[j] - sums.maximum);
    tile.put(pass, sums);
  }
  __syncthreads();
  if (!tile.warp_has_turn(0)) return;
#pragma unroll 1
  for (int turn = 1;; ++turn) {
    const ScoreSums sums = tile.merge_pieces(own, [](const ScoreSums& piece) { return piece; });
    if (own.leads) call.finish(own.row, label, LogSum{sums.maximum, sums.exponentials}.lse(), 0.f);
    if (!tile.warp_has_turn(turn)) return;
    own = tile.own_row(turn);
    if (own.leads) label = call.labels[own.row];
  }
}

template <DType kDType>
__global__ __launch_bounds__(kMostThreads) void tiled_cross_entropy_backward_kernel(const Tiling tiling,
                                                                                    const CrossEntropyBackward call) {
  const BackwardTile tile(tiling, blockIdx.x);
  Word128 logits[kBackwardPasses];
  tile.load(call.logits, logits);
  const OwnRow own = tile.own_row();
  tile.share(own, [&] { return LogitGradient(call, own.row); });
  __syncthreads();
  tile.store<kDType>(call.dlogits, [&](int pass) {
    return gradient_of(tile.values(pass), tile.slot(), widen_pack<kDType>(logits[pass]));
  });
}

bool can_tile(const CrossEntropy& call, const Matrix& matrix) {
  return is_tileable(matrix, call.logits.dtype, call.rows, call.width);
}

}  // namespace

bool run_tiled(const CrossEntropyForward& call, const Launch& launch) {
  // A power of two fills a team's lanes.
  const bool suits = call.width < 32 || (call.width < 256 && __builtin_popcount(call.width) > 1);
  const bool plain = !call.known_lse && call.smoothing == 0 && call.logit_scale == 1;
  if (!suits || !plain || !can_tile(call, call.logits)) return false;
  const Tiling tiling = Tiling::once(call.rows, call.width, kForwardPasses, kMostThreads, kForwardTurns);
  const auto kernel = call.logits.dtype == DType::kBf16 ? tiled_cross_entropy_kernel<DType::kBf16>
                                                        : tiled_cross_entropy_kernel<DType::kFp16>;
  launch_tiled("cross-entropy", kernel, tiling, ForwardTile::shared_bytes(tiling), launch, call);
  return true;
}

bool run_tiled(const CrossEntropyBackward& call, const Launch& launch) {
  if (!is_narrow_and_odd(call.width) || !can_tile(call, call.logits) || !can_tile(call, call.dlogits)) return false;
  const Tiling tiling = Tiling::once(call.rows, call.width, kBackwardPasses, kMostThreads);
  const auto kernel = call.logits.dtype == DType::kBf16 ? tiled_cross_entropy_backward_kernel<DType::kBf16>
                                                        : tiled_cross_entropy_backward_kernel<DType::kFp16>;
  launch_tiled("cross-entropy's backward pass", kernel, tiling, BackwardTile::shared_bytes(tiling), launch, call);
  return true;
}

}  // namespace fa::portable
