// The ops fwd, _fwd_into and _bwd_into.
#include "host/ops/attention.h"

#include <torch/csrc/stable/library.h>

#include "host/error.h"
#include "host/run/attend.h"
#include "host/run/bias.h"
#include "host/run/dispatch.h"
#include "host/run/score_function.h"
#include "host/run/sequences.h"

namespace fa {
namespace {

void require_like(const char* name, const Tensor& tensor, const Tensor& q, const Shape& shape, ScalarType dtype) {
  require_same_device(name, tensor, "q", q);
  require_dtype(name, tensor, dtype);
  require_shape(name, tensor, shape);
}

void fwd(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  arguments.take_options(stack);
  const Problem problem = validate(arguments);
  const Tensor out = new_out(arguments);
  stack.give(out, attend(arguments, problem, out));
}

void fwd_into(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  const Tensor out = stack.take_tensor();
  arguments.take_options(stack);
  if (out.scalar_type() == ScalarType::Half) arguments.widened_dtype = ScalarType::Half;
  const Problem problem = validate(arguments);
  require_like("out", out, arguments.q, out_shape(arguments), out_dtype(arguments));
  require_writable("out", out);
  stack.give(attend(arguments, problem, out));
}

void validate_backward(const AttentionArguments& arguments, const BackwardTensors& tensors) {
  const Tensor& q = arguments.q;
  const Shape outputs = out_shape(arguments), rows = lse_shape(arguments);
  require_like("dout", tensors.dout, q, outputs, q.scalar_type());
  require_like("out", tensors.out, q, outputs, q.scalar_type());
  require_like("lse", tensors.lse, q, rows, ScalarType::Float);
  if (tensors.dlse) require_like("dlse", *tensors.dlse, q, rows, ScalarType::Float);
  for (const auto& [name, gradient, input] :
       {std::tuple("dq", &tensors.dq, &q), std::tuple("dk", &tensors.dk, &arguments.k),
        std::tuple("dv", &tensors.dv, &arguments.v)}) {
    require_like(name, *gradient, q, shape_of(*input), input->scalar_type());
    require_writable(name, *gradient);
  }
  for (const auto& [name, gradient, input] : {std::tuple("dmask", &tensors.dmask, &arguments.attn_mask),
                                              std::tuple("dslopes", &tensors.dslopes, &arguments.alibi_slopes)}) {
    if (!*gradient) continue;
    FA_REQUIRE(*input && (*input)->scalar_type() != ScalarType::Bool, name, " is the gradient of no float tensor");
    require_like(name, **gradient, q, shape_of(**input), (*input)->scalar_type());
    FA_REQUIRE((*gradient)->is_contiguous(), name, " must be contiguous");
  }
}

// With no keys or no queries every gradient is zero, and so is out: delta is -dlse.
void write_empty_gradients(const BackwardTensors& tensors, const Tensor& delta) {
  for (const Tensor* result : {&tensors.dq, &tensors.dk, &tensors.dv, &delta}) fill(*result, 0);
  for (const OptionalTensor* result : {&tensors.dmask, &tensors.dslopes}) {
    if (*result) fill(**result, 0);
  }
  if (tensors.dlse) copy_into(delta, difference(delta, *tensors.dlse));
}

}  // namespace

Tensor differentiate(const AttentionArguments& arguments, const BackwardTensors& tensors) {
  Problem problem = validate(arguments);
  const Precision precision = precision_of(arguments);
  const std::string refusal = gradient_refusal(problem, precision.scheme);
  FA_REQUIRE(refusal.empty(), refusal);
  require_differentiable(arguments);
  validate_backward(arguments, tensors);
  check_device_values(arguments, problem);
  const Tensor delta = new_lse(arguments);
  if (checks_only()) return delta;
  Call call(arguments.q, arguments.sm_margin);
  bind_options(call, arguments, problem);
  BiasGradients bias_gradients(call, tensors.dmask, tensors.dslopes, problem);
  Plan plan = plan_backward(call.arch(), problem, precision, arguments.deterministic);
  plan = with_score_function(leaving_margin(std::move(plan), call.arch(), problem, arguments.sm_margin), problem);
  require_runnable(plan);
  if (plan.narrows) {
    const AttentionArguments narrow = narrowed(arguments);
    const Tensor dq = fa::empty_like(narrow.q), dk = fa::empty_like(narrow.k), dv = fa::empty_like(narrow.v);
    const Tensor narrow_delta = differentiate(narrow, {narrowed(tensors.dout), tensors.dlse, narrowed(tensors.out),
                                                       tensors.lse, dq, dk, dv, tensors.dmask, tensors.dslopes});
    copy_into(tensors.dq, dq), copy_into(tensors.dk, dk), copy_into(tensors.dv, dv);
    return narrow_delta;
  }
  if (arguments.q.numel() == 0 || arguments.k.numel() == 0 || problem.geometry.batch == 0) {
    write_empty_gradients(tensors, delta);
    return delta;
  }
  pad_head_sizes(call, false, problem);
  bind_keys(call, arguments, false, problem);
  problem.q = call.read(arguments.q, problem.head_dim);
  problem.out = call.read(tensors.out, problem.head_dim_v);
  problem.lse = call.read_rows(tensors.lse);
  Gradients gradients{};
  gradients.dout = call.read(tensors.dout, problem.head_dim_v);
  if (tensors.dlse) gradients.dlse = call.read_rows(*tensors.dlse);
  gradients.dq = call.write(tensors.dq, problem.head_dim);
  gradients.dk = call.write(tensors.dk, problem.head_dim);
  gradients.dv = call.write(tensors.dv, problem.head_dim_v);
  gradients.delta = call.write_rows(delta);
  gradients.deterministic = arguments.deterministic || precision.scheme != Scheme::kExact;
  repair_swamped_rows(call, tensors.dout, problem, gradients);
  bias_gradients.start(problem, gradients);
  run_backward(call, plan, problem, precision.scheme, gradients);
  bias_gradients.finish(problem);
  fill_unused_queries(call, problem, gradients);
  call.finish();
  return delta;
}

namespace {

void bwd_into(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  const Tensor dout = stack.take_tensor();
  OptionalTensor dlse;
  stack.take(dlse);
  AttentionArguments arguments(stack);
  BackwardTensors tensors{dout,
                          dlse,
                          stack.take_tensor(),
                          stack.take_tensor(),
                          stack.take_tensor(),
                          stack.take_tensor(),
                          stack.take_tensor()};
  arguments.take_options(stack);
  stack.take(tensors.dmask, tensors.dslopes);
  stack.give(differentiate(arguments, tensors));
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("fwd", &fa::fwd);
  m.impl("_fwd_into", &fa::fwd_into);
  m.impl("_bwd_into", &fa::bwd_into);
}
