#include "host/plan/cost.h"

#include <cmath>
#include <string_view>

#include "core/schedule/forward_order.h"

namespace fa {
namespace {

struct Machine {
  int multiprocessors;
  double bytes;                        // from memory, in a microsecond
  double forward_flops, decode_flops;  // the same for a kernel with full tiles of 128 and of 64 rows
};

// Hopper's rates were measured on an H200. The others are shares of the data sheets' for an A100, an MI300X and an
// RX 7900 XTX.
Machine machine_of(Arch arch) {
  const std::string_view name = name_of(arch);
  if (name == "sm90") return {132, 4.5e6, 720e6, 240e6};
  if (!is_amd(arch)) return {108, 1.8e6, 210e6, 120e6};
  return name.substr(0, 4) == "gfx9" ? Machine{304, 4.2e6, 450e6, 200e6} : Machine{48, 0.85e6, 70e6, 40e6};
}

constexpr double kLaunchTime = 2.5;
// A decode block pauses between two row tiles.
constexpr double kRowTileTime = 3;
// For each row of the tile, to store and merge the parts that every block leaves.
constexpr double kRowMergeTime = 0.1;

// Loads and GEMMs overlap, but less well the closer their times are.
double overlapped(double first, double second) { return std::sqrt(std::hypot(first * first, second * second)); }

double flops_per_score(const KernelInfo& kernel) { return 2.0 * (kernel.head_dim + kernel.head_dim_v); }

// Hopper's forward kernel is slow on pages that TMA cannot copy.
bool gathers_slowly(const KernelInfo& kernel, const Geometry& geometry) {
  return kernel.arch == Arch::kSm90 && geometry.block_table && (geometry.page_size % 8 != 0 || geometry.leftpad_k);
}

// Every key that some query sees is read from memory once.
double memory_time(const Machine& machine, const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  const Sequence longest = longest_sequence(geometry);
  double keys = 1.0 * geometry.batch * Mask(problem.window, longest).keys_of_any(0, longest.len_q).size();
  if (geometry.cu_seqlens_k && !geometry.block_table) keys = min_of<double>(keys, geometry.rows_k);
  const int key_bytes = (problem.head_dim + problem.head_dim_v) * element_bytes(problem.kv_dtype);
  return keys * problem.heads_k * key_bytes / machine.bytes;
}

}  // namespace

double forward_time(const KernelInfo& kernel, const Problem& problem, int num_splits) {
  const Machine machine = machine_of(kernel.arch);
  const ForwardTile tile{kernel.block_q, kernel.block_k, kernel.packs, kernel.splits_keys};
  const SplitLimits limits = split_limits(tile, machine.multiprocessors * kernel.resident_blocks, num_splits);
  const Workload load = expected_workload(problem, choose_packing(problem, tile.block_q, tile.packs), tile.block_k);
  const double keys = time_in_keys(load, choose_split(load, load.items, limits), limits);
  const double rate = machine.forward_flops * (gathers_slowly(kernel, problem.geometry) ? 0.45 : 1);
  const double compute = keys * rows_with_overhead(kernel) * flops_per_score(kernel) * limits.workers / rate;
  return kLaunchTime + overlapped(compute, memory_time(machine, problem));
}

double decode_time(const KernelInfo& kernel, const Problem& problem, int num_splits) {
  const Machine machine = machine_of(kernel.arch);
  const Geometry& geometry = problem.geometry;
  const Sequence longest = longest_sequence(geometry);
  const int64_t all_rows = int64_t{longest.len_q} * problem.group_size();
  const int queries = max_of(kernel.block_q / max_of(problem.group_size(), 1), 1);
  const Workload one = workload_of(problem.window, longest, queries, kernel.block_k);
  const double keys = one.total / max_of(one.items, 1);
  const double tiles =
      query_tiles(geometry, queries) * problem.heads_k * ceil_div(problem.group_size(), kernel.block_q);
  // Matrix instructions take 16 rows, and a block's warps divide a tile by halves.
  const double rows = min_of(all_rows <= 16 ? 16 : all_rows <= 32 ? 32 : kernel.block_q, kernel.block_q);

  const double parts = num_splits == 0 ? max_of(keys / kernel.block_k, 1.0) : num_splits;
  const double busy = clamp_to(tiles * parts / machine.multiprocessors, 1.0 / machine.multiprocessors, 1.0);
  const double compute = tiles * keys * rows * flops_per_score(kernel) / (busy * machine.decode_flops);
  const double pauses = kRowTileTime * max_of(tiles / (machine.multiprocessors * kernel.resident_blocks), 1.0);
  const double merge = parts > 2 ? kRowMergeTime * rows : 0;
  return kLaunchTime + merge + overlapped(compute + pauses, memory_time(machine, problem));
}

// Each byte that is read is written as two.
double widening_time(Arch arch, const Problem& problem) {
  return 4 * kLaunchTime + 3.5 * memory_time(machine_of(arch), problem);
}

}  // namespace fa
