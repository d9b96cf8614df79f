// Divides a key tile's work among several items, where whole tiles would leave much of the card idle: by the query
// heads of its KV head, and by its queries.
//
// A part is scheduled as if it were a KV head, or else after all the whole items. It stores its dK and dV in fp32, and
// a last kernel sums the parts. All the key tiles of a sequence divide its queries alike, so a part's sums of dQ wait
// for no other part.
#pragma once

#include <cmath>

#include "nvidia/sm90/work_queue.cuh"

namespace fa::sm90 {

struct WorkParts {
  int of_heads = 1, of_queries = 1;
  int last_heads = 0;  // Unless 0, only so many KV heads at the end of the last sequence are divided, by their queries.
  Strided dk, dv;      // (entry, row, divided KV head x part)

  FA_INLINE int count() const { return of_heads * of_queries; }
  // What every item is divided into.
  FA_INLINE int common_count() const { return last_heads ? 1 : count(); }
};

template <class Work>
struct WithPart : Work {
  int part;  // counted over the divided KV heads; -1 for a whole item, whose dK and dV go straight to their tensors

  // Returns this part of the queries that the key tile meets. A part with none becomes a sequence without queries.
  // Afterwards `head` counts only the parts of heads.
  FA_DEVICE Interval take_part(const WorkParts& parts, int last_part, Interval queries, int block_q) {
    part = parts.common_count() > 1 ? this->head : last_part;
    if (part < 0 || parts.of_queries == 1) return queries;
    if (last_part < 0) this->head = part / parts.of_queries;
    const int rows = ceil_div(ceil_div(this->sequence.len_q, block_q), parts.of_queries) * block_q;
    const int begin = part % parts.of_queries * rows;
    queries = queries.overlap({begin, begin + rows});
    if (queries.empty()) this->sequence.len_q = 0;
    return queries;
  }
};

// Equal items run in waves, and a short last wave leaves much of the card idle for the time of a whole one. Small parts
// of the last few items fill it.
inline WorkParts choose_last_parts(const Problem& problem, int block_q, int block_k, int multiprocessors) {
  constexpr double kPartCost = 3, kSumCost = 2;  // in steps; the latter for each wave of parts, and once more
  constexpr int kMostParts = 8;
  const Geometry& geometry = problem.geometry;
  const int64_t tiles = ceil_div(geometry.rows_k, block_k), items = tiles * geometry.batch * problem.heads_k;
  if (uneven_work(problem) || problem.mask.data || items < multiprocessors) return {};
  const int64_t heads = ceil_div(items % multiprocessors, tiles), whole = items - heads * tiles;
  if (heads == 0 || heads > problem.heads_k || whole == 0 || tiles > 2 * multiprocessors) return {};
  const int query_tiles = ceil_div(geometry.rows_q, block_q);
  const double steps = 1.0 * query_tiles * problem.group_size();
  WorkParts best;
  double least = 0.99 * ceil_div<int64_t>(items, multiprocessors) * steps;
  for (int count = 2; count <= kMostParts; ++count) {
    const double part = ceil_div(query_tiles, count) * problem.group_size() + kPartCost;
    const double waves = 1.0 * heads * tiles * count / multiprocessors;
    const double time = max_of(whole * steps / multiprocessors + (waves + 0.5) * part,
                               ceil_div<int64_t>(whole, multiprocessors) * steps) +
                        (waves + 1) * kSumCost;
    if (time < least) least = time, best = {1, count, static_cast<int>(heads)};
  }
  return best;
}

// The division with the least estimated time, which counts in steps.
inline WorkParts choose_parts(const Problem& problem, int block_q, int block_k, int multiprocessors) {
  constexpr int kMostWaves = 8;  // bounds the workspace
  constexpr double kItemCost = 1, kPartCost = 6, kSumCost = 6;
  const Geometry& geometry = problem.geometry;
  const int64_t tiles = key_slots(geometry, block_k).count() * problem.heads_k;
  const int64_t window = int64_t{problem.window.width()} + block_k - 1;
  const int query_tiles = ceil_div(geometry.max_len_q, block_q), group = problem.group_size();
  const int met_tiles = static_cast<int>(min_of<int64_t>(query_tiles, ceil_div<int64_t>(window, block_q)));
  const bool triangular = uneven_work(problem) && window > geometry.max_len_q;
  const auto time = [&](const WorkParts& parts) {
    const double steps = 1.0 * min_of(met_tiles, ceil_div(query_tiles, parts.of_queries)) * (group / parts.of_heads);
    const double cost = parts.count() > 1 ? kPartCost : kItemCost, longest = steps + cost;
    const double waves = 1.0 * tiles * parts.count() / multiprocessors;
    return (triangular ? max_of(longest, waves * (longest + cost) / 2) : std::ceil(waves) * longest) +
           kSumCost * (parts.count() > 1);
  };
  // Heads are divided first, since all their parts are of one length.
  WorkParts best;
  const int most_of_queries = max_of(query_tiles / static_cast<int>(kPartCost), 1);
  for (WorkParts next; tiles * next.count() <= kMostWaves * multiprocessors && next.of_queries <= most_of_queries;
       ++(next.of_heads < group ? next.of_heads : next.of_queries)) {
    if (group % next.of_heads == 0 && time(next) < 0.95 * time(best)) best = next;
  }
  return best.count() > 1 ? best : choose_last_parts(problem, block_q, block_k, multiprocessors);
}

// The batch entries and KV heads that are divided: the last ones of each.
struct DividedHeads {
  int entries, heads;

