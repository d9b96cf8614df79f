// From validated arguments to result tensors and to the pointers of a Problem.
#include "host/args/masks.h"
#include "host/run/call.h"
#include "host/run/sequences.h"

namespace fa {
namespace {

Tensor converted(const Tensor& tensor, ScalarType dtype) {
  const Tensor copy = fa::new_empty(tensor, shape_of(tensor), dtype);
  copy_into(copy, tensor);
  return copy;
}

}  // namespace

ScalarType out_dtype(const AttentionArguments& arguments) {
  return arguments.q.element_size() == 1 ? arguments.widened_dtype : arguments.q.scalar_type();
}

Shape out_shape(const AttentionArguments& arguments) {
  Shape shape = shape_of(arguments.q);
  shape.back() = arguments.v.size(arguments.v.dim() - 1);
  return shape;
}

Shape lse_shape(const AttentionArguments& arguments) {
  const Tensor& q = arguments.q;
  return q.dim() == 3 ? Shape{q.size(1), q.size(0)} : Shape{q.size(0), q.size(2), q.size(1)};
}

Tensor new_out(const AttentionArguments& arguments) {
  const Tensor& q = arguments.q;
  const Shape shape = out_shape(arguments);
  const ScalarType dtype = out_dtype(arguments);
  const bool like_q = dtype == q.scalar_type() && shape.back() == q.size(q.dim() - 1) && q.stride(q.dim() - 1) == 1;
  return like_q ? fa::empty_like(q) : fa::new_empty(q, shape, dtype);
}

Tensor new_lse(const AttentionArguments& arguments) {
  return fa::new_empty(arguments.q, lse_shape(arguments), ScalarType::Float);
}

Tensor new_gradient(const Tensor& tensor) {
  return has_adjacent_channels(tensor) ? fa::empty_like(tensor)
                                       : fa::new_empty(tensor, shape_of(tensor), tensor.scalar_type());
}

void bind_options(Call& call, const AttentionArguments& arguments, Problem& problem) {
  point_at_options(call, arguments, problem);
  bind_masks(call, arguments, problem);
  if (arguments.bind_score_function) arguments.bind_score_function(call, problem);
  Geometry& geometry = problem.geometry;
  order_boundaries(call, geometry.batch, geometry.cu_seqlens_q, geometry.cu_seqlens_k);
}

Tensor widened(const AttentionArguments& arguments, const Tensor& tensor) {
  return tensor.element_size() == 1 ? converted(tensor, out_dtype(arguments)) : tensor;
}

Tensor narrowed(const Tensor& tensor) {
  return tensor.element_size() == 4 ? converted(tensor, ScalarType::BFloat16) : tensor;
}

AttentionArguments narrowed(AttentionArguments arguments) {
  for (Tensor* tensor : {&arguments.q, &arguments.k, &arguments.v}) *tensor = narrowed(*tensor);
  return arguments;
}

void pad_head_sizes(const Call& call, bool widens, Problem& problem) {
  if (widens) problem.kv_dtype = problem.dtype;
  problem.head_dim = call.padded(problem.head_dim, problem.kv_dtype);
  problem.head_dim_v = call.padded(problem.head_dim_v, problem.kv_dtype);
}

void bind_keys(Call& call, const AttentionArguments& arguments, bool widens, Problem& problem) {
  problem.k = call.read(widens ? widened(arguments, arguments.k) : arguments.k, problem.head_dim);
  problem.v = call.read(widens ? widened(arguments, arguments.v) : arguments.v, problem.head_dim_v);
}

}  // namespace fa
