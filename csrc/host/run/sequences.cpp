#include "host/run/sequences.h"

#include "portable/sequences.h"

namespace fa {
namespace {

void running_maxima([[maybe_unused]] Call& call, const int32_t* first, const int32_t* second, int count,
                    int32_t* maxima) {
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!call.on_cpu()) return portable::running_maxima(first, second, count, maxima, call.launch());
#endif
  for (const int32_t* values : {first, second}) {
    int32_t maximum = 0;
    for (int index = 0; values && index < count; ++index) *maxima++ = maximum = max_of(maximum, values[index]);
  }
}

void run([[maybe_unused]] Call& call, const UnusedQueries& job) {
  if (!job.problem.geometry.seqused_q) return;
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!call.on_cpu()) return portable::fill_unused_queries(job, call.launch());
#endif
  for (int number = 0; number < job.problem.geometry.batch; ++number) {
    for (int head = 0; head < job.problem.heads; ++head) job.fill<uint16_t>(number, head, 0, 1);
  }
}

}  // namespace

void order_boundaries(Call& call, int sequences, const int32_t*& first, const int32_t*& second) {
  if (!first) return;
  const int count = sequences + 1;
  const bool two = second && second != first;
  auto* maxima = static_cast<int32_t*>(call.allocate((two ? 2 : 1) * sizeof(int32_t) * count));
  running_maxima(call, first, two ? second : nullptr, count, maxima);
  first = maxima;
  if (second) second = two ? maxima + count : maxima;
}

void fill_unused_queries(Call& call, const Problem& problem) {
  run(call, {problem, problem.out, problem.head_dim_v * element_bytes(problem.dtype), {}, {}});
}

void fill_unused_queries(Call& call, const Problem& problem, const Gradients& gradients) {
  run(call, {problem, gradients.dq, problem.head_dim * element_bytes(problem.dtype), gradients.delta, gradients.dlse});
}

}  // namespace fa
