#include "host/run/widened_cache.h"

#if defined(FA_CUDA) || defined(FA_HIP)

#include "portable/widened_cache.h"

namespace fa {
namespace {

// The copies have room for this many of the longest requests, and for at least this many rows.
constexpr int64_t kLongestRequests = 4, kLeastRows = 65536;

}  // namespace

Problem with_widened_cache(Problem& problem, const Launch& launch) {
  const Geometry& geometry = problem.geometry;
  const int64_t longest = max_of(min_of(geometry.max_len_k, geometry.rows_k), 1);
  const int64_t prefills = geometry.cu_seqlens_q
                               ? clamp_to(geometry.rows_q / (problem.decode_len_q + 1), 1, geometry.batch)
                               : geometry.batch;
  const int rows = static_cast<int>(
      min_of<int64_t>(min_of(prefills * longest, max_of(kLongestRequests * longest, kLeastRows)), kMaxLength));
  const auto new_rows = [&](int channels) {
    const int64_t row_stride = int64_t{problem.heads_k} * channels;
    return Strided{launch.workspace->allocate(rows * row_stride * sizeof(uint16_t)), 0, row_stride, channels};
  };
  auto* numbers = static_cast<int32_t*>(launch.workspace->allocate((size_t{3} * geometry.batch + 1) * sizeof(int32_t)));
  const portable::WidenedCache wide{
      new_rows(problem.head_dim), new_rows(problem.head_dim_v), rows, numbers + 2 * int64_t{geometry.batch}, numbers,
      numbers + geometry.batch};
  portable::widen_cache(problem, wide, launch);

  Problem copies = problem;
  copies.kv_dtype = problem.dtype;
  copies.k = wide.k;
  copies.v = wide.v;
  copies.decode_len_q = 0;
  copies.geometry = {geometry.batch,        geometry.rows_q, rows,         1, geometry.max_len_q, geometry.max_len_k,
                     geometry.cu_seqlens_q, wide.boundaries, wide.copied_q};
  problem.geometry.seqused_q = wide.not_copied_q;
  return copies;
}

}  // namespace fa

#endif
