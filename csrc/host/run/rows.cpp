#include "host/run/rows.h"

#include "host/error.h"
#include "portable/rows.h"

namespace fa {
namespace {

constexpr int64_t kChannelsPerTask = 1 << 15;

int leading_size(const Tensor& tensor) { return tensor.dim() == 4 ? static_cast<int>(tensor.size(0)) : 1; }

template <class Job, int kWidth>
void move_rows_on_cpu(const Job& job, int which) {
  static constexpr int64_t kSpansPerTask = kChannelsPerTask / (2 * kWidth);
  struct Work {
    const Job& job;
    int which;
    int64_t spans;
  } work{job, which, job.template spans<kWidth>(which)};
  const auto run_task = [](void* context, int64_t task) {
    const Work& work = *static_cast<Work*>(context);
    const int64_t end = min_of((task + 1) * kSpansPerTask, work.spans);
    for (int64_t number = task * kSpansPerTask; number < end; ++number)
      work.job.template run<kWidth>(work.which, number);
  };
  Call::threads().run(ceil_div(work.spans, kSpansPerTask), run_task, &work);
}

template <class Job, int kWidth>
void move_rows_by([[maybe_unused]] Call& call, const Job& job) {
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!call.on_cpu()) return portable::move_rows<Job, kWidth>(job, call.launch());
#endif
  for (int which = 0; which < Job::kMoves; ++which) move_rows_on_cpu<Job, kWidth>(job, which);
}

}  // namespace

void validate_rotary_tables(const char* cos_name, const Tensor& cos, const char* sin_name, const Tensor& sin,
                            const char* x_name, const Tensor& x) {
  require_same_device(cos_name, cos, x_name, x);
  require_same_device(sin_name, sin, x_name, x);
  if (cos.element_size() == 1) {
    require_dtype(cos_name, cos, x.scalar_type());  // FlashAttention-3 gives FP8 queries tables of their own dtype.
    require_floating(cos_name, cos);
  } else {
    require_wide_floating(cos_name, cos);
  }
  require_dtype(sin_name, sin, cos.scalar_type());
  const int64_t most_pairs = x.size(x.dim() - 1) / 2;
  FA_REQUIRE(cos.dim() == 2 && cos.size(1) <= most_pairs, cos_name, " has shape ", text_of(shape_of(cos)),
             "; it must be (positions, rotary dimension / 2), where the head size of ", x_name, " allows at most ",
             most_pairs);
  require_shape(sin_name, sin, shape_of(cos));
}

void require_movable(const char* name, const Tensor& tensor) {
  const int64_t rank = tensor.dim();
  const int64_t tokens = (rank == 4 ? tensor.size(0) : 1) * tensor.size(rank - 3);
  FA_REQUIRE(tensor.numel() == 0 || (tokens <= INT32_MAX && tensor.numel() / tokens <= kMaxLength), name, " has shape ",
             text_of(shape_of(tensor)), "; the limits are ", INT32_MAX, " tokens of ", kMaxLength, " elements each");
}

Rotary bind_rotary(Call& call, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return {call.read_array<void>(cos),
          call.read_array<void>(sin),
          require_floating("cos", cos),
          cos.size(0),
          static_cast<int>(cos.size(1)),
          interleaved,
          false};
}

RowMove bind_move(Call& call, const Tensor& from, const Tensor& to, const Rotary& rotary) {
  if (from.numel() == 0) return {};
  const auto size = [&](int from_end) { return static_cast<int>(from.size(from.dim() - from_end)); };
  return {call.in_place(from, false),
          call.in_place(to, true),
          require_floating("the source", from),
          require_floating("the destination", to),
          leading_size(from),
          size(3),
          size(2),
          size(1),
          rotary};
}

Tensor with_adjacent_channels(const Tensor& tensor) {
  return has_adjacent_channels(tensor) ? tensor : fa::contiguous(tensor);
}

template <class Job>
void move_rows(Call& call, const Job& job) {
  job.wide() ? move_rows_by<Job, kWideSpan>(call, job) : move_rows_by<Job, 1>(call, job);
}

template void move_rows(Call&, const Rotation&);
template void move_rows(Call&, const Append&);

}  // namespace fa
