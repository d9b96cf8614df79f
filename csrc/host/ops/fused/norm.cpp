// The ops _norm and _norm_backward.
#include <cmath>

#include "host/ops/fused/call.h"

namespace fa {
namespace {

// The arguments of both passes.
struct Shared {
  Tensor weight;
  OptionalTensor bias, weight1, bias1, rowscale, seed;
  double dropout_p;
  bool zero_centered_weight, rms;

  Extent validate(const char* name, const Tensor& x) const {
    const Extent extent = require_rows(name, x);
    const Shape row{extent.width};
    require_operand("weight", weight, row, name, x);
    require_operand("bias", bias, row, name, x);
    require_operand("weight1", weight1, row, name, x);
    require_operand("bias1", bias1, row, name, x);
    FA_REQUIRE(weight1 || !bias1, "bias1 needs weight1");
    if (rowscale) {
      require_operand("rowscale", rowscale, shape_of(*rowscale), name, x);
      FA_REQUIRE(rowscale->numel() == extent.rows, "rowscale has shape ", text_of(shape_of(*rowscale)),
                 "; it must have one element for each of the ", extent.rows, " rows of ", name);
    }
    FA_REQUIRE(dropout_p >= 0 && dropout_p <= 1, "dropout_p is ", dropout_p, "; it must be from 0 to 1");
    FA_REQUIRE(seed.has_value() == (dropout_p > 0), "seed must be given exactly when dropout_p is positive");
    if (seed) {
      require_same_device("seed", *seed, name, x);
      require_dtype("seed", *seed, ScalarType::Long);
      require_shape("seed", *seed, {});
    }
    return extent;
  }

