// The ops _merge and _merge_backward.
#include "host/ops/fused/call.h"

namespace fa {
namespace {

using fused::HeadRows;
using fused::kPack;
using Tensors = std::vector<Tensor>;

Shape lse_shape_for(const Tensor& out) {
  Shape shape = shape_of(out);
  shape.pop_back();
  std::swap(shape.end()[-1], shape.end()[-2]);
  return shape;
}

void require_lse(const char* name, const OptionalTensor& lse, const Tensor& out) {
  require_operand(name, lse, lse_shape_for(out), "outs[0]", out);
  if (lse) require_dtype(name, *lse, ScalarType::Float);
}

Extent validate(const Tensors& outs, const Tensors& lses) {
  FA_REQUIRE(!outs.empty() && outs.size() <= fused::kMaxParts && outs.size() == lses.size(),
             "outs and lses must have the same length, from 1 to ", fused::kMaxParts, ", but have ", outs.size(),
             " and ", lses.size());
  const Shape shape = shape_of(outs[0]);
  FA_REQUIRE(shape.size() == 3 || shape.size() == 4, "outs[0] has shape ", text_of(shape),
             "; it must be (batch, length, heads, size) or (tokens, heads, size)");
  const Extent extent = require_rows("outs[0]", outs[0]);
  for (size_t part = 0; part < outs.size(); ++part) {
    const std::string index = '[' + std::to_string(part) + ']';
    require_operand(("outs" + index).c_str(), outs[part], shape, "outs[0]", outs[0]);
    require_lse(("lses" + index).c_str(), lses[part], outs[0]);
  }
  return extent;
}

HeadRows head_rows(FusedCall& call, const Tensor& tensor, int64_t token_dim, int64_t head_dim, bool writable) {
  const auto bytes = [&](int64_t dim) -> int64_t {
    return dim >= 0 ? tensor.stride(dim) * static_cast<int64_t>(tensor.element_size()) : 0;
  };
  return {call.address(tensor, writable), bytes(std::min(token_dim, head_dim) - 1), bytes(token_dim), bytes(head_dim),
          require_floating("an argument", tensor)};
}

HeadRows lse_rows(FusedCall& call, const Tensor& lse, bool writable) {
  return head_rows(call, lse, lse.dim() - 1, lse.dim() - 2, writable);
}

// Whether each row has the phase that it would have in a contiguous, freshly allocated tensor.
bool in_phase(const Tensor& out) {
  int64_t differences = reinterpret_cast<uintptr_t>(out.const_data_ptr()) / out.element_size(), elements = 1;
  for (int64_t dim = out.dim(); dim-- > 0; elements *= out.size(dim)) {
    if (out.size(dim) > 1) differences |= out.stride(dim) - elements;
  }
  return differences % kPack == 0;
}

HeadRows read_out(FusedCall& call, const Tensor& out) {
  const bool usable = has_adjacent_channels(out) && (call.on_cpu() || in_phase(out));
  return head_rows(call, usable ? out : copy_of(out, shape_of(out)), out.dim() - 3, out.dim() - 2, false);
}

fused::Merge bind_parts(FusedCall& call, Extent extent, const Tensors& outs, const Tensors& lses) {
  const auto size = [&](int from_end) { return Divisor::of(static_cast<int>(outs[0].size(outs[0].dim() - from_end))); };
  fused::Merge merge{extent.rows, extent.width, static_cast<int>(outs.size()), size(3), size(2)};
  for (int part = 0; part < merge.parts; ++part) {
    merge.outs[part] = read_out(call, outs[part]);
    merge.lses[part] = lse_rows(call, lses[part], false);
  }
  return merge;
}

std::tuple<Tensor, Tensor> forward(Tensors outs, Tensors lses, ScalarType dtype) {
  const Extent extent = validate(outs, lses);
  require_result_dtype("dtype", dtype);
  const Tensor out = fa::new_empty(outs[0], shape_of(outs[0]), dtype);
  const Tensor lse = fa::new_empty(outs[0], shape_of(lses[0]), ScalarType::Float);
  if (extent.rows > 0) {
    FusedCall call(out, extent);
    call.run(fused::MergeForward{bind_parts(call, extent, outs, lses), call.write(out), lse_rows(call, lse, true)});
  }
  return {out, lse};
}

Tensors backward(Tensor dout, OptionalTensor dlse, Tensors outs, Tensors lses) {
  const Extent extent = validate(outs, lses);
  require_operand("dout", dout, shape_of(outs[0]), "outs[0]", outs[0]);
  require_lse("dlse", dlse, outs[0]);
  Tensors gradients;
  for (const Tensors* inputs : {&outs, &lses}) {
    for (const Tensor& input : *inputs) gradients.push_back(fa::new_empty(input, shape_of(input), input.scalar_type()));
  }
  if (extent.rows == 0) return gradients;
  FusedCall call(dout, extent);
  fused::MergeBackward merge{bind_parts(call, extent, outs, lses), read_out(call, dout)};
  if (dlse) merge.dlse = lse_rows(call, *dlse, false);
  for (int part = 0; part < merge.parts; ++part) {
    merge.douts[part] = call.write(gradients[part]);
    merge.dlses[part] = lse_rows(call, gradients[merge.parts + part], true);
  }
  call.run(merge);
  return gradients;
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  // Returns (out, lse).
  m.def("_merge(Tensor[] outs, Tensor[] lses, ScalarType dtype) -> (Tensor, Tensor)");
  // Returns the gradients of the outs, and then those of the lses.
  m.def("_merge_backward(Tensor dout, Tensor? dlse, Tensor[] outs, Tensor[] lses) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_merge", TORCH_BOX(&fa::forward));
  m.impl("_merge_backward", TORCH_BOX(&fa::backward));
}
