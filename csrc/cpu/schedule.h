// Divides a call into tasks and runs them on the host's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace fa::cpu {

// The tasks of one sequence: `parts` for each KV head.
struct Job {
  Sequence sequence;
  int64_t rows;  // packed rows of one KV head
  int keys;      // about how many a row sees
  int tallest_tile;
  int64_t parts = 1;
  int64_t partials = -1;  // where the parts' results start in a shared buffer; -1 when they need no merging

  // Of one KV head, in scores. Reading a key costs about as much as scoring it for several rows.
  double cost() const { return static_cast<double>(rows + 8) * (keys + 8); }
  bool divided() const { return partials >= 0; }

  // The tallest tile that still gives this many. A row's bits do not depend on its tile's height.
  int tile_rows(int64_t tiles) const {
    return static_cast<int>(std::min<int64_t>(round_up<int64_t>(ceil_div(rows, tiles), kPanelRows), tallest_tile));
  }
  Tile tile(int head_k, int64_t index, int height) const {
    const int64_t first_row = index * height;
    return {sequence, head_k, first_row, static_cast<int>(std::min<int64_t>(height, rows - first_row))};
  }
  // When each part is a tile. The last tiles see the most keys when causal, so they go first.
  Tile forward_tile(int head_k, int64_t part) const { return tile(head_k, parts - 1 - part, tile_rows(parts)); }
};

inline std::vector<Job> list_jobs(const Problem& problem, int tallest_tile = kTileRows) {
  std::vector<Job> jobs;
  for (int number = first_sequence(problem.geometry); number < end_sequence(problem.geometry); ++number) {
    const Sequence sequence = locate_sequence(problem.geometry, number);
    jobs.push_back({sequence, int64_t{sequence.len_q} * problem.group_size(),
                    min_of(sequence.len_k, problem.window.width()), tallest_tile});
  }
  return jobs;
}

// The cost past which a task should be divided, so that the threads finish at about the same time.
inline double fair_cost(const Problem& problem, const std::vector<Job>& jobs, int threads) {
  if (threads <= 1) return HUGE_VAL;
  double total = 0;
  for (const Job& job : jobs) total += job.cost() * problem.heads_k;
  constexpr double kWorthAThread = 4096;
  return std::max(total / (2 * threads), kWorthAThread);
}

inline int64_t parts_for(const Job& job, double fair_cost, int64_t most) {
  // The allowance keeps rounding from dividing a job of exactly the fair cost.
  const auto parts = static_cast<int64_t>(std::ceil(job.cost() / fair_cost - 1e-6));
  return std::max<int64_t>(std::min(parts, most), 1);
}

// For a job with rows.
inline int64_t tiles_for(const Job& job, double fair_cost) {
  return ceil_div<int64_t>(job.rows, job.tile_rows(parts_for(job, fair_cost, job.rows)));
}

inline int64_t key_sum_rows(const Job& job) { return round_up<int64_t>(job.sequence.len_k, kMaxKeyStep); }

inline int64_t key_sum_floats(const Problem& problem, const Job& job) {
  return key_sum_rows(job) * (row_pitch(problem.head_dim) + row_pitch(problem.head_dim_v));
}

inline KeySums key_sums_at(float* floats, const Problem& problem, const Job& job) {
  return {floats, floats + key_sum_rows(job) * row_pitch(problem.head_dim)};
}

// Uninitialised memory on a cache line's boundary. It is taken before any result is written.
class Buffer {
 public:
  explicit Buffer(size_t bytes) : memory_(new char[bytes + kAlignment]) {}

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(memory_.get()), kAlignment));
  }

 private:
  static constexpr uintptr_t kAlignment = kLineFloats * sizeof(float);
  std::unique_ptr<char[]> memory_;
};

// Numbers the (job, KV head, part) triples, the costliest jobs' first.
class Schedule {
 public:
  Schedule(std::vector<Job> jobs, int heads_k, const Threads& threads) : jobs_(std::move(jobs)), threads_(threads) {
    std::sort(jobs_.begin(), jobs_.end(),
              [](const Job& a, const Job& b) { return a.cost() * b.parts > b.cost() * a.parts; });
    for (const Job& job : jobs_) ends_.push_back(tasks_ += job.parts * heads_k);
  }

  int workers() const { return static_cast<int>(std::min<int64_t>(std::max(threads_.count, 1), tasks_)); }

  // Calls body(job, head_k, part, worker) for each task. The body must not throw.
  template <class Body>
  void run(const Body& body) const {
    std::atomic<int64_t> next{0};
    auto work = [&](int64_t worker) {
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks_;) {
        const size_t index = std::upper_bound(ends_.begin(), ends_.end(), task) - ends_.begin();
        const Job& job = jobs_[index];
        task -= index ? ends_[index - 1] : 0;
        body(job, static_cast<int>(task / job.parts), task % job.parts, worker);
      }
    };
    if (workers() <= 1) return work(0);
    threads_.run(
        workers(), [](void* context, int64_t worker) { (*static_cast<decltype(work)*>(context))(worker); }, &work);
  }

 private:
  std::vector<Job> jobs_;
  std::vector<int64_t> ends_;
  int64_t tasks_ = 0;
  Threads threads_;
};

}  // namespace fa::cpu
