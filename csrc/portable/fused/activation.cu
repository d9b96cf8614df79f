// A team for each chunk of each row.
#include "portable/fused/team.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 128, kPacks = 2;

template <bool kBackward, class Load>
__global__ __launch_bounds__(kSmallBlock) void activation_kernel(const Activation call, const Divisor chunks) {
  const int group = chunks.quotient(blockIdx.x);
  const int row = group * blockDim.y + threadIdx.y;
  if (row >= call.rows) return;
  const Slots<kPacks> slots(blockIdx.x - group * chunks.value, call.out[row].phase(), call.width);
  Load xs[kPacks], ys[kPacks], gradients[kPacks];
  FA_EACH (p, kPacks) {
    xs[p] = Load(call.x[row], slots[p]);
    if (call.y) ys[p] = Load(call.y[row], slots[p]);
    if (kBackward) gradients[p] = Load(call.gradient[row], slots[p]);
  }
  FA_EACH (p, kPacks) {
    Pack x = xs[p].widen(call.x.dtype), y = call.y ? ys[p].widen(call.y.dtype) : Pack{};
    const Pack gradient = kBackward ? gradients[p].widen(call.gradient.dtype) : Pack{};
    with_kind(call.kind, [&](auto kind) {
      FA_EACH (j, kPack) {
        const auto result = activate<decltype(kind)::kValue, ScalarMath>(x[j], y[j]);
        x[j] = kBackward ? result.by_x * gradient[j] : result.value;
        y[j] = result.by_y * gradient[j];
      }
    });
    store(call.out[row], slots[p], x);
    if (kBackward && call.out_y) store(call.out_y[row], slots[p], y);
  }
}

}  // namespace

void run(const Activation& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  const Teams<kPacks> teams(call.width, has_aligned_rows(call.out), kThreads, kThreads);
  const unsigned blocks = teams.blocks_for(call.rows, teams.chunks);
  const auto fits = [&](const Matrix& input) { return input.in_phase(call.rows, call.width); };
  auto kernel = call.gradient ? activation_kernel<true, SkewedLoad> : activation_kernel<false, SkewedLoad>;
  if (fits(call.x) && fits(call.y) && fits(call.gradient)) {
    kernel = call.gradient ? activation_kernel<true, Load> : activation_kernel<false, Load>;
  }
  kernel<<<blocks, teams.block(), 0, static_cast<cudaStream_t>(launch.stream)>>>(call, Divisor::of(teams.chunks));
  check_launch("the activation function");
}

}  // namespace fa::portable
