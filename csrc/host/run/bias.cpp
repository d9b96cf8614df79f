#include "host/run/bias.h"

#include "host/args/masks.h"
#include "portable/bias_passes.h"

namespace fa {
namespace {

template <class Job>
void run_items([[maybe_unused]] Call& call, Job job) {
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!call.on_cpu()) return portable::run_items(job, call.launch());
#endif
  constexpr int64_t kItemsInATask = 1024;
  const auto task = [](void* context, int64_t index) {
    const Job& job = *static_cast<Job*>(context);
    const int64_t end = min_of((index + 1) * kItemsInATask, job.count());
    for (int64_t item = index * kItemsInATask; item < end; ++item) job.run(item);
  };
  Call::threads().run(ceil_div(job.count(), kItemsInATask), task, &job);
}

}  // namespace

BiasGradients::BiasGradients(Call& call, const OptionalTensor& dmask, const OptionalTensor& dslopes, Problem& problem)
    : call_(call), dmask_(dmask), dslopes_(dslopes) {
  if (dmask) problem.bias_gradient.data = mask_result_ = call.in_place(*dmask, true).data;
  if (dslopes) problem.slope_gradient.data = slopes_result_ = call.in_place(*dslopes, true).data;
}

void* BiasGradients::zeros(int64_t bytes) {
  const Tensor words = fa::new_empty(dmask_ ? *dmask_ : *dslopes_, {ceil_div<int64_t>(bytes, 4)}, ScalarType::Int);
  fill(words, 0);
  return call_.in_place(words, true).data;
}

void BiasGradients::start(Problem& problem, const Gradients& gradients) {
  if (!dmask_ && !dslopes_) return;
  const Geometry& geometry = problem.geometry;
  // The CPU's gradients are always repeatable.
  const SumType shared = gradients.deterministic || call_.on_cpu() ? SumType::kFixed : SumType::kFp32;
  const int64_t sum_bytes = shared == SumType::kFixed ? sizeof(int64_t) : sizeof(float);
  GradientSums &bias = problem.bias_gradient, &slopes = problem.slope_gradient;
  // How many rows of scores add to one element.
  const auto rows_of = [&](const GradientSums& sums) {
    return 1.f * (sums.batch_stride ? 1 : geometry.batch) * (sums.head_stride ? 1 : problem.heads) *
           (sums.query_stride ? 1 : geometry.rows_q);
  };
  if (dmask_) {
    const auto stride = [&](int from_end) { return broadcast_stride(*dmask_, from_end); };
    bias = {
        mask_result_, nullptr, stride(4), stride(3), static_cast<uint32_t>(stride(2)), static_cast<uint32_t>(stride(1)),
        shared};
    const ScalarType dtype = dmask_->scalar_type();
    if (rows_of(bias) == 1.f && (bias.key_stride || geometry.rows_k == 1)) {
      bias.type = dtype == ScalarType::Float  ? SumType::kFp32
                  : dtype == ScalarType::Half ? SumType::kFp16
                                              : SumType::kBf16;
    }
    if (bias.type == SumType::kFixed) {
      bias.data = zeros(dmask_->numel() * sum_bytes);
    } else if (bias.type == SumType::kFp32 && dtype != ScalarType::Float) {
      wide_dmask_ = fa::new_empty(*dmask_, shape_of(*dmask_), ScalarType::Float);
      fill(*wide_dmask_, 0);
      bias.data = call_.in_place(*wide_dmask_, true).data;
    } else {
      fill(*dmask_, 0);
    }
  }
  if (dslopes_) {
    const auto stride = [&](int from_end) { return broadcast_stride(*dslopes_, from_end) * kSlopeSums; };
    slopes = {zeros(dslopes_->numel() * kSlopeSums * sum_bytes), nullptr, stride(2), stride(1), 0, 0, shared};
  }
  if (bias.type != SumType::kFixed && slopes.type != SumType::kFixed) return;
  auto* state = static_cast<FixedPointState*>(zeros(sizeof(FixedPointState)));
  bias.fixed = &state->bias;
  slopes.fixed = &state->slopes;
  run_items(call_, MeasureInputs{problem, gradients.dout, gradients.dlse, state});
  run_items(call_, ChooseUnits{state, 2 * problem.head_dim_v * problem.dropout.keep_scale, rows_of(bias),
                               rows_of(slopes) * max_of(geometry.rows_q, geometry.rows_k)});
}

void BiasGradients::finish(const Problem& problem) {
  if (wide_dmask_) copy_into(*dmask_, *wide_dmask_);
  if (problem.bias_gradient.type == SumType::kFixed) {
    const DType dtype = require_floating("dmask", *dmask_);
    run_items(call_, RoundSums{problem.bias_gradient, mask_result_, dtype, dmask_->numel(), 1});
  }
  if (dslopes_) {
    run_items(call_, RoundSums{problem.slope_gradient, slopes_result_, DType::kFp32, dslopes_->numel(), kSlopeSums});
  }
}

void repair_swamped_rows(Call& call, const Tensor& dout, Problem& problem, Gradients& gradients) {
  // fp16 has no number that large.
  if (!problem.mask.additive() || problem.mask.type == MaskType::kFp16) return;
  const Geometry& geometry = problem.geometry;
  // In dout's own layout the copy is a plain one, which takes a third of the time.
  Tensor copy = fa::empty_like(dout);
  if (!call.usable_in_place(copy, problem.head_dim_v)) {
    const Shape shape{geometry.batch, problem.heads, geometry.rows_q, problem.head_dim_v};
    copy = transposed(fa::new_empty(dout, shape, dout.scalar_type()), 1, 2);
    fill(copy, 0);
  }
  copy_into(leading_channels(copy, dout.size(3)), dout);
  const int64_t rows = int64_t{problem.heads} * geometry.rows_q;
  const auto new_rows = [&] {
    return RowValues{static_cast<float*>(call.allocate(geometry.batch * rows * sizeof(float))), rows, geometry.rows_q};
  };
  const RepairSwampedRows job{problem, gradients.dlse, call.in_place(copy, true), new_rows(),
                              gradients.dlse.data ? new_rows() : RowValues{}};
  run_items(call, job);
  problem.lse = job.new_lse;
  gradients.dout = job.new_dout;
  gradients.dlse = job.new_dlse;
}

}  // namespace fa
