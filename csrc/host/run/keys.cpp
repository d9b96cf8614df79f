#include "host/run/keys.h"

#include "host/run/call.h"
#include "portable/live_keys.h"

namespace fa {
namespace {

#if defined(FA_CUDA) || defined(FA_HIP)

constexpr int64_t kCopyBudgetBytes = int64_t{1} << 28;
constexpr int kChunkBytes = 16, kWidestUnit = 8;

bool has_unreadable_cache(const Call& call, const AttentionArguments& arguments, const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  const bool partly_live =
      geometry.seqused_k || geometry.block_table || geometry.cache_batch_idx || geometry.entries_k > geometry.batch;
  return !call.on_cpu() && partly_live && arguments.k.dim() == 4 && geometry.rows_k > 0 &&
         !(call.usable_in_place(arguments.k, problem.head_dim) &&
           call.usable_in_place(arguments.v, problem.head_dim_v));
}

Strided in_bytes(Strided tensor, int element_bytes) {
  for (int64_t* stride : {&tensor.batch_stride, &tensor.row_stride, &tensor.head_stride}) *stride *= element_bytes;
  return tensor;
}

int widest_unit(const Tensor& cache, const Strided& bytes) {
  if (!has_adjacent_channels(cache)) return static_cast<int>(cache.element_size());
  const uint64_t bits = reinterpret_cast<uintptr_t>(bytes.data) | bytes.batch_stride | bytes.row_stride |
                        bytes.head_stride | cache.size(3) * cache.element_size() | kWidestUnit;
  return static_cast<int>(bits & -bits);
}

// The problem's values for each head, and its results, for `count` KV heads from `first` on.
Problem narrowed_to_heads(Problem problem, int first, int count) {
  const int first_q = first * problem.group_size();
  problem.heads = count * problem.group_size();
  problem.heads_k = count;
  for (const auto& [values, head] : {std::pair(&problem.alibi_slopes, first_q), std::pair(&problem.sink, first_q),
                                     std::pair(&problem.q_descale, first), std::pair(&problem.k_descale, first),
                                     std::pair(&problem.v_descale, first)}) {
    if (values->data) values->data += head * values->head_stride;
  }
  if (problem.mask.data) problem.mask.data = problem.mask.origin(0, first_q);
  if (problem.block_mask.table) problem.block_mask.table += first_q * problem.block_mask.head_stride;
  problem.out = from_head(problem.out, first_q, element_bytes(problem.dtype));
  problem.lse.data = problem.lse.at(0, 0, first_q);
  return problem;
}

void with_live_keys(Call& call, const AttentionArguments& arguments, Problem problem, const HeadsRunner& run) {
  Geometry& geometry = problem.geometry;
  portable::LiveKeys job{{}, geometry, 0, kWidestUnit, nullptr};
  const int64_t addressed_pages = geometry.batch * geometry.block_table_stride;
  if (!geometry.block_table) {
    geometry.entries_k = geometry.batch;
    geometry.cache_batch_idx = nullptr;
  } else if (addressed_pages < geometry.entries_k) {
    geometry.entries_k = static_cast<int>(addressed_pages);
    geometry.block_table = job.new_table = static_cast<int32_t*>(call.allocate(addressed_pages * sizeof(int32_t)));
  }

  const int bytes = element_bytes(problem.kv_dtype);
  const int64_t rows = arguments.k.size(1);
  const int64_t head_bytes = geometry.entries_k * rows * (problem.head_dim + problem.head_dim_v) * bytes;
  // Dropout's draws depend on the heads' numbers.
  const int64_t fitting =
      problem.dropout.rng_state ? problem.heads_k : max_of<int64_t>(kCopyBudgetBytes / head_bytes, 1);
  const int together =
      static_cast<int>(ceil_div<int64_t>(problem.heads_k, ceil_div<int64_t>(problem.heads_k, fitting)));

  const Tensor* caches[] = {&arguments.k, &arguments.v};
  Strided sources[2];
  for (int side = 0; side < 2; ++side) {
    sources[side] = in_bytes(call.in_place(*caches[side], false), bytes);
    job.unit_bytes = min_of(job.unit_bytes, widest_unit(*caches[side], sources[side]));
  }
  for (int side = 0; side < 2; ++side) {
    const Tensor& cache = *caches[side];
    const int width = side ? problem.head_dim_v : problem.head_dim;
    // Head-major, so that the row stride is small however many heads there are.
    const Strided copy{call.allocate(geometry.entries_k * rows * together * width * bytes), together * rows * width,
                       width, rows * width};
    (side ? problem.v : problem.k) = copy;
    job.rows[side] = {sources[side], in_bytes(copy, bytes),
                      has_adjacent_channels(cache) ? job.unit_bytes : cache.stride(3) * bytes,
                      static_cast<int>(cache.size(3)) * bytes / job.unit_bytes, width * bytes / kChunkBytes};
  }

  for (int first = 0; first < problem.heads_k; first += together) {
    job.heads = min_of(together, problem.heads_k - first);
    for (int side = 0; side < 2; ++side) job.rows[side].from = from_head(sources[side], first, 1);
    portable::copy_live_keys(job, call.launch());
    run(narrowed_to_heads(problem, first, job.heads), first * problem.group_size());
  }
}

#endif

}  // namespace

Strided from_head(Strided tensor, int head, int element_bytes) {
  tensor.data = static_cast<char*>(tensor.data) + head * tensor.head_stride * element_bytes;
  return tensor;
}

void with_keys(Call& call, const AttentionArguments& arguments, bool widens, Problem problem, const HeadsRunner& run) {
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!widens && has_unreadable_cache(call, arguments, problem)) return with_live_keys(call, arguments, problem, run);
#endif
  bind_keys(call, arguments, widens, problem);
  run(problem, 0);
}

}  // namespace fa
