// The ops _activation and _activation_backward.
#include "host/ops/fused/call.h"

namespace fa {
namespace {

using fused::ActivationKind;

ActivationKind kind_named(const std::string& name, bool has_y) {
  if (name == "gelu") return ActivationKind::kGelu;
  if (name == "swiglu" && has_y) return ActivationKind::kSwiGlu;
  FA_REQUIRE((name == "relu" || name == "sqrelu") && !has_y, "kind is '", name,
             "'; it must be swiglu with y, gelu, or relu or sqrelu without y");
  return name == "relu" ? ActivationKind::kRelu : ActivationKind::kSquaredRelu;
}

std::tuple<Tensor, OptionalTensor> activate(const std::string& name, const OptionalTensor& gradient, const Tensor& x,
                                            const OptionalTensor& y) {
  const ActivationKind kind = kind_named(name, y.has_value());
  const Shape shape = shape_of(x);
  require_operand("x", x, shape, "x", x);
  require_operand("y", y, shape, "x", x);
  require_operand("the gradient", gradient, shape, "x", x);
  const auto flat = [](const OptionalTensor& tensor) { return !tensor || tensor->is_contiguous(); };
  const bool one_row = x.numel() <= fused::kMaxExtent && flat(x) && flat(y) && flat(gradient);
  const Extent extent = one_row ? Extent{1, static_cast<int>(x.numel())} : require_rows("x", x);

  const bool gated = kind == ActivationKind::kSwiGlu, promotes = gated && !gradient && dtype_of(y) != x.scalar_type();
  const Tensor out = fa::new_empty(x, shape, promotes ? ScalarType::Float : x.scalar_type());
  const OptionalTensor out_y = new_result(x, shape, gated && gradient ? dtype_of(y) : OptionalType{});
  if (x.numel() > 0) {
    FusedCall call(x, extent);
    call.run(fused::Activation{kind, extent.rows, extent.width, call.read(x), call.read(y), call.read(gradient),
                               call.write(out), call.write(out_y)});
  }
  return {out, out_y};
}

Tensor forward(std::string kind, Tensor x, OptionalTensor y) { return std::get<0>(activate(kind, {}, x, y)); }

std::tuple<Tensor, OptionalTensor> backward(std::string kind, Tensor gradient, Tensor x, OptionalTensor y) {
  return activate(kind, gradient, x, y);
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  // y has x's shape. The result has x's dtype, but is fp32 for a SwiGLU of two different dtypes.
  m.def("_activation(str kind, Tensor x, Tensor? y) -> Tensor");
  // Returns x's gradient, and for SwiGLU y's.
  m.def("_activation_backward(str kind, Tensor gradient, Tensor x, Tensor? y) -> (Tensor, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_activation", TORCH_BOX(&fa::forward));
  m.impl("_activation_backward", TORCH_BOX(&fa::backward));
}
