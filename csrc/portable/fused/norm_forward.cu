// A team for each row.
#include "portable/fused/norm.cuh"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 128, kLeanPacks = 4;
constexpr int kWidestHeldRow = kMostThreads * kLeanPacks * kPack;

// With a loop over chunks, four packs would not fit in the registers.
template <bool kSweeps>
constexpr int kPacksOf = kSweeps ? 2 : kLeanPacks;

// A lane's sums over its elements. They are taken about one of those elements, because squares about zero would lose
// the variance of a row whose mean is large.
struct Moments {
  float center = 0.f, count = 0.f, sum = 0.f, squares = 0.f;

  FA_FUSED void choose_center(const Pack& pack, const Slot& slot) {
    center = pack[0];
    if (slot.whole()) return;
    rarely();
    center = 0.f;
    FA_EACH (j, kPack) center = slot.live() >> j & 1 ? pack[j] : center;
  }

  FA_FUSED void add(Pack& pack, const Slot& slot) {
    count += kPack;
    if (!slot.whole()) count -= kPack - __popc(slot.live()), pack.fill_outside(slot, center);
    FA_EACH (j, kPack) sum += pack[j] - center, squares += (pack[j] - center) * (pack[j] - center);
  }

  FA_FUSED void add_squares(Pack& pack, const Slot& slot) {
    pack.fill_outside(slot, 0.f);
    FA_EACH (j, kPack) squares += pack[j] * pack[j];
  }

  FA_FUSED float sum_about_zero() const { return sum + count * center; }
  FA_FUSED float squares_about(float mean) const {
    return squares + (center - mean) * (2.f * sum + count * (center - mean));
  }
};

// Only tests ask for it, so it is written a byte at a time.
FA_FUSED void store_mask(uint8_t* row, const Slot& slot, uint32_t kept) {
#pragma unroll 1
  for (int j = 0; j < kPack; ++j) {
    if (slot.live() >> j & 1) row[slot.column + j] = kept >> j & 1;
  }
}

// Turns a pack of x[0] into one of the total.
FA_FUSED void add_inputs(const NormForward& call, int row, const Slot& slot, const Load& residuals, Pack& total) {
  const auto drop_input = [&](int input, Pack& pack) {
    if (!call.dropout.seed) return;
    const uint32_t kept = drop(call, input, row, slot, pack);
    if (call.keep_mask[input]) store_mask(call.keep_mask[input] + int64_t{row} * call.width, slot, kept);
  };
  if (call.rowscale) total *= call.rowscale[row].get(0);
  drop_input(0, total);
  if (call.residual) total += residuals.widen(call.residual.dtype);
  if (call.x[1]) {
    Pack x = load(call.x[1][row], slot);
    drop_input(1, x);
    total += x;
  }
}

template <int kOutput>
FA_FUSED void write_output(const NormForward& call, int row, const Slot& slot, const Pack& unit) {
  Pack out = load(call.weight[kOutput][row & (kPack - 1)], slot);
  if (call.bias[kOutput]) {
    const Pack bias = load(call.bias[kOutput][row & (kPack - 1)], slot);
    FA_EACH (j, kPack) out[j] = (out[j] + call.weight_offset) * unit[j] + bias[j];
  } else {
    FA_EACH (j, kPack) out[j] = (out[j] + call.weight_offset) * unit[j];
  }
  store(call.out[kOutput][row], slot, out);
}

// The row that is `ahead` rows further on is prefetched, so that memory stays busy while this one waits for its sums.
template <class Instance, bool kSweeps>
__global__ __launch_bounds__(kMostThreads) void norm_kernel(NormForward call, const int chunks, const int ahead) {
  constexpr int kPacks = kPacksOf<kSweeps>;
  specialize<Instance>(call);
  Moments moments;
  float mean = 0.f, rstd = 0.f;
#pragma unroll 1
  for (Sweep sweep{kSweeps ? chunks : 1}; sweep.step < sweep.steps(); ++sweep.step) {
    // Otherwise the address of each tensor's row would be worked out before the loop.
    const int row = recomputed(min_of(team_in_grid(), call.rows - 1));
    const Slots<kPacks> slots(sweep.chunk(), phase_of(call, row), row == team_in_grid() ? call.width : kNoWidth);
    Load xs[kPacks], residuals[kPacks];
    FA_EACH (p, kPacks) xs[p] = Load(call.x[0][row], slots[p]);
    if (call.residual)
      FA_EACH (p, kPacks) residuals[p] = Load(call.residual[row], slots[p]);
    if (ahead && sweep.summing()) {
      const int next_row = sweep.turning() ? min_of(row + ahead, call.rows - 1) : row;
      prefetch<kPacks>(call.x[0][next_row], sweep.next_chunk(), call.width);
    }

    Pack total[kPacks];
    FA_EACH (p, kPacks) {
      total[p] = xs[p].widen(call.x[0].dtype);
      if (!slots[p].present()) continue;
      add_inputs(call, row, slots[p], residuals[p], total[p]);
      if (!sweep.summing()) continue;
      if (call.total) store(call.total[row], slots[p], total[p]);
      if (p == 0 && sweep.step == 0 && !call.rms) moments.choose_center(total[p], slots[p]);
      call.rms ? moments.add_squares(total[p], slots[p]) : moments.add(total[p], slots[p]);
    }
    if (sweep.turning()) {
      Reducer team;
      if (!call.rms) mean = team.sum(moments.sum_about_zero()) * call.inverse_width;
      rstd = inverse_sqrt(team.sum(moments.squares_about(mean)) * call.inverse_width + call.eps);
      if (threadIdx.x == 0 && row == team_in_grid()) call.statistics[row] = {mean, rstd};
    }
    if (!sweep.writing()) continue;
    FA_EACH (p, kPacks) {
      if (!slots[p].present()) continue;
      FA_EACH (j, kPack) total[p][j] = (total[p][j] - mean) * rstd;
      write_output<0>(call, row, slots[p], total[p]);
      if (call.out[1]) write_output<1>(call, row, slots[p], total[p]);
    }
  }
}

template <class Instance, bool kSweeps>
void run_instance(const NormForward& call, const Launch& launch) {
  // With fewer than four lanes, an access would cover too little of each row to use memory well.
  const Teams<kPacksOf<kSweeps>> teams(call.width, call.width % kPack == 0,
                                       Instance::kLean ? kMostThreads : kMostThreads / 2, kThreads, 4);
  // Half of the rows that the device holds. Teams without a barrier, or with two inputs, keep enough loads in flight.
  const bool prefetches = teams.lanes > kWarp && !call.residual && !call.x[1];
  const int ahead = !prefetches ? 0 : launch.multiprocessors * (kMostThreads / teams.lanes) / 2;
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  norm_kernel<Instance, kSweeps><<<teams.blocks_for(call.rows), teams.block(), 0, stream>>>(call, teams.chunks, ahead);
  check_launch("the norm");
}

}  // namespace

void run(const NormForward& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  const bool held = call.width + (call.width % kPack ? kPack - 1 : 0) <= kWidestHeldRow;
  with_norm_instance(call, [&](auto instance) {
    using Instance = decltype(instance);
    held ? run_instance<Instance, !Instance::kLean>(call, launch) : run_instance<Instance, true>(call, launch);
  });
}

}  // namespace fa::portable
