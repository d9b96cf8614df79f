// Divides each KV head's query heads among several items, where whole groups would leave much of the card idle.
//
// A part is then scheduled as if it were a KV head. It stores its dK and dV in fp32, and a last kernel sums the parts.
#pragma once

#include <cmath>

#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

struct GroupParts {
  int count;       // for each KV head; with 1, dK and dV go straight to their tensors
  Strided dk, dv;  // (entry, row, KV head x part)
};

// The divisor of the group with the least estimated time, which counts in steps.
inline int choose_part_count(const Problem& problem, int block_q, int block_k, int multiprocessors) {
  constexpr int kMostWaves = 8;  // bounds the workspace
  constexpr double kItemCost = 1, kPartCost = 6, kSumCost = 6;
  const Geometry& geometry = problem.geometry;
  const int64_t tiles = key_slots(geometry, block_k).count() * problem.heads_k;
  const int64_t window = int64_t{problem.window.width()} + block_k - 1;
  const double steps = ceil_div<int64_t>(min_of<int64_t>(geometry.max_len_q, window), block_q) * problem.group_size();
  const bool triangular = uneven_work(problem) && window > geometry.max_len_q;
  const auto time = [&](int count) {
    const double cost = count > 1 ? kPartCost : kItemCost, longest = steps / count + cost;
    const double waves = 1.0 * tiles * count / multiprocessors;
    return (triangular ? max_of(longest, waves * (longest + cost) / 2) : std::ceil(waves) * longest) +
           kSumCost * (count > 1);
  };
  int best = 1;
  for (int count = 2; count <= problem.group_size() && tiles * count <= kMostWaves * multiprocessors; ++count) {
    if (problem.group_size() % count == 0 && time(count) < 0.95 * time(best)) best = count;
  }
  return best;
}

inline GroupParts new_group_parts(const Problem& problem, int count, const Launch& launch) {
  if (count == 1) return {1};
  const int64_t width = problem.head_dim + problem.head_dim_v, row_stride = width * count * problem.heads_k;
  const int64_t batch_stride = row_stride * problem.geometry.rows_k;
  auto* data =
      static_cast<float*>(launch.workspace->allocate(batch_stride * problem.geometry.entries_k * sizeof(float)));
  return {count, {data, batch_stride, row_stride, width}, {data + problem.head_dim, batch_stride, row_stride, width}};
}

// A block for each key, and a thread for four channels of its dK or dV at a time.
template <DType kDType>
__global__ void sum_parts_kernel(const Problem problem, const Gradients gradients, const GroupParts parts) {
  const int entry = blockIdx.x / problem.geometry.rows_k, row = blockIdx.x % problem.geometry.rows_k;
  const int width = problem.head_dim + problem.head_dim_v;
  for (int index = 4 * threadIdx.x; index < problem.heads_k * width; index += 4 * blockDim.x) {
    const int head = index / width, channel = index % width;
    float4 sum = {};
    for (int part = 0; part < parts.count; ++part) {
      const float4 term =
          *reinterpret_cast<const float4*>(parts.dk.at<float>(entry, row, head * parts.count + part) + channel);
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    uint16_t* target = channel < problem.head_dim
                           ? gradients.dk.at<uint16_t>(entry, row, head) + channel
                           : gradients.dv.at<uint16_t>(entry, row, head) + channel - problem.head_dim;
    *reinterpret_cast<uint2*>(target) = {pack<kDType>(sum.x, sum.y), pack<kDType>(sum.z, sum.w)};
  }
}

template <DType kDType>
void sum_parts(const Problem& problem, const Gradients& gradients, const GroupParts& parts, const Launch& launch) {
  constexpr int kThreads = 128;
  if (parts.count == 1) return;
  const unsigned keys = checked_grid(int64_t{problem.geometry.entries_k} * problem.geometry.rows_k, kThreads);
  sum_parts_kernel<kDType><<<keys, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(problem, gradients, parts);
  check_launch("summing the parts of dk and dv");
}

}  // namespace fa::sm90
