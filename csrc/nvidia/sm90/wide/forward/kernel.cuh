// The wide forward kernel: a block for each tile of 64 queries of one head.
#pragma once

#include <numeric>

#include "nvidia/common/launch.cuh"
#include "nvidia/sm90/wide/forward/load.cuh"
#include "nvidia/sm90/wide/forward/mainloop.cuh"

namespace fa::sm90::wide {

// `next` is as ForwardProducer::run() takes it.
template <class Config, class Next>
FA_DEVICE void run_forward(const ForwardArguments& arguments, ForwardStorage<Config>& shared, Next next) {
  run_roles<ForwardStorage<Config>::kProducerRegisters>(
      [&](int warp) { ForwardProducer<Config>(arguments, shared, warp).run(next); },
      [&](int warp) { ScoreGroup<Config>(arguments, shared, warp).run(); },
      [&](int group, int warp) { run_sum_group(arguments.problem, shared, group, warp); });
}

template <class Config>
ForwardArguments forward_arguments(const Problem& problem, const Split& split) {
  const Geometry& geometry = problem.geometry;
  const int entry_rows = geometry.block_table ? geometry.page_size : geometry.rows_k;
  // A box lies in one page, and starts where the swizzle does.
  const int box_rows = !geometry.block_table ? kRows : geometry.leftpad_k ? 1 : std::gcd(geometry.page_size, kRows);
  ForwardArguments arguments{{}, {}, problem, split, Divisor::of(max_of(entry_rows, 1)), 0};
  const Strided &k = problem.k, &v = problem.v;
  const int64_t bytes = element_bytes(Config::kKvDType), row_stride = entry_rows > 1 ? v.row_stride : 1;
  const bool tail_follows = problem.head_dim == kPanelChannels && k.batch_stride == v.batch_stride &&
                            k.row_stride == v.row_stride && k.head_stride == v.head_stride &&
                            k.data == static_cast<char*>(v.data) + kMaxHeadDim * bytes;
  if (problem.latent && problem.head_dim_v == kMaxHeadDim && (tail_follows || problem.head_dim == 0) &&
      (v.batch_stride | row_stride) * bytes <= UINT32_MAX) {
    arguments.entry_bytes = static_cast<uint32_t>(v.batch_stride * bytes);
    arguments.row_bytes = static_cast<uint32_t>(row_stride * bytes);
  }
  const int distinct_heads = v.head_stride ? problem.heads_k : 1;
  arguments.shares_keys = int64_t{geometry.max_len_q} * problem.heads > int64_t{kRows} * distinct_heads;
  if (is_fp8(Config::kKvDType) || box_rows % 8 != 0 || geometry.rows_k == 0) return arguments;
  const auto map = [&](const Strided& tensor, int channels) {
    return make_tensor_map(tensor, 2, {channels, entry_rows, problem.heads_k, geometry.entries_k}, box_rows);
  };
  if (problem.head_dim > 0) arguments.k = map(problem.k, problem.head_dim);
  arguments.v = map(problem.v, problem.head_dim_v);
  arguments.box_rows = box_rows;
  return arguments;
}

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void forward_kernel(const __grid_constant__ ForwardArguments arguments,
                                                              const __grid_constant__ WorkOrder order) {
  const Problem& problem = arguments.problem;
  auto& shared = shared_storage<ForwardStorage<Config>>();
  const WorkItem work = order.locate(problem, blockIdx.x);
  if (!work.live) return;
  if (threadIdx.x == 0) {
    shared.init();
    shared.items[0] = WideItem<Config>::of_one_head(problem, work, kRows);
  }
  run_forward(arguments, shared, [&](WideItem<Config>& item) {
    if (&item != shared.items) item.segment.rows = 0;
  });
}

template <class Config>
void launch_forward(const Problem& problem, const Launch& launch) {
  const WorkOrder order = query_tile_order(problem, kRows, launch.l2_bytes / 3);
  launch_kernel<forward_kernel<Config>, kThreads, sizeof(ForwardStorage<Config>)>(
      "the forward kernel", order.count(), launch,
      forward_arguments<Config>(with_mask_plan<Config>(problem, Streams::kKeys, launch), {}), order);
}

}  // namespace fa::sm90::wide
