// From validated arguments to result tensors and to the pointers of a Problem.
#include "host/args/arguments.h"
#include "host/run/call.h"
#include "host/run/sequences.h"

namespace fa {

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

void bind_options(Call& call, const AttentionArguments& arguments, Problem& problem) {
  Geometry& geometry = problem.geometry;
  geometry.cu_seqlens_q = call.read_array<int32_t>(arguments.cu_seqlens_q);
  geometry.cu_seqlens_k = call.read_array<int32_t>(arguments.cu_seqlens_k);
  geometry.seqused_k = call.read_array<int32_t>(arguments.seqused_k);
  geometry.leftpad_k = call.read_array<int32_t>(arguments.leftpad_k);
  geometry.cache_batch_idx = call.read_array<int32_t>(arguments.cache_batch_idx);
  geometry.block_table = call.read_array<int32_t>(arguments.block_table);
  // An empty table has no address, and would pass for an absent one. It addresses no keys.
  if (arguments.block_table && !geometry.block_table) geometry.cu_seqlens_k = nullptr;
  order_boundaries(call, geometry.batch, geometry.cu_seqlens_q, geometry.cu_seqlens_k);
  problem.alibi_slopes = call.read_heads(arguments.alibi_slopes);
  problem.sink = call.read_heads(arguments.sink);
  problem.q_descale = call.read_heads(arguments.q_descale);
  problem.k_descale = call.read_heads(arguments.k_descale);
  problem.v_descale = call.read_heads(arguments.v_descale);
  if (arguments.dropout_p > 0) problem.dropout.rng_state = call.read_array<int64_t>(arguments.rng_state);
}

Tensor widened(const AttentionArguments& arguments, const Tensor& tensor) {
  if (tensor.element_size() > 1) return tensor;
  const Tensor copy = fa::new_empty(tensor, shape_of(tensor), out_dtype(arguments));
  copy_into(copy, tensor);
  return copy;
}

void bind_keys(Call& call, const AttentionArguments& arguments, bool widens, Problem& problem) {
  if (widens) problem.kv_dtype = problem.dtype;
  problem.head_dim = call.padded(problem.head_dim, problem.kv_dtype);
  problem.head_dim_v = call.padded(problem.head_dim_v, problem.kv_dtype);
  problem.k = call.read(widens ? widened(arguments, arguments.k) : arguments.k, problem.head_dim);
  problem.v = call.read(widens ? widened(arguments, arguments.v) : arguments.v, problem.head_dim_v);
}

}  // namespace fa
