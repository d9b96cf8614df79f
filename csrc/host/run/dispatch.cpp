#include "host/run/dispatch.h"

#include "host/run/decode.h"
#include "host/run/quantized.h"
#include "host/run/widened_cache.h"
#include "portable/backward.h"
#include "portable/merge.h"

namespace fa {
namespace {

#if defined(FA_CUDA) || defined(FA_HIP)

void run_forward_on_gpu(Call& call, const Plan& plan, Problem problem, int num_splits) {
  Launch launch = call.launch();
  launch.num_splits = num_splits;
  if (!plan.decode) return plan.forward->launcher.forward(problem, launch);
  if (plan.forward)
    plan.forward->launcher.forward(plan.widens_cache ? with_widened_cache(problem, launch) : problem, launch);
  const Problem decoded = with_repeated_kv_head(*plan.decode, problem, launch);
  const Split split = new_split(*plan.decode, decoded, num_splits, !plan.prefill() || plan.widens_cache, call);
  plan.decode->launcher.decode(decoded, split, call.launch());
  if (split.partials) portable::merge_parts(decoded, split, call.launch());
}

DqAccumulator new_dq_accumulator(Call& call, const KernelInfo& kernel, const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  const int64_t head_stride = int64_t{geometry.rows_q} * kernel.head_dim;
  const int64_t batch_stride = head_stride * problem.heads;
  const int64_t entries = geometry.cu_seqlens_q ? 1 : geometry.batch;
  return {static_cast<float*>(call.allocate(entries * batch_stride * sizeof(float))), batch_stride, head_stride,
          kernel.head_dim};
}

void run_backward_on_gpu(Call& call, const Plan& plan, const Problem& problem, Gradients& gradients) {
  if (plan.quantized) return run_quantized_backward(*plan.quantized, problem, gradients, call.launch());
  const KernelInfo& kernel = *plan.backward;
  if (kernel.finds_delta) return kernel.launcher.backward(problem, gradients, call.launch());
  const bool accumulates = !plan.backward_dq && !kernel.writes_dq;
  if (accumulates) gradients.dq_accumulator = new_dq_accumulator(call, kernel, problem);

  portable::prepare_backward(problem, gradients, call.launch());
  kernel.launcher.backward(problem, gradients, call.launch());
  if (plan.backward_dq) plan.backward_dq->launcher.backward(problem, gradients, call.launch());
  if (accumulates) portable::round_dq(problem, gradients, call.launch());
}

#endif

}  // namespace

void run_quantized([[maybe_unused]] Call& call, [[maybe_unused]] const Plan& plan,
                   [[maybe_unused]] const Problem& problem, [[maybe_unused]] DType q_dtype) {
#if defined(FA_CUDA) || defined(FA_HIP)
  run_quantized_forward(*plan.quantized, problem, q_dtype, call.launch());
#endif
}

void run_forward(Call& call, [[maybe_unused]] const Plan& plan, const Problem& problem, Scheme scheme, int num_splits) {
  if (call.on_cpu() && (scheme == Scheme::kExact || problem.masked()))
    return cpu::forward(problem, num_splits, Call::threads());
  if (call.on_cpu()) return cpu::quantized_forward(problem, scheme, Call::threads());
#if defined(FA_CUDA) || defined(FA_HIP)
  run_forward_on_gpu(call, plan, problem, num_splits);
#endif
}

void run_backward(Call& call, [[maybe_unused]] const Plan& plan, const Problem& problem, Scheme scheme,
                  Gradients gradients) {
  if (call.on_cpu() && (scheme == Scheme::kExact || problem.masked()))
    return cpu::backward(problem, gradients, Call::threads());
  if (call.on_cpu()) return cpu::quantized_backward(problem, gradients, Call::threads());
#if defined(FA_CUDA) || defined(FA_HIP)
  run_backward_on_gpu(call, plan, problem, gradients);
#endif
}

}  // namespace fa
