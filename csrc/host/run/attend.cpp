#include "host/run/attend.h"

#include "core/util/scalar_math.h"
#include "host/run/dispatch.h"
#include "host/run/key_lists.h"
#include "host/run/keys.h"
#include "host/run/score_function.h"
#include "host/run/sequences.h"

namespace fa {
namespace {

// MLA as Problem::latent has it, for keys whose first channels are the values.
Problem split_latent(Problem problem) {
  problem.latent = true;
  problem.qv = problem.q;
  problem.head_dim -= problem.head_dim_v;
  if (problem.q.data && problem.head_dim > 0) {
    problem.q.data = static_cast<char*>(problem.q.data) + problem.head_dim_v * element_bytes(problem.dtype);
    problem.k.data = static_cast<char*>(problem.k.data) + problem.head_dim_v * element_bytes(problem.kv_dtype);
  }
  return problem;
}

// Narrower heads have kernels of their own, which are quicker even though they read such a cache twice.
bool values_lie_in_keys(const Call& call, const AttentionArguments& arguments, const Problem& problem) {
  return !call.on_cpu() && !problem.latent && is_wide(problem.head_dim) && begins_with(arguments.k, arguments.v) &&
         problem.head_dim % 16 == 0 && problem.head_dim_v % 16 == 0 &&
         call.usable_in_place(arguments.k, problem.head_dim);
}

}  // namespace

Tensor attend(const AttentionArguments& arguments, Problem problem, const Tensor& out, const Preparation& prepare) {
  const Precision precision = precision_of(arguments);
  check_device_values(arguments, problem);
  const Tensor lse = new_lse(arguments);
  if (checks_only()) return lse;
  Call call(arguments.q, arguments.sm_margin);
  bind_options(call, arguments, problem);
  const int num_splits = static_cast<int>(arguments.num_splits);
  const Problem planned = arguments.gather_kv_indices ? problem_by_query(arguments, problem) : problem;
  bool splits_latent = values_lie_in_keys(call, arguments, problem);
  Plan plan = plan_forward(call.arch(), splits_latent ? split_latent(planned) : planned, precision, num_splits);
  if (splits_latent && (!plan.refusal.empty() || plan.widens_keys)) {
    splits_latent = false;
    plan = plan_forward(call.arch(), planned, precision, num_splits);
  }
  plan = leaving_margin(std::move(plan), call.arch(), planned, arguments.sm_margin);
  plan = with_score_function(plan, problem);
  require_runnable(plan);
  if (plan.narrows) {
    const AttentionArguments narrow = narrowed(arguments);
    const Tensor narrow_out = new_out(narrow), narrow_lse = attend(narrow, validate(narrow), narrow_out, prepare);
    copy_into(out, narrow_out);
    return narrow_lse;
  }
  if (prepare) prepare(call, problem);
  if (out.numel() == 0) return lse;
  if (problem.geometry.batch == 0) {
    fill(out, 0);
    fill(lse, -kInfinity);
    return lse;
  }
  if (arguments.gather_kv_indices) return attend_to_lists(call, arguments, problem, out, lse);
  pad_head_sizes(call, plan.widens_keys, problem);
  problem.out = call.write(out, problem.head_dim_v);
  problem.lse = call.write_rows(lse);
  problem.decode_len_q = plan.decode_len_q;
  problem.decode_over_k = plan.decode_over_k;
  const bool exact = !plan.quantized || plan.decode;
  const Strided stored_q = plan.quantized ? call.read(arguments.q, problem.head_dim) : Strided{};
  const Strided wide_q = exact ? call.read(widened(arguments, arguments.q), problem.head_dim) : Strided{};
  const Strided qv = problem.latent ? call.read(widened(arguments, *arguments.qv), problem.head_dim_v) : Strided{};
  with_keys(call, arguments, plan.widens_keys, problem, [&](Problem part, int first_head) {
    if (plan.quantized) {
      part.q = from_head(stored_q, first_head, element_bytes(precision.q_dtype));
      run_quantized(call, plan, part, precision.q_dtype);
    }
    if (exact) {
      part.q = from_head(wide_q, first_head, element_bytes(part.dtype));
      if (part.latent) part.qv = from_head(qv, first_head, element_bytes(part.dtype));
      run_forward(call, plan, splits_latent ? split_latent(part) : part, precision.scheme, num_splits);
    }
  });
  fill_unused_queries(call, problem);
  call.finish();
  return lse;
}

}  // namespace fa
