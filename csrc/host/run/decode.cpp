#include "host/run/decode.h"

#include "core/schedule/work_order.h"

namespace fa {
namespace {

// A shorter range would spend more time starting and being merged than reading.
constexpr int kLeastKeys = 128;
// Whole row tiles differ in length, so the GPU gets this many waves of ranges to even out.
constexpr int kWavesWhenWhole = 4;
// One matrix instruction's worth.
constexpr int kFewRows = 16;

// At most, for one KV head.
int64_t row_tiles(const KernelInfo& kernel, const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  const int rows = geometry.rows_q * problem.group_size();
  return TileSlots{geometry.cu_seqlens_q, geometry.batch, rows, kernel.block_q}.count();
}

void allocate_slots(const Problem& problem, Workspace& workspace, Split& split) {
  const int64_t rows = 2 * split.blocks(problem) * split.slot_rows, floats = rows * problem.head_dim_v;
  split.partials = static_cast<float*>(workspace.allocate(floats * sizeof(float) + rows * sizeof(PartStatistics)));
  split.statistics = reinterpret_cast<PartStatistics*>(split.partials + floats);
}

// More blocks hide the pause between short sequences, and share out the arithmetic of many rows. With neither to do,
// they only make more parts to merge.
int blocks_per_multiprocessor(const KernelInfo& kernel, const Problem& problem, const Launch& launch) {
  const bool few_sequences = int64_t{problem.geometry.batch} * problem.heads_k <= launch.multiprocessors;
  const bool few_rows = problem.geometry.max_len_q * problem.group_size() <= kFewRows;
  const bool few_idle =
      launch.multiprocessors * kernel.saturating_blocks % problem.heads_k <= launch.multiprocessors / 16;
  return few_sequences && few_rows && few_idle ? kernel.saturating_blocks : kernel.resident_blocks;
}

// A wide kernel's partial results are large. So a few workers stay idle if row tiles of one length are then cut less.
int64_t aligned_workers(int64_t workers, int64_t row_tiles) {
  constexpr int kFewTiles = 4, kIdleShare = 24;
  if (row_tiles > kFewTiles * workers) return workers;
  const int64_t fewer = row_tiles <= workers ? workers - workers % row_tiles : row_tiles / ceil_div(row_tiles, workers);
  return workers - fewer <= workers / kIdleShare ? fewer : workers;
}

}  // namespace

Problem with_repeated_kv_head(const KernelInfo& kernel, Problem problem, const Launch& launch) {
  constexpr int kMostRepeats = 8;
  if (problem.heads_k > 1 || !is_wide(kernel.head_dim_v)) return problem;
  const int64_t rows = int64_t{problem.geometry.max_len_q} * problem.heads, tile = kernel.block_q;
  for (int repeats = 2; repeats <= kMostRepeats; ++repeats) {
    const bool fills_card = launch.multiprocessors % repeats <= launch.multiprocessors / 64;
    const bool adds_no_tile = repeats * ceil_div(rows / repeats, tile) <= ceil_div(rows, tile);
    if (problem.heads % repeats == 0 && fills_card && adds_no_tile) problem.heads_k = repeats;
  }
  problem.k.head_stride = problem.v.head_stride = 0;
  for (HeadValues* descale : {&problem.q_descale, &problem.k_descale, &problem.v_descale}) descale->head_stride = 0;
  return problem;
}

Split new_split(const KernelInfo& kernel, const Problem& problem, int num_splits, bool alone, const Call& call) {
  const Launch& launch = call.launch();
  // The hardware spreads blocks over the whole card, so only having fewer blocks than multiprocessors leaves some free.
  const bool sparing = call.leaves_multiprocessors();
  const int blocks = launch.multiprocessors * (sparing ? 1 : blocks_per_multiprocessor(kernel, problem, launch));
  const int64_t resident = max_of(blocks / problem.heads_k, 1);
  const int least_keys = num_splits == 0 ? max_of(kLeastKeys, kernel.block_k) : kernel.block_k;
  const int most_parts = ceil_div(problem.geometry.rows_k, least_keys);
  const int parts = num_splits == 0 ? most_parts : min_of(num_splits, most_parts);
  const bool cut = parts > 1 && resident > 1;
  const int64_t units = row_tiles(kernel, problem);
  int64_t workers = cut ? min_of(units * parts, resident) : min_of(units, (sparing ? 1 : kWavesWhenWhole) * resident);
  if (cut && is_wide(kernel.head_dim_v)) workers = aligned_workers(workers, units);

  Split split{};
  split.workers = Divisor::of(static_cast<int>(workers));
  split.heads_k = Divisor::of(problem.heads_k);
  split.group = Divisor::of(problem.group_size());
  split.shape = {kernel.block_q, kernel.block_k};
  split.least_steps = cut ? least_keys / kernel.block_k : 1;
  split.alone = alone;
  split.slot_rows = min_of(kernel.block_q, problem.geometry.rows_q * problem.group_size());
  if (cut) allocate_slots(problem, *launch.workspace, split);
  return split;
}

}  // namespace fa
