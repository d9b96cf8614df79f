#include "host/run/call.h"

#include <cstdlib>
#include <string_view>

#include "host/error.h"
#include "host/run/runtime.h"

namespace fa {
namespace {

constexpr int kGpuAlignment = 16;
// A tile of up to 256 rows must lie within the 32-bit offsets of one AMD buffer descriptor.
constexpr int64_t kAmdRowStrideLimit = int64_t{1} << 23;

Arch arch_to_use(const runtime::Card& card) {
  FA_REQUIRE(card.arch, unsupported_card_message(card.name));
  const char* forced = std::getenv("FLASH_ATTN_BACKEND");
  const std::string_view backend = forced ? forced : "";
  if (backend.empty() || backend == "reference") return *card.arch;
  for (Arch arch : {Arch::kSm80, Arch::kSm86, Arch::kSm89}) {
    if (!is_amd(*card.arch) && backend == name_of(arch)) return arch;
  }
  fail("FLASH_ATTN_BACKEND is '", backend, "' on ", card.name,
       "; it must be unset or reference, or sm80, sm86 or sm89 on an NVIDIA card");
}

// A tensor's sizes and strides, read once: each query of the tensor itself is a call into torch.
class Layout {
 public:
  explicit Layout(const Tensor& tensor) : sizes_(tensor.sizes()), strides_(tensor.strides()) {}

  int64_t channels() const { return sizes_.back(); }
  // Counting dimensions from the end. One of a single element may have any stride; kernels get 0 for it.
  int64_t stride(size_t from_end) const {
    const size_t rank = sizes_.size();
    return from_end <= rank && sizes_[rank - from_end] > 1 ? strides_[rank - from_end] : 0;
  }

 private:
  torch::headeronly::IntHeaderOnlyArrayRef sizes_, strides_;
};

RowValues row_values(void* data, const Tensor& tensor) {
  const Layout layout(tensor);
  return {static_cast<float*>(data), layout.stride(3), layout.stride(2)};
}

}  // namespace

bool& checks_only() {
  thread_local bool on = false;
  return on;
}

Call::Call(const Tensor& anchor, int64_t sm_margin) : anchor_(anchor) {
  launch_.workspace = this;
  if (anchor.is_cpu() && !runtime::emulated()) return;
  if (anchor.is_cuda()) {
    launch_.device = anchor.get_device_index();
    if (!runtime::has_context_on(launch_.device)) guard_.emplace(launch_.device);
  }
  const runtime::Card& card = runtime::use_device(launch_.device);
  arch_ = arch_to_use(card);
  launch_.stream = runtime::current_stream(launch_.device);
  FA_REQUIRE(sm_margin < card.multiprocessors, "sm_margin is ", sm_margin, "; it must be less than the card's ",
             card.multiprocessors, " multiprocessors");
  launch_.sm_margin = static_cast<int>(sm_margin);
  launch_.multiprocessors = card.multiprocessors - launch_.sm_margin;
  launch_.l2_bytes = card.l2_bytes;
  held_.reserve(16);
}

Call::~Call() { runtime::forget_buffers(); }

cpu::Threads Call::threads() {
  uint32_t count = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&count));
  const auto run = [](int64_t tasks, void (*task)(void*, int64_t), void* context) {
    struct Job {
      void (*task)(void*, int64_t);
      void* context;
    } job{task, context};
    const auto run_range = [](int64_t begin, int64_t end, void* opaque) {
      const Job& job = *static_cast<Job*>(opaque);
      for (int64_t index = begin; index < end; ++index) job.task(job.context, index);
    };
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, tasks, 1, run_range, &job));
  };
  return {static_cast<int>(count), run};
}

int Call::padded(int head_dim, DType dtype) const {
  return on_cpu() ? head_dim : round_up(head_dim, kGpuAlignment / min_of(element_bytes(dtype), 2));
}

bool Call::usable_in_place(const Tensor& tensor, int width) const {
  const Layout layout(tensor);
  if (layout.channels() != width || (width > 1 && layout.stride(1) != 1)) return false;
  if (on_cpu()) return true;
  const int64_t bytes = static_cast<int64_t>(tensor.element_size());
  const uint64_t address_bits = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) |
                                (layout.stride(4) | layout.stride(3) | layout.stride(2)) * bytes;
  return address_bits % kGpuAlignment == 0 && (!is_amd(arch_) || layout.stride(3) * bytes < kAmdRowStrideLimit);
}

// Head-major, so that the row stride is small however many heads there are.
Tensor Call::new_staging(const Tensor& tensor, int width) const {
  Shape shape = shape_of(tensor);
  shape.back() = width;
  const size_t heads = shape.size() - 2;
  std::swap(shape[heads], shape[heads - 1]);
  return transposed(fa::new_empty(tensor, shape, tensor.scalar_type()), heads, heads - 1);
}

Strided Call::read(const Tensor& tensor, int width) {
  if (usable_in_place(tensor, width)) return in_place(tensor, false);
  const Tensor copy = new_staging(tensor, width);
  const int64_t channels = tensor.size(tensor.dim() - 1);
  if (channels != width) fill(copy, 0);
  copy_into(leading_channels(copy, channels), tensor);
  return in_place(copy, false);
}

Strided Call::write(const Tensor& tensor, int width) {
  if (usable_in_place(tensor, width)) return in_place(tensor, true);
  staged_.push_back({tensor, new_staging(tensor, width)});
  return in_place(staged_.back().copy, true);
}

Strided Call::in_place(const Tensor& tensor, bool writable) {
  const Layout layout(tensor);
  return {hold(tensor, writable), layout.stride(4), layout.stride(3), layout.stride(2)};
}

RowValues Call::read_rows(const Tensor& tensor) {
  const Tensor rows = Layout(tensor).stride(1) == 1 ? tensor : fa::contiguous(tensor);
  return row_values(hold(rows, false), rows);
}

RowValues Call::write_rows(const Tensor& tensor) { return row_values(hold(tensor, true), tensor); }

HeadValues Call::read_heads(const OptionalTensor& tensor) {
  if (!tensor) return {};
  Tensor values = *tensor;
  if (values.scalar_type() != ScalarType::Float) {
    values = fa::new_empty(*tensor, shape_of(*tensor), ScalarType::Float);
    copy_into(values, *tensor);
  }
  const Layout layout(values);
  return {static_cast<const float*>(hold(values, false)), layout.stride(2), layout.stride(1)};
}

void* Call::allocate(size_t bytes) {
  // As floats, so that torch's deterministic mode fills it with NaN.
  return hold(fa::new_empty(anchor_, {static_cast<int64_t>(ceil_div(bytes, sizeof(float)))}, ScalarType::Float), true);
}

void* Call::hold(const Tensor& tensor, bool writable) {
  held_.push_back(tensor);
  void* data = writable ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  if (runtime::emulated() && tensor.numel() > 0) {
    int64_t span = 1;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
    runtime::declare_buffer(data, span * tensor.element_size(), writable);
  }
  return data;
}

void Call::finish() {
  for (const Staged& staged : staged_) {
    copy_into(staged.destination, leading_channels(staged.copy, staged.destination.size(staged.copy.dim() - 1)));
  }
  staged_.clear();
}

}  // namespace fa
