// A fixed number of teams share the rows, and each lane keeps running sums of the parameters' gradients for its own
// columns. At its end a block adds up its teams' sums.
#include "portable/fused/norm.cuh"
#include "portable/fused/norm_parameters.h"
#include "portable/fused/read_ahead.cuh"
#include "portable/fused/shared_memory.h"
#include "portable/fused/tiled/tiled.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 128, kPacks = 2, kParameters = NormBackward::kParameters;
constexpr int kReducerBytes = 4096, kReservedBytes = 1024;  // of each block's shared memory

// The threads that a multiprocessor holds, and so the largest team. The general instance needs twice the registers.
template <class Instance>
constexpr int kResidentThreads = Instance::kLean ? kMostThreads : kMostThreads / 2;

struct alignas(16) Quad {
  float value[4];
};

constexpr int kBlockQuads = (kReducerBytes + kReservedBytes) / sizeof(Quad);

// The running sums lie in shared memory, as quads[pack][warp][parameter][half of the pack][lane]. If it cannot hold
// those of all of a lane's packs, further launches sweep the rest of each row again, only to sum.
struct RunningSums {
  BlockSums by_block;
  int parameters;  // up to the last one whose gradient is wanted
  int quads_per_pack;
  Divisor lanes;
  int first_pack = 0, packs = 0;

  static FA_FUSED int threads() { return blockDim.x * blockDim.y; }
  static FA_FUSED int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  FA_FUSED bool has(int pack) const { return uint32_t(pack - first_pack) < uint32_t(packs); }
  FA_FUSED int place_of(uint32_t thread) const { return thread / kWarp * parameters * 2 * kWarp + thread % kWarp; }
  FA_FUSED Quad* quads_of(int pack, int place) const {
    extern __shared__ Quad quads[];
    return quads + (pack - first_pack) * quads_per_pack + place;
  }

  FA_FUSED void clear() const {
#pragma unroll 1
    for (int quad = thread(); quad < packs * quads_per_pack; quad += threads()) *quads_of(first_pack, quad) = Quad{};
    __syncthreads();
  }

  template <class Term>
  FA_FUSED void add(Quad* quads, int parameter, Term term) const {
    if (parameter >= parameters) return;
    FA_EACH (half, 2) {
      Quad quad = quads[(2 * parameter + half) * kWarp];
      FA_EACH (j, 4) quad.value[j] += term(4 * half + j);
      quads[(2 * parameter + half) * kWarp] = quad;
    }
  }

  // Teams of different phases share a block only where one launch covers the whole row.
  FA_FUSED void add_up_teams(int parameter, const Norm& call) const {
    const int first_row = blockIdx.x * blockDim.y, span = lanes.value * kPack;
    const int begin = first_pack * span - phase_of(call, first_row), end = min_of(begin + packs * span, call.width);
#pragma unroll 1
    for (int column = max_of(begin, 0) + thread(); column < end; column += threads()) {
      float total = 0.f;
#pragma unroll 1
      for (int team = 0; team < blockDim.y; ++team) {
        const uint32_t shifted = column + phase_of(call, first_row + team), j = shifted % kPack;
        const int pack = lanes.quotient(shifted / kPack), lane = shifted / kPack - pack * lanes.value;
        total += quads_of(pack, place_of(team * lanes.value + lane))[(2 * parameter + j / 4) * kWarp].value[j % 4];
      }
      by_block.of[parameter][int64_t{blockIdx.x} * call.width + column] = total;
    }
  }
};

// The words of a lane that reads ahead. Its weights come once, since a load of them would queue behind the copies.
enum Word { kTotalWord = 0, kDoutWord = kPacks, kStatisticsWord = 2 * kPacks, kWeightWord };

FA_INLINE int weight_word(const Norm& call, int pack) {
  return kWeightWord + pack * element_bytes(call.weight[0].dtype) / 2;
}

FA_FUSED void read_row_ahead(const ReadAhead& ahead, const NormBackward& call, int row, bool with_weights) {
  const Slots<kPacks> slots(0, phase_of(call, row), call.width);
  FA_EACH (p, kPacks) {
    ahead.start(kTotalWord + p, call.total[row], slots[p]), ahead.start(kDoutWord + p, call.dout[0][row], slots[p]);
    if (with_weights) ahead.start(weight_word(call, p), call.weight[0][row & (kPack - 1)], slots[p]);
  }
  ahead.start(kStatisticsWord, call.statistics + row);
  ahead.commit();
}