  fused::Norm bind(FusedCall& call, Extent extent, const fused::Matrix& total, const void* statistics) const {
    const fused::NormDropout dropout{call.read_array<int64_t>(seed),
                                     static_cast<uint32_t>(std::min(dropout_p * 0x1p32, 0x1p32 - 1)),
                                     dropout_p < 1 ? static_cast<float>(1 / (1 - dropout_p)) : 0.f};
    return {extent.rows,
            extent.width,
            1.f / extent.width,
            rms,
            zero_centered_weight ? 1.f : 0.f,
            {call.read_shared_row(weight), call.read_shared_row(weight1)},
            call.read_column(rowscale),
            dropout,
            total,
            static_cast<fused::RowStatistics*>(const_cast<void*>(statistics))};
  }
};

OptionalType only_if(bool condition, const OptionalType& dtype) { return condition ? dtype : OptionalType{}; }

auto forward(Tensor x, OptionalTensor x1, OptionalTensor residual, Tensor weight, OptionalTensor bias,
             OptionalTensor weight1, OptionalTensor bias1, OptionalTensor rowscale, OptionalTensor seed,
             double dropout_p, bool zero_centered_weight, bool rms, double eps, ScalarType out_dtype,
             OptionalType total_dtype, bool keep_masks) {
  const Shared shared{weight, bias, weight1, bias1, rowscale, seed, dropout_p, zero_centered_weight, rms};
  const Extent extent = shared.validate("x", x);
  const Shape shape = shape_of(x);
  require_operand("x1", x1, shape, "x", x);
  require_operand("residual", residual, shape, "x", x);
  FA_REQUIRE(eps >= 0 && std::isfinite(eps), "eps is ", eps, "; it must be finite and not negative");
  require_result_dtype("out_dtype", out_dtype);
  require_result_dtype("the dtype of the residual stream", total_dtype);

  const auto result = [&](bool wanted, const OptionalType& dtype) {
    return new_result(x, shape, only_if(wanted, dtype));
  };
  const OptionalTensor out = result(true, out_dtype), out1 = result(weight1.has_value(), out_dtype);
  const OptionalTensor total = result(true, total_dtype);
  const OptionalTensor mask = result(keep_masks && seed, ScalarType::Bool),
                       mask1 = result(mask && x1, ScalarType::Bool);
  const Tensor statistics = fa::new_empty(x, {extent.rows, 2}, ScalarType::Float);
  if (extent.rows > 0) {
    FusedCall call(x, extent);
    call.run(fused::NormForward{shared.bind(call, extent, call.write(total), call.write_array<float>(statistics)),
                                static_cast<float>(eps),
                                {call.read_in_phase(x), call.read_in_phase(x1)},
                                call.read_in_phase(residual),
                                {call.read_shared_row(bias), call.read_shared_row(bias1)},
                                {call.write(out), call.write(out1)},
                                {call.write_array<uint8_t>(mask), call.write_array<uint8_t>(mask1)}});
  }
  return std::tuple(*out, out1, total, statistics, mask, mask1);
}

auto backward(Tensor dout, OptionalTensor dout1, OptionalTensor dtotal, Tensor total, Tensor statistics, Tensor weight,
              OptionalTensor bias, OptionalTensor weight1, OptionalTensor bias1, OptionalTensor rowscale,
              OptionalTensor seed, double dropout_p, bool zero_centered_weight, bool rms, ScalarType x_dtype,
              OptionalType x1_dtype, OptionalType residual_dtype, bool parameters) {
  const Shared shared{weight, bias, weight1, bias1, rowscale, seed, dropout_p, zero_centered_weight, rms};
  const Extent extent = shared.validate("total", total);
  const Shape shape = shape_of(total);
  require_operand("dout", dout, shape, "total", total);
  require_operand("dout1", dout1, shape, "total", total);
  require_operand("dtotal", dtotal, shape, "total", total);
  require_operand("statistics", statistics, {extent.rows, 2}, "total", total);
  require_dtype("statistics", statistics, ScalarType::Float);
  FA_REQUIRE(dout1.has_value() == weight1.has_value(), "dout1 and weight1 must be given together");
  require_result_dtype("x_dtype", x_dtype);
  require_result_dtype("x1_dtype", x1_dtype);
  require_result_dtype("residual_dtype", residual_dtype);

  const auto for_input = [&](const OptionalType& dtype) { return new_result(total, shape, dtype); };
  const auto for_parameter = [&](const OptionalTensor& parameter) {
    const OptionalTensor gradient = new_result(total, {extent.width}, only_if(parameters, dtype_of(parameter)));
    if (gradient && extent.rows == 0) fill(*gradient, 0);
    return gradient;
  };
  const OptionalTensor dx = for_input(x_dtype), dx1 = for_input(x1_dtype), dresidual = for_input(residual_dtype);
  const OptionalTensor dweight = for_parameter(weight), dbias = for_parameter(bias);
  const OptionalTensor dweight1 = for_parameter(weight1), dbias1 = for_parameter(bias1);
  if (extent.rows > 0) {
    FusedCall call(total, extent);
    call.run(
        fused::NormBackward{shared.bind(call, extent, call.read_in_phase(total), call.read_array<float>(statistics)),
                            {call.read_in_phase(dout), call.read_in_phase(dout1)},
                            call.read_in_phase(dtotal),
                            {call.write(dx), call.write(dx1)},
                            call.write(dresidual),
                            {call.write(dweight), call.write(dbias), call.write(dweight1), call.write(dbias1)}});
  }
  return std::tuple(*dx, dx1, dresidual, dweight, dbias, dweight1, dbias1);
}

}  // namespace
}  // namespace fa

#define FA_NORM_ARGUMENTS                                                                                          \
  "Tensor weight, Tensor? bias, Tensor? weight1, Tensor? bias1, Tensor? rowscale, Tensor? seed, float dropout_p, " \
  "bool zero_centered_weight, bool rms"

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  // Returns (out, out1, total, statistics, mask, mask1), in core/fused/norm.h's words.
  m.def("_norm(Tensor x, Tensor? x1, Tensor? residual, " FA_NORM_ARGUMENTS
        ", float eps, ScalarType out_dtype, ScalarType? total_dtype, bool keep_masks) -> "
        "(Tensor, Tensor?, Tensor?, Tensor, Tensor?, Tensor?)");
  // Returns the gradients of x, x1 and residual, where there is a dtype for them, and with `parameters` those of
  // weight, bias, weight1 and bias1.
  m.def("_norm_backward(Tensor dout, Tensor? dout1, Tensor? dtotal, Tensor total, Tensor statistics, " FA_NORM_ARGUMENTS
        ", ScalarType x_dtype, ScalarType? x1_dtype, ScalarType? residual_dtype, bool parameters) -> "
        "(Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_norm", TORCH_BOX(&fa::forward));
  m.impl("_norm_backward", TORCH_BOX(&fa::backward));
}
