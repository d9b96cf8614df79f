// The two passes below 16 bits, as tasks for the kernels. No result depends on how a call is divided.
#include "cpu/cpu.h"
#include "cpu/schedule.h"

namespace fa::cpu {
namespace {

// The others go to the exact kernels: they have nothing to round, or a GPU would not round them.
bool is_quantized(const Problem& problem, const Sequence& sequence) {
  return !visible_keys(problem.window, sequence).empty() && !left_to_decode(problem, sequence.index, sequence);
}

// The statistics of every quantized sequence of a call.
class CallStatistics {
 public:
  CallStatistics(const Problem& problem, Scheme scheme, const std::vector<Job>& jobs)
      : problem_(problem), scheme_(scheme), starts_(problem.geometry.batch), memory_(place(jobs) * sizeof(float)) {}

  void measure(const QuantizedKernels& kernels, const Gradients* gradients, const Threads& threads) const {
    const Schedule schedule(jobs_, problem_.heads_k, threads);
    const Buffer scratch(schedule.workers() * kernels.measure_scratch_bytes);
    schedule.run([&](const Job& job, int head_k, int64_t, int64_t worker) {
      kernels.measure(problem_, gradients, job.tile(head_k, 0, kTileRows), of(job, head_k),
                      scratch.as<char>() + worker * kernels.measure_scratch_bytes);
    });
  }

  Statistics of(const Job& job, int head_k) const {
    float* memory = memory_.as<float>() + starts_[job.sequence.index] + head_k * floats_of(job);
    return {problem_, scheme_, job.sequence, head_k, memory};
  }

 private:
  int64_t floats_of(const Job& job) const {
    return round_up<int64_t>(Statistics(problem_, scheme_, job.sequence, 0, nullptr).floats, kLineFloats);
  }

  // Fills jobs_ and starts_, and counts the floats.
  int64_t place(const std::vector<Job>& jobs) {
    int64_t floats = 0;
    for (const Job& job : jobs) {
      if (!is_quantized(problem_, job.sequence)) continue;
      jobs_.push_back(job);
      starts_[job.sequence.index] = floats;
      floats += floats_of(job) * problem_.heads_k;
    }
    return floats;
  }

  const Problem& problem_;
  Scheme scheme_;
  std::vector<Job> jobs_;
  std::vector<int64_t> starts_;
  Buffer memory_;
};

}  // namespace

// A part is a tile of rows.
void quantized_forward(const Problem& problem, Scheme scheme, const Threads& threads) {
  const Kernels& exact = kernels_for(problem);
  const QuantizedKernels& kernels = quantized_kernels();
  std::vector<Job> jobs = list_jobs(problem);
  const CallStatistics statistics(problem, scheme, jobs);
  const double fair = fair_cost(problem, jobs, threads.count);
  for (Job& job : jobs) job.parts = job.rows == 0 ? 0 : tiles_for(job, fair);

  const Schedule schedule(std::move(jobs), problem.heads_k, threads);
  const size_t worker_bytes = std::max(kernels.forward_scratch_bytes, exact.forward_scratch_bytes);
  const Buffer scratch(schedule.workers() * worker_bytes);
  statistics.measure(kernels, nullptr, threads);
  schedule.run([&](const Job& job, int head_k, int64_t part, int64_t worker) {
    char* own = scratch.as<char>() + worker * worker_bytes;
    const Tile tile = job.forward_tile(head_k, part);
    if (is_quantized(problem, job.sequence)) {
      kernels.forward(problem, tile, statistics.of(job, head_k), own);
    } else {
      exact.forward(problem, tile, 0, 1, nullptr, own);
    }
  });
}

// The gradients are deterministic, so a key's sums take the rows in one order. A part therefore owns every parts-th
// tile for dq and every parts-th block of keys for dk and dv, at the price of computing some scores twice.
void quantized_backward(const Problem& problem, const Gradients& gradients, const Threads& threads) {
  const Kernels& exact = kernels_for(problem);
  const QuantizedKernels& kernels = quantized_kernels();
  std::vector<Job> jobs = list_jobs(problem);
  const CallStatistics statistics(problem, Scheme::kFp8, jobs);

  // That price is worth paying only for more than a thread's whole share.
  const double fair = 2 * fair_cost(problem, jobs, threads.count);
  std::vector<Job> divided_jobs;
  int64_t worker_floats = 0, shared_floats = 0;
  for (Job& job : jobs) {
    const int most = is_quantized(problem, job.sequence) ? std::min(threads.count, ceil_div(job.keys, kBlockKeys)) : 1;
    job.parts = parts_for(job, fair, most);
    if (job.parts == 1) {
      worker_floats = std::max(worker_floats, key_sum_floats(problem, job));
    } else {
      job.partials = shared_floats;
      shared_floats += key_sum_floats(problem, job) * problem.heads_k;
      divided_jobs.push_back(job);
      divided_jobs.back().parts = 1;
    }
  }

  const Schedule schedule(std::move(jobs), problem.heads_k, threads);
  const Schedule sharing(std::move(divided_jobs), problem.heads_k, threads);
  const size_t kernel_bytes = std::max(kernels.backward_scratch_bytes, exact.backward_scratch_bytes);
  const size_t worker_bytes = kernel_bytes + worker_floats * sizeof(float);
  const Buffer scratch(schedule.workers() * worker_bytes);
  const Buffer shared(shared_floats * sizeof(float));
  const auto shared_of = [&](const Job& job, int head_k) {
    return shared.as<float>() + job.partials + head_k * key_sum_floats(problem, job);
  };

  statistics.measure(kernels, &gradients, threads);
  sharing.run([&](const Job& job, int head_k, int64_t, int64_t) {
    std::fill_n(shared_of(job, head_k), key_sum_floats(problem, job), 0.f);
  });
  schedule.run([&](const Job& job, int head_k, int64_t part, int64_t worker) {
    char* own = scratch.as<char>() + worker * worker_bytes;
    float* floats = job.divided() ? shared_of(job, head_k) : reinterpret_cast<float*>(own + kernel_bytes);
    if (!job.divided()) std::fill_n(floats, key_sum_floats(problem, job), 0.f);
    const KeySums sums = key_sums_at(floats, problem, job);
    const int tile_rows = job.tile_rows(job.parts);
    for (int64_t index = 0; index * tile_rows < job.rows; ++index) {
      const Tile tile = job.tile(head_k, index, tile_rows);
      if (is_quantized(problem, job.sequence)) {
        const Share share{index % job.parts == part, static_cast<int>(part), static_cast<int>(job.parts)};
        kernels.backward(problem, gradients, tile, statistics.of(job, head_k), share, sums, own);
      } else {
        exact.backward(problem, gradients, tile, sums, own);
      }
    }
    if (!job.divided()) exact.store_key_sums(problem, gradients, job.sequence, head_k, sums, 1, 0);
  });
  sharing.run([&](const Job& job, int head_k, int64_t, int64_t) {
    exact.store_key_sums(problem, gradients, job.sequence, head_k, key_sums_at(shared_of(job, head_k), problem, job), 1,
                         0);
  });
}

}  // namespace fa::cpu