// Turns a pack of dout[kOutput] into its share of the normalised row's gradient.
template <int kOutput>
FA_FUSED void through_affine(const NormBackward& call, const RunningSums& sums, bool counts, Quad* quads,
                             const Load& weights, const Pack& unit, Pack& dout) {
  if (counts) {
    sums.add(quads, 2 * kOutput, [&](int j) { return dout[j] * unit[j]; });
    sums.add(quads, 2 * kOutput + 1, [&](int j) { return dout[j]; });
  }
  const Pack weight = weights.widen(call.weight[kOutput].dtype);
  FA_EACH (j, kPack) dout[j] *= weight[j] + call.weight_offset;
}

FA_FUSED void write_gradients(const NormBackward& call, int row, const Slot& slot, Pack& dtotal) {
  if (call.dresidual) store(call.dresidual[row], slot, dtotal);
  if (call.dx[1]) {
    Pack dx = dtotal;
    if (call.dropout.seed) drop(call, 1, row, slot, dx);
    store(call.dx[1][row], slot, dx);
  }
  if (call.dropout.seed) drop(call, 0, row, slot, dtotal);
  if (call.rowscale) dtotal *= call.rowscale[row].get(0);
  store(call.dx[0][row], slot, dtotal);
}

// The number of teams is a multiple of kPack where the width is not, so all the rows of a team have the same phase.
// With kReadsAhead, a row is one chunk, and the call has no dtotal.
template <class Instance, bool kReadsAhead>
__global__ __launch_bounds__(kResidentThreads<Instance>) void norm_backward_kernel(NormBackward call,
                                                                                   FA_IN_PLACE const RunningSums sums,
                                                                                   int chunks) {
  specialize<Instance>(call);
  if (kReadsAhead) chunks = 1, call.dtotal.data = nullptr;
  sums.clear();
  const int place = sums.place_of(sums.thread());
  const int teams = gridDim.x * blockDim.y;
  const int first_pack = kReadsAhead ? 0 : sums.first_pack, first_step = first_pack / kPacks;
  const int steps = first_pack == 0 ? Sweep{chunks}.steps() : ceil_div(sums.first_pack + sums.packs, kPacks);
  Reducer team;
  const ReadAhead ahead(sums.quads_of(sums.packs, 0), sums.thread(), sums.threads());
  if (kReadsAhead) read_row_ahead(ahead, call, min_of(team_in_grid(), call.rows - 1), true);
#pragma unroll 1
  for (int first_row = blockIdx.x * blockDim.y; first_row < call.rows; first_row += teams) {
    float means[2] = {};
#pragma unroll 1
    for (Sweep sweep{chunks, first_step}; sweep.step < steps; ++sweep.step) {
      // Otherwise the address of each tensor's row would be worked out before the loop.
      const int wanted = first_row + recomputed<int>(threadIdx.y), row = min_of(wanted, call.rows - 1);
      const Slots<kPacks> slots(sweep.chunk(), phase_of(call, row), row == wanted ? call.width : kNoWidth);
      Load totals[kPacks], douts[kPacks];
      if (kReadsAhead) ahead.wait();
      FA_EACH (p, kPacks) {
        totals[p] = kReadsAhead ? ahead.read(kTotalWord + p, call.total.dtype) : Load(call.total[row], slots[p]);
        douts[p] = kReadsAhead ? ahead.read(kDoutWord + p, call.dout[0].dtype) : Load(call.dout[0][row], slots[p]);
      }
      const auto [mean, rstd] = kReadsAhead ? ahead.read<RowStatistics>(kStatisticsWord) : call.statistics[row];
      if (kReadsAhead) {
        if (wanted + teams < call.rows) read_row_ahead(ahead, call, row + teams, false);
      } else if (sweep.summing()) {
        const int next_row = sweep.turning() ? min_of(row + teams, call.rows - 1) : row;
        prefetch(call.statistics + next_row);
        prefetch<kPacks>(call.total[next_row], sweep.next_chunk(), call.width);
        prefetch<kPacks>(call.dout[0][next_row], sweep.next_chunk(), call.width);
      }
      if (call.dtotal && sweep.writing()) prefetch<kPacks>(call.dtotal[row], sweep.chunk(), call.width);

      Pack units[kPacks], dunits[kPacks];
      FA_EACH (p, kPacks) {
        units[p] = totals[p].widen(call.total.dtype), dunits[p] = douts[p].widen(call.dout[0].dtype);
        if (!slots[p].present()) continue;
        const int pack = sweep.chunk() * kPacks + p;
        const bool counts = sweep.summing() && sums.has(pack);
        Quad* quads = sums.quads_of(pack, place);
        FA_EACH (j, kPack) units[p][j] = units[p][j] * rstd - mean * rstd;
        const auto weights = [&](int output) { return Load(call.weight[output][row & (kPack - 1)], slots[p]); };
        const Load first_weights = kReadsAhead ? ahead.read(weight_word(call, p), call.weight[0].dtype) : weights(0);
        through_affine<0>(call, sums, counts, quads, first_weights, units[p], dunits[p]);
        if (call.dout[1]) {
          Pack second = load(call.dout[1][row], slots[p]);
          through_affine<1>(call, sums, counts, quads, weights(1), units[p], second);
          dunits[p] += second;
        }
        if (!sweep.summing()) continue;
        if (!slots[p].whole()) units[p].fill_outside(slots[p], 0.f), dunits[p].fill_outside(slots[p], 0.f);
        FA_EACH (j, kPack) means[0] += dunits[p][j], means[1] += dunits[p][j] * units[p][j];
      }
      if (!sweep.writing() || first_pack != 0) continue;

      if (sweep.turning()) {
        team.sum(means);
        means[0] = call.rms ? 0.f : means[0] * call.inverse_width, means[1] *= call.inverse_width;
      }
      FA_EACH (p, kPacks)
        FA_EACH (j, kPack) dunits[p][j] = through_norm(units[p][j], dunits[p][j], means[0], means[1], rstd);
      if (call.dtotal) {
        Load dtotals[kPacks];
        FA_EACH (p, kPacks) dtotals[p] = Load(call.dtotal[row], slots[p]);
        FA_EACH (p, kPacks) dunits[p] += dtotals[p].widen(call.dtotal.dtype);
      }
      FA_EACH (p, kPacks)
        if (slots[p].present()) write_gradients(call, row, slots[p], dunits[p]);
    }
  }
  if (kReadsAhead) ahead.wait();  // A block without rows has not yet.
  __syncthreads();
#pragma unroll 1
  for (int parameter = 0; parameter < kParameters; ++parameter) {
    if (sums.by_block.of[parameter]) sums.add_up_teams(parameter, call);
  }
}

