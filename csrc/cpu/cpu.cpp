// The two passes, as tasks for the kernels.
#include "cpu/cpu.h"

#include "cpu/schedule.h"

namespace fa::cpu {
namespace {

// The kernels take MLA's queries whole, qv and then q, with a head_dim that counts both.
Problem with_joined_queries(Problem problem, std::vector<char>& joined) {
  const Geometry& geometry = problem.geometry;
  const int entries = geometry.cu_seqlens_q ? 1 : geometry.batch, bytes = element_bytes(problem.dtype);
  const int64_t channels = problem.head_dim + problem.head_dim_v, row_stride = problem.heads * channels;
  joined.reserve(entries * (geometry.rows_q * row_stride) * bytes);
  for (int entry = 0; entry < entries; ++entry) {
    for (int row = 0; row < geometry.rows_q; ++row) {
      for (int head = 0; head < problem.heads; ++head) {
        for (const auto& [part, size] :
             {std::pair(problem.qv, problem.head_dim_v), std::pair(problem.q, problem.head_dim)}) {
          const char* first = static_cast<const char*>(part.data) + part.offset(entry, row, head) * bytes;
          joined.insert(joined.end(), first, first + size * bytes);
        }
      }
    }
  }
  problem.q = {joined.data(), geometry.rows_q * row_stride, row_stride, channels};
  problem.head_dim = static_cast<int>(channels);
  return problem;
}

}  // namespace

// A part is a tile of rows or, for a sequence with at most a panel of rows, a split of the keys.
void forward(const Problem& given, int num_splits, const Threads& threads) {
  std::vector<char> joined_queries;
  const Problem problem = given.latent ? with_joined_queries(given, joined_queries) : given;
  const Kernels& kernels = kernels_for(problem);
  std::vector<Job> jobs = list_jobs(problem, kernels.tile_rows);
  const double fair = fair_cost(problem, jobs, threads.count);
  std::vector<Job> merges;
  int64_t partial_rows = 0;
  for (Job& job : jobs) {
    if (job.rows == 0) {
      job.parts = 0;
    } else if (job.rows > kPanelRows) {
      job.parts = tiles_for(job, fair);
    } else {
      const int blocks = std::max(ceil_div(job.keys, kBlockKeys), 1);
      job.parts = num_splits > 0 ? std::min(num_splits, blocks) : parts_for(job, fair, blocks);
      if (job.parts == 1) continue;
      job.partials = partial_rows;
      partial_rows += job.rows * job.parts * problem.heads_k;
      merges.push_back(job);
    }
  }

  const Schedule schedule(std::move(jobs), problem.heads_k, threads);
  const Schedule merging(std::move(merges), problem.heads_k, threads);
  const Buffer scratch(schedule.workers() * kernels.forward_scratch_bytes);
  const Buffer partials(partial_rows * sizeof(PartialRow));
  const auto partials_of = [&](const Job& job, int head_k, int64_t part) {
    return partials.as<PartialRow>() + job.partials + (head_k * job.parts + part) * job.rows;
  };

  schedule.run([&](const Job& job, int head_k, int64_t part, int64_t worker) {
    char* own = scratch.as<char>() + worker * kernels.forward_scratch_bytes;
    if (job.divided()) {
      kernels.forward(problem, job.tile(head_k, 0, kPanelRows), static_cast<int>(part), static_cast<int>(job.parts),
                      partials_of(job, head_k, part), own);
    } else {
      kernels.forward(problem, job.forward_tile(head_k, part), 0, 1, nullptr, own);
    }
  });
  merging.run([&](const Job& job, int head_k, int64_t part, int64_t) {
    if (part > 0) return;
    kernels.merge_splits(problem, job.tile(head_k, 0, kPanelRows), static_cast<int>(job.parts),
                         partials_of(job, head_k, 0));
  });
}

// A part takes every parts-th tile of rows and has sums of its own for dk and dv, which are added in a fixed order.
void backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  const Kernels& kernels = backward_kernels_for(problem);
  std::vector<Job> jobs = list_jobs(problem, kernels.tile_rows);
  const double fair = fair_cost(problem, jobs, threads.count);
  std::vector<Job> merges;
  int64_t worker_floats = 0, partial_floats = 0;
  for (Job& job : jobs) {
    job.parts = parts_for(job, fair, std::min<int64_t>(threads.count, ceil_div<int64_t>(job.rows, kPanelRows)));
    if (job.parts == 1) {
      worker_floats = std::max(worker_floats, key_sum_floats(problem, job));
    } else {
      job.partials = partial_floats;
      partial_floats += key_sum_floats(problem, job) * job.parts * problem.heads_k;
      merges.push_back(job);
    }
  }

  const Schedule schedule(std::move(jobs), problem.heads_k, threads);
  const Schedule merging(std::move(merges), problem.heads_k, threads);
  const size_t worker_bytes = kernels.backward_scratch_bytes + worker_floats * sizeof(float);
  const Buffer scratch(schedule.workers() * worker_bytes);
  const Buffer partials(partial_floats * sizeof(float));
  const auto partials_of = [&](const Job& job, int head_k, int64_t part) {
    return partials.as<float>() + job.partials + (head_k * job.parts + part) * key_sum_floats(problem, job);
  };

  schedule.run([&](const Job& job, int head_k, int64_t part, int64_t worker) {
    char* own = scratch.as<char>() + worker * worker_bytes;
    float* floats =
        job.divided() ? partials_of(job, head_k, part) : reinterpret_cast<float*>(own + kernels.backward_scratch_bytes);
    std::fill_n(floats, key_sum_floats(problem, job), 0.f);
    const KeySums sums = key_sums_at(floats, problem, job);
    const int tile_rows = job.tile_rows(job.parts);
    for (int64_t index = part; index * tile_rows < job.rows; index += job.parts) {
      kernels.backward(problem, gradients, job.tile(head_k, index, tile_rows), sums, own);
    }
    if (!job.divided()) kernels.store_key_sums(problem, gradients, job.sequence, head_k, sums, 1, 0);
  });
  merging.run([&](const Job& job, int head_k, int64_t part, int64_t) {
    if (part > 0) return;
    kernels.store_key_sums(problem, gradients, job.sequence, head_k,
                           key_sums_at(partials_of(job, head_k, 0), problem, job), static_cast<int>(job.parts),
                           key_sum_floats(problem, job));
  });
}

}  // namespace fa::cpu