  FA_INLINE DividedHeads(const Problem& problem, const WorkParts& parts)
      : entries(parts.last_heads ? 1 : problem.geometry.entries_k),
        heads(parts.last_heads ? parts.last_heads : problem.heads_k) {}
};

inline WorkParts with_workspace(WorkParts parts, const Problem& problem, const Launch& launch) {
  if (parts.count() == 1) return parts;
  const DividedHeads divided(problem, parts);
  const int64_t width = problem.head_dim + problem.head_dim_v, row_stride = width * parts.count() * divided.heads;
  const int64_t floats = row_stride * problem.geometry.rows_k, batch_stride = divided.entries > 1 ? floats : 0;
  auto* data = static_cast<float*>(launch.workspace->allocate(floats * divided.entries * sizeof(float)));
  parts.dk = {data, batch_stride, row_stride, width};
  parts.dv = {data + problem.head_dim, batch_stride, row_stride, width};
  return parts;
}

// A block for each key, and a thread for four channels of its dK or dV at a time.
template <DType kDType>
__global__ void sum_parts_kernel(const Problem problem, const Gradients gradients, const WorkParts parts) {
  const DividedHeads divided(problem, parts);
  const int entry = problem.geometry.entries_k - divided.entries + blockIdx.x / problem.geometry.rows_k;
  const int row = blockIdx.x % problem.geometry.rows_k, width = problem.head_dim + problem.head_dim_v;
  for (int index = 4 * threadIdx.x; index < divided.heads * width; index += 4 * blockDim.x) {
    const int head = problem.heads_k - divided.heads + index / width, channel = index % width;
    const float* first = parts.dk.at<float>(entry, row, index / width * parts.count()) + channel;
    float4 sum = {};
    for (int part = 0; part < parts.count(); ++part) {
      const float4 term = *reinterpret_cast<const float4*>(first + part * width);
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    uint16_t* target = channel < problem.head_dim
                           ? gradients.dk.at<uint16_t>(entry, row, head) + channel
                           : gradients.dv.at<uint16_t>(entry, row, head) + channel - problem.head_dim;
    *reinterpret_cast<uint2*>(target) = {pack<kDType>(sum.x, sum.y), pack<kDType>(sum.z, sum.w)};
  }
}

template <DType kDType>
void sum_parts(const Problem& problem, const Gradients& gradients, const WorkParts& parts, const Launch& launch) {
  constexpr int kThreads = 128;
  if (parts.count() == 1) return;
  const unsigned keys = checked_grid(int64_t{DividedHeads(problem, parts).entries} * problem.geometry.rows_k, kThreads);
  sum_parts_kernel<kDType><<<keys, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(problem, gradients, parts);
  check_launch("summing the parts of dk and dv");
}

}  // namespace fa::sm90