// Such an instance has a second kernel.
template <class Instance>
constexpr bool kMayReadAhead = kCanReadAhead && Instance::kLean;

template <auto kKernel>
auto with_all_shared_memory(int device) {
  return lift_shared_memory_limit<kKernel>(device, kReducerBytes), kKernel;
}

template <class Instance>
void run_instance(const NormBackward& call, const Launch& launch) {
  const int parameters = wanted_parameters(call);
  const int room = (shared_memory_of(launch.device) - kReducerBytes) / sizeof(Quad);
  const int quads_per_lane = max_of(parameters, 1) * 2;
  const int most_lanes = min_of(kResidentThreads<Instance>, room / quads_per_lane / kWarp * kWarp);
  const bool aligned = call.width % kPack == 0;
  const Teams<kPacks> teams(call.width, aligned, most_lanes, kThreads);
  const int packs = ceil_div(aligned ? call.width : call.width + kPack - 1, kPack * teams.lanes);
  const int quads_per_pack = parameters * 2 * teams.threads();
  // A multiprocessor has about as much shared memory as one block may take.
  const int ahead_quads = weight_word(call, kPacks) * teams.threads();
  const int fit_reading_ahead = (room + kBlockQuads) / (packs * quads_per_pack + ahead_quads + kBlockQuads);
  const bool reads_ahead = kMayReadAhead<Instance> && teams.chunks == 1 && !call.dtotal && fit_reading_ahead > 0;
  const int fit = kResidentThreads<Instance> / teams.threads();
  const int resident = launch.multiprocessors * (reads_ahead ? min_of(fit, fit_reading_ahead) : fit);
  int blocks = min_of(resident, ceil_div(call.rows, teams.per_block));
  if (!aligned && blocks * teams.per_block < call.rows) blocks = max_of(blocks / kPack, 1) * kPack;
  RunningSums sums{{call, blocks, launch}, parameters, quads_per_pack, Divisor::of(teams.lanes)};

  const auto kernel =
      reads_ahead ? with_all_shared_memory<norm_backward_kernel<Instance, kMayReadAhead<Instance>>>(launch.device)
                  : with_all_shared_memory<norm_backward_kernel<Instance, false>>(launch.device);
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  for (; sums.first_pack < packs; sums.first_pack += sums.packs) {
    sums.packs = min_of(packs - sums.first_pack, sums.parameters ? room / sums.quads_per_pack : packs);
    const int quads = sums.packs * sums.quads_per_pack;
    const size_t bytes = (quads + reads_ahead * ahead_quads) * sizeof(Quad);
    kernel<<<blocks, teams.block(), bytes, stream>>>(call, sums, teams.chunks);
    check_launch("the norm's backward pass");
  }
  sums.by_block.add_up(call, launch);
}

}  // namespace

void run(const NormBackward& call, const Launch& launch) {
  if (run_tiled(call, launch)) return;
  with_norm_instance(call, [&](auto instance) { run_instance<decltype(instance)>(call, launch); });
}

}  // namespace fa::portable
