#include "host/run/attend.h"

#include "core/util/scalar_math.h"
#include "host/run/dispatch.h"
#include "host/run/keys.h"
#include "host/run/sequences.h"

namespace fa {

Tensor attend(const AttentionArguments& arguments, Problem problem, const Tensor& out, const Preparation& prepare) {
  const Precision precision = precision_of(arguments);
  check_device_values(arguments, problem);
  const Tensor lse = new_lse(arguments);
  if (checks_only()) return lse;
  Call call(arguments.q, arguments.sm_margin);
  bind_options(call, arguments, problem);
  const int num_splits = static_cast<int>(arguments.num_splits);
  const Plan plan = plan_forward(call.arch(), problem, precision, num_splits);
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
  pad_head_sizes(call, plan.widens_keys, problem);
  problem.out = call.write(out, problem.head_dim_v);
  problem.lse = call.write_rows(lse);
  problem.decode_len_q = plan.decode_len_q;
  problem.decode_over_k = plan.decode_over_k;
  const bool exact = !plan.quantized || plan.decode;
  const Strided stored_q = plan.quantized ? call.read(arguments.q, problem.head_dim) : Strided{};
  const Strided wide_q = exact ? call.read(widened(arguments, arguments.q), problem.head_dim) : Strided{};
  with_keys(call, arguments, plan.widens_keys, problem, [&](Problem part, int first_head) {
    if (plan.quantized) {
      part.q = from_head(stored_q, first_head, element_bytes(precision.q_dtype));
      run_quantized(call, plan, part, precision.q_dtype);
    }
    if (exact) {
      part.q = from_head(wide_q, first_head, element_bytes(part.dtype));
      run_forward(call, plan, part, precision.scheme, num_splits);
    }
  });
  fill_unused_queries(call, problem);
  call.finish();
  return lse;
}

}  // namespace fa
