// What the norm's two passes share.
//
// Each needs sums over a whole row before it can write any of it. A row of one chunk waits in registers. A wider one is
// swept twice, there and back: the last chunk stays in registers, and the others are read again from cache.
#pragma once

#include "portable/fused/instance.cuh"
#include "portable/fused/team.cuh"

namespace fa::fused {

// The lean instances take 16-bit rows, and weights of their dtype or of fp32. Those of the backward pass also serve a
// 16-bit residual; in the forward pass, its bytes leave time for the tests.
template <class Instance>
FA_INLINE void describe_plain(NormForward& call, Instance& instance) {
  instance.is(call.rowscale.data, nullptr), instance.is(call.dropout.seed, nullptr);
  instance.is(call.residual.data, nullptr), instance.is(call.total.data, nullptr);
  instance.is(call.x[1].data, nullptr), instance.is(call.out[1].data, nullptr);
}

template <class Instance>
FA_INLINE void describe_plain(NormBackward& call, Instance& instance) {
  instance.is(call.rowscale.data, nullptr), instance.is(call.dropout.seed, nullptr);
  instance.is(call.dresidual.data, nullptr), instance.is(call.dx[1].data, nullptr);
  instance.is(call.dout[1].data, nullptr);
}

template <class Instance>
FA_INLINE void describe(NormForward& call, Instance&& instance) {
  describe_plain(call, instance);
  instance.is_16_bit(call.x[0]), instance.is_16_bit(call.out[0]);
  instance.is_weight(call.weight[0]), instance.is_weight(call.bias[0]);
}

template <class Instance>
FA_INLINE void describe(NormBackward& call, Instance&& instance) {
  describe_plain(call, instance);
  instance.is_16_bit(call.total), instance.is_weight(call.weight[0]);
  instance.is_16_bit(call.dout[0]), instance.is_16_bit(call.dtotal), instance.is_16_bit(call.dx[0]);
}

}  // namespace fa::fused

namespace fa::portable {

template <class Call, class Body>
void with_norm_instance(const Call& call, Body body) {
  constexpr DType kBf16 = DType::kBf16, kFp16 = DType::kFp16, kFp32 = DType::kFp32;
  with_instance<Lean<kBf16>, Lean<kFp16>, Lean<kBf16, kFp32>, Lean<kFp16, kFp32>>(call, body);
}

template <class Call>
bool is_plain(Call call) {
  Lean<DType::kBf16>::Check check;
  describe_plain(call, check);
  return check.fits;
}

struct Sweep {
  int chunks;
  int step = 0;

  FA_FUSED int steps() const { return 2 * chunks - 1; }
  FA_FUSED int chunk() const { return min_of(step, 2 * chunks - 2 - step); }
  FA_FUSED int next_chunk() const {
    return turning() ? 0 : step + 1;
  }  // that is read from memory, in this row or the next
  FA_FUSED bool summing() const { return step < chunks; }
  FA_FUSED bool turning() const { return step == chunks - 1; }
  FA_FUSED bool writing() const { return step >= chunks - 1; }
};

// The phase of a contiguous tensor, as the results are. A pack is then one of dropout's groups.
FA_FUSED int phase_of(const Norm& call, int row) { return static_cast<uint32_t>(row) * call.width % kPack; }

// Applies dropout to a pack of x[input] or of its gradient, and returns which elements it kept.
FA_FUSED uint32_t drop(const Norm& call, int input, int row, const Slot& slot, Pack& pack) {
  const uint32_t kept =
      call.dropout.kept(input, static_cast<uint64_t>(int64_t{row} * call.width + slot.column) / kPack);
  FA_EACH (j, kPack) pack[j] = kept >> j & 1 ? pack[j] * call.dropout.keep_scale : 0.f;
  return kept;
}

FA_FUSED float inverse_sqrt(float value) {
#if defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_rsqf(value);
#else
  return rsqrtf(value);
#endif
}

}  // namespace fa::portable
