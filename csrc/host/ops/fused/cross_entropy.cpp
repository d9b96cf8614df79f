// The ops _cross_entropy, _cross_entropy_backward and _cross_entropy_backward_.
#include <cmath>

#include "host/ops/fused/call.h"

namespace fa {
namespace {

struct Settings {
  double smoothing, logit_scale, lse_square_scale;
  int64_t ignore_index, rank, ranks;
};

Extent validate(const Tensor& logits, const Tensor& labels, const char* lse_name, const OptionalTensor& lse,
                const Settings& settings) {
  FA_REQUIRE(logits.dim() == 2, "logits has shape ", text_of(shape_of(logits)), "; it must be (rows, classes)");
  const Extent extent = require_rows("logits", logits);
  require_same_device("labels", labels, "logits", logits);
  require_dtype("labels", labels, ScalarType::Long);
  require_shape("labels", labels, {extent.rows});
  require_operand(lse_name, lse, {extent.rows}, "logits", logits);
  if (lse) require_dtype(lse_name, *lse, ScalarType::Float);
  FA_REQUIRE(settings.smoothing >= 0 && settings.smoothing <= 1, "label_smoothing is ", settings.smoothing,
             "; it must be from 0 to 1");
  FA_REQUIRE(std::isfinite(settings.logit_scale), "logit_scale is ", settings.logit_scale, "; it must be finite");
  FA_REQUIRE(std::isfinite(settings.lse_square_scale), "lse_square_scale is ", settings.lse_square_scale,
             "; it must be finite");
  FA_REQUIRE(settings.rank >= 0 && settings.rank < settings.ranks && settings.ranks <= fused::kMaxExtent, "rank is ",
             settings.rank, " of ", settings.ranks, "; this process must belong to process_group");
  return extent;
}

fused::CrossEntropy bind_logits(FusedCall& call, Extent extent, const Tensor& logits, const Tensor& labels,
                                const Settings& settings) {
  const int64_t classes = settings.ranks * extent.width;
  const fused::CrossEntropy bound{extent.rows,
                                  extent.width,
                                  call.read(logits),
                                  call.read_array<int64_t>(labels),
                                  static_cast<float>(settings.smoothing),
                                  static_cast<float>(settings.logit_scale),
                                  static_cast<float>(settings.lse_square_scale),
                                  settings.ignore_index,
                                  settings.rank * extent.width,
                                  classes,
                                  static_cast<float>(settings.smoothing / classes)};
  // A GPU cannot be asked without waiting for it. There, such a row's loss and gradient are NaN.
  for (int row = 0; call.on_cpu() && row < extent.rows; ++row) {
    const int64_t label = bound.labels[row];
    FA_REQUIRE(label == bound.ignore_index || bound.is_class(label), "labels[", row, "] is ", label,
               "; each label must be a class or ignore_index");
  }
  return bound;
}

std::tuple<Tensor, Tensor, Tensor> forward(Tensor logits, Tensor labels, OptionalTensor known_lse, double smoothing,
                                           double logit_scale, double lse_square_scale, int64_t ignore_index,
                                           int64_t rank, int64_t ranks, bool) {
  const Settings settings{smoothing, logit_scale, lse_square_scale, ignore_index, rank, ranks};
  const Extent extent = validate(logits, labels, "precomputed_lse", known_lse, settings);
  const auto new_floats = [&] { return fa::new_empty(logits, {extent.rows}, ScalarType::Float); };
  const Tensor losses = new_floats(), z_losses = new_floats(), lses = new_floats();
  if (extent.rows > 0) {
    FusedCall call(logits, extent);
    // The given LSE is that of the unscaled logits.
    const float* usable_lse = logit_scale == 1 ? call.read_array<float>(known_lse) : nullptr;
    call.run(fused::CrossEntropyForward{bind_logits(call, extent, logits, labels, settings), usable_lse,
                                        call.write_array<float>(losses), call.write_array<float>(z_losses),
                                        call.write_array<float>(lses)});
  }
  return {losses, z_losses, lses};
}

template <bool kInPlace>
auto backward(Tensor dlosses, Tensor logits, Tensor labels, Tensor lse, double smoothing, double logit_scale,
              double lse_square_scale, int64_t ignore_index, int64_t rank, int64_t ranks) {
  const Settings settings{smoothing, logit_scale, lse_square_scale, ignore_index, rank, ranks};
  const Extent extent = validate(logits, labels, "lse", lse, settings);
  require_operand("dlosses", dlosses, {extent.rows}, "logits", logits);
  FA_REQUIRE(!kInPlace || logits.is_contiguous(), "logits must be contiguous to be overwritten");
  const Tensor dlogits = kInPlace ? logits : fa::new_empty(logits, shape_of(logits), logits.scalar_type());
  if (extent.rows > 0) {
    FusedCall call(logits, extent);
    call.run(fused::CrossEntropyBackward{bind_logits(call, extent, logits, labels, settings),
                                         call.read_array<float>(lse), call.read_column(dlosses), call.write(dlogits)});
  }
  if constexpr (!kInPlace) return dlogits;
}

}  // namespace
}  // namespace fa

#define FA_LOSS_SETTINGS \
  "float smoothing, float logit_scale, float lse_square_scale, int ignore_index, int rank, int ranks"

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  // Returns (losses, z_losses, lse). With several ranks, the LSE is that of this rank's classes, and the losses leave
  // out the terms that have it. Only the derivative reads inplace_backward.
  m.def("_cross_entropy(Tensor logits, Tensor labels, Tensor? precomputed_lse, " FA_LOSS_SETTINGS
        ", bool inplace_backward) -> (Tensor, Tensor, Tensor)");
  // The LSE is that of all ranks' classes. The second form writes the gradient over the logits.
  m.def("_cross_entropy_backward(Tensor dlosses, Tensor logits, Tensor labels, Tensor lse, " FA_LOSS_SETTINGS
        ") -> Tensor");
  m.def("_cross_entropy_backward_(Tensor dlosses, Tensor(a!) logits, Tensor labels, Tensor lse, " FA_LOSS_SETTINGS
        ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_cross_entropy", TORCH_BOX(&fa::forward));
  m.impl("_cross_entropy_backward", TORCH_BOX(&fa::backward<false>));
  m.impl("_cross_entropy_backward_", TORCH_BOX(&fa::backward<true>));
}
