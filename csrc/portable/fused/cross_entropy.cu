// The forward pass gives each row to a team, whose lanes keep running sums. The backward pass needs no sums, so there
// each chunk of a row has a team of its own.
#include "portable/fused/logit_gradient.cuh"
#include "portable/fused/team.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 128, kMostLanes = 512, kForwardPacks = 4, kBackwardPacks = 2;

// This pass only reads, so it has the fewest instructions to spare for each element, and an instance for each dtype.
template <DType kDType>
__global__ __launch_bounds__(kMostLanes) void cross_entropy_kernel(CrossEntropyForward call, const int chunks) {
  call.logits.dtype = kDType;
  const int row = min_of(team_in_grid(), call.rows - 1);
  const bool present = row == team_in_grid();
  const int64_t label = call.labels[row];
  const Row logits = call.logits[row];
  LogSum exponentials;
  float score_sum = 0.f;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Slots<kForwardPacks> slots(chunk, logits.phase(), present ? call.width : kNoWidth);
    Load loads[kForwardPacks];
    FA_EACH (p, kForwardPacks) loads[p] = Load(logits, slots[p]);
    Pack scores[kForwardPacks];
    FA_EACH (p, kForwardPacks) scores[p] = loads[p].widen(kDType);
    if (call.logit_scale != 1.f) {
      rarely();
      FA_EACH (p, kForwardPacks) scores[p] *= call.logit_scale;
    }
    if (call.smoothing != 0.f) {
      FA_EACH (p, kForwardPacks) {
        scores[p].fill_outside(slots[p], 0.f);
        FA_EACH (j, kPack) score_sum += scores[p][j];
      }
    }
    float maximum = -kInfinity;
    FA_EACH (p, kForwardPacks) {
      scores[p].fill_outside(slots[p], -kInfinity);
      FA_EACH (j, kPack) maximum = fmaxf(maximum, scores[p][j]);
    }
    exponentials.raise_to(maximum);
    FA_EACH (p, kForwardPacks)
      FA_EACH (j, kPack) exponentials.sum += ScalarMath::exp(scores[p][j] - exponentials.offset());
  }
  Reducer team;
  exponentials.raise_to(team.maximum(exponentials.maximum));
  float sums[] = {exponentials.sum, score_sum};
  team.sum(sums);
  exponentials.sum = sums[0];
  if (present && threadIdx.x == 0) call.finish(row, label, exponentials.lse(), sums[1]);
}

template <class Load>
__global__ __launch_bounds__(kSmallBlock) void cross_entropy_backward_kernel(const CrossEntropyBackward call,
                                                                             const Divisor chunks) {
  const int group = chunks.quotient(blockIdx.x);
  const int row = group * blockDim.y + threadIdx.y;
  if (row >= call.rows) return;
  const Slots<kBackwardPacks> slots(blockIdx.x - group * chunks.value, call.dlogits[row].phase(), call.width);
  Load loads[kBackwardPacks];
  FA_EACH (p, kBackwardPacks) loads[p] = Load(call.logits[row], slots[p]);
  const LogitGradient gradient(call, row);
  FA_EACH (p, kBackwardPacks)
    store(call.dlogits[row], slots[p], gradient_of(gradient, slots[p], loads[p].widen(call.logits.dtype)));
}

// A lane takes at least 32 packs for each reduction, unless that would leave the device half idle.
int most_lanes(const CrossEntropy& call, const Launch& launch) {
  int lanes = 4;
  while (lanes < kMostLanes / 2 && 2 * lanes * 32 * kPack <= call.width) lanes *= 2;
  while (lanes < kMostLanes && int64_t{lanes} * call.rows < launch.multiprocessors * kMostThreads / 2) lanes *= 2;
  return lanes;
}

}  // namespace

void run(const CrossEntropyForward& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  const bool reads = call.reads_all_logits();
  const Teams<kForwardPacks> teams(reads ? call.width : 1, has_aligned_rows(call.logits), most_lanes(call, launch),
                                   kThreads);
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  const auto kernel = call.logits.dtype == DType::kBf16   ? cross_entropy_kernel<DType::kBf16>
                      : call.logits.dtype == DType::kFp16 ? cross_entropy_kernel<DType::kFp16>
                                                          : cross_entropy_kernel<DType::kFp32>;
  kernel<<<teams.blocks_for(call.rows), teams.block(), 0, stream>>>(call, reads ? teams.chunks : 0);
  check_launch("cross-entropy");
}

void run(const CrossEntropyBackward& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  const Teams<kBackwardPacks> teams(call.width, has_aligned_rows(call.dlogits), kThreads, kThreads);
  const unsigned blocks = teams.blocks_for(call.rows, teams.chunks);
  const bool same_phase = call.logits.data == call.dlogits.data || call.logits.in_phase(call.rows, call.width);
  const auto kernel = same_phase ? cross_entropy_backward_kernel<Load> : cross_entropy_backward_kernel<SkewedLoad>;
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  kernel<<<blocks, teams.block(), 0, stream>>>(call, Divisor::of(teams.chunks));
  check_launch("cross-entropy's backward pass");
}

}  // namespace fa::portable
