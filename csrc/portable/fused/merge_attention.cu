// A team of up to 32 lanes for each (token, head).
#include "portable/fused/instance.cuh"
#include "portable/fused/team.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::fused {

// The lean instances join two parts of one 16-bit dtype, with rows of one chunk.
template <class Instance>
FA_INLINE void describe(MergeForward& call, Instance&& instance) {
  instance.is(call.parts, 2), instance.is_16_bit(call.outs[0]), instance.is_16_bit(call.outs[1]);
  instance.is_16_bit(call.out);
}

template <class Instance>
FA_INLINE void describe(MergeBackward& call, Instance&& instance) {
  instance.is(call.parts, 2), instance.is_16_bit(call.outs[0]), instance.is_16_bit(call.outs[1]);
  instance.is_16_bit(call.dout), instance.is_16_bit(call.douts[0]), instance.is_16_bit(call.douts[1]);
}

}  // namespace fa::fused

namespace fa::portable {
namespace {

constexpr int kThreads = 128, kPacks = 2;

template <class Instance, class Body>
FA_FUSED void for_each_chunk(int chunks, Body body) {
#pragma unroll 1
  for (int chunk = 0; chunk < (Instance::kLean ? 1 : chunks); ++chunk) body(chunk);
}

// Two parts are unrolled, so that both are loaded at once.
template <class Instance, class Body>
FA_FUSED void for_each_part(const Merge& call, Body body) {
  if constexpr (Instance::kLean) {
    body(0), body(1);
  } else {
#pragma unroll 1
    for (int part = 0; part < call.parts; ++part) body(part);
  }
}

template <class Instance>
__global__ __launch_bounds__(kSmallBlock) void merge_attention_kernel(MergeForward call, const int chunks) {
  specialize<Instance>(call);
  const int row = team_in_grid();
  if (row >= call.rows) return;
  const Place at = call.place_of(row);
  for_each_chunk<Instance>(chunks, [&](int chunk) {
    const Slots<kPacks> slots(chunk, call.out[row].phase(), call.width);
    Pack sums[kPacks] = {};
    LogSum whole;
    for_each_part<Instance>(call, [&](int part) {
      Load loads[kPacks];
      FA_EACH (p, kPacks) loads[p] = Load(call.outs[part][at], slots[p]);
      const float lse = call.lse_of(part, at), rescale = whole.raise_to(lse);
      const float weight = ScalarMath::exp(lse - whole.offset());
      whole.sum += weight;
      FA_EACH (p, kPacks) {
        const Pack out = loads[p].widen(call.outs[part].dtype);
        FA_EACH (j, kPack) sums[p][j] = lse == -kInfinity ? sums[p][j] : sums[p][j] * rescale + out[j] * weight;
      }
    });
    const float scale = whole.sum == 0.f ? 0.f : fast_reciprocal(whole.sum);
    FA_EACH (p, kPacks) {
      sums[p] *= scale;
      store(call.out[row], slots[p], sums[p]);
    }
    if (threadIdx.x == 0) call.lse.value(at) = whole.lse();
  });
}

template <class Instance>
__global__ __launch_bounds__(kSmallBlock) void merge_attention_backward_kernel(MergeBackward call, const int chunks) {
  constexpr int kParts = Instance::kLean ? 2 : kMaxParts;
  __shared__ float lses[kParts][kSmallBlock], dots[kParts][kSmallBlock];
  specialize<Instance>(call);
  const int row = min_of(team_in_grid(), call.rows - 1), width = row == team_in_grid() ? call.width : kNoWidth;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, phase = call.douts[0][row].phase();
  const Place at = call.place_of(row);
  const float dlse = call.dlse_of(at);

  LogSum whole;
  Reducer team;
  float weighted_dots = 0.f;
  for_each_part<Instance>(call, [&](int part) {
    const float lse = call.lse_of(part, at);
    float dot = 0.f;
    for_each_chunk<Instance>(chunks, [&](int chunk) {
      const Slots<kPacks> slots(chunk, phase, width);
      Load outs[kPacks], douts[kPacks];
      FA_EACH (p, kPacks) outs[p] = Load(call.outs[part][at], slots[p]), douts[p] = Load(call.dout[at], slots[p]);
      FA_EACH (p, kPacks) {
        if (!slots[p].present()) continue;
        Pack out = outs[p].widen(call.outs[part].dtype), dout = douts[p].widen(call.dout.dtype);
        if (!slots[p].whole()) out.fill_outside(slots[p], 0.f), dout.fill_outside(slots[p], 0.f);
        FA_EACH (j, kPack) dot += out[j] * dout[j];
      }
    });
    lses[part][thread] = lse, dots[part][thread] = dot = team.sum(dot);
    const float rescale = whole.raise_to(lse), weight = ScalarMath::exp(lse - whole.offset());
    whole.sum += weight;
    if (lse != -kInfinity) weighted_dots = weighted_dots * rescale + weight * dot;
  });

  const float mean_dot = weighted_dots * fast_reciprocal(whole.sum);
  for_each_chunk<Instance>(chunks, [&](int chunk) {
    const Slots<kPacks> slots(chunk, phase, width);
    Pack douts[kPacks];
    FA_EACH (p, kPacks) douts[p] = load(call.dout[at], slots[p]);
    for_each_part<Instance>(call, [&](int part) {
      const float weight = weight_of(lses[part][thread], whole);
      FA_EACH (p, kPacks) {
        if (!slots[p].present()) continue;
        Pack gradient = douts[p];
        gradient *= weight;
        store(call.douts[part][row], slots[p], weight == 0.f ? Pack{} : gradient);
      }
      if (threadIdx.x == 0 && chunk == 0 && width > 0)
        call.finish(part, at, weight, dots[part][thread], mean_dot, dlse);
    });
  });
}

template <class Call, class Kernels>
void launch_merge(const Call& call, const Launch& launch, Kernels kernel_of) {
  const Teams<kPacks> teams(call.width, call.width % kPack == 0, kWarp, kThreads);
  const auto start = [&](auto instance) {
    const auto kernel = kernel_of(instance);
    kernel<<<teams.blocks_for(call.rows), teams.block(), 0, static_cast<cudaStream_t>(launch.stream)>>>(call,
                                                                                                        teams.chunks);
  };
  teams.chunks == 1 ? with_instance<Lean<DType::kBf16>, Lean<DType::kFp16>>(call, start) : start(General{});
  check_launch("merging attention");
}

}  // namespace

void run(const MergeForward& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  launch_merge(call, launch, [](auto instance) { return merge_attention_kernel<decltype(instance)>; });
}

void run(const MergeBackward& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  launch_merge(call, launch, [](auto instance) { return merge_attention_backward_kernel<decltype(instance)>; });
}

}  // namespace fa::portable
