// One op call on one device: it turns tensors into the pointers that kernels take, and owns every temporary.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "cpu/cpu.h"
#include "host/args/tensor.h"
#include "host/plan/kernel_table.h"

namespace fa {

// While this is set on a thread, its ops validate and allocate, and compute nothing.
bool& checks_only();

class Call final : public Workspace {
 public:
  // Runs on the device of `anchor`, and on that device's current stream. Persistent kernels leave `sm_margin`
  // multiprocessors free.
  explicit Call(const Tensor& anchor, int64_t sm_margin = 0);
  Call(const Call&) = delete;
  ~Call();

  Arch arch() const { return arch_; }
  bool on_cpu() const { return arch_ == Arch::kCpu; }
  const Launch& launch() const { return launch_; }
  bool leaves_multiprocessors() const { return launch_.sm_margin > 0; }
  static cpu::Threads threads();

  // The head size that kernels see: a GPU's is rounded up to whole 16-byte pieces of `dtype`, and to 8.
  int padded(int head_dim, DType dtype) const;

  // (batch, row, head, channel) or (row, head, channel) tensors, as `width` channels. One that a kernel cannot use in
  // place goes through a copy; finish() moves written copies back.
  Strided read(const Tensor& tensor, int width);
  Strided write(const Tensor& tensor, int width);
  bool usable_in_place(const Tensor& tensor, int width) const;
  // The tensor as it is, for kernels that take any alignment. Its channels must be adjacent.
  Strided in_place(const Tensor& tensor, bool writable);

  // (batch, head, row) or (head, row) floats. Written ones must be contiguous.
  RowValues read_rows(const Tensor& tensor);
  RowValues write_rows(const Tensor& tensor);
  // A scalar, (head) or (batch, head), of any floating dtype.
  HeadValues read_heads(const OptionalTensor& tensor);

  // The elements in contiguous order, or null.
  template <class Element>
  const Element* read_array(const OptionalTensor& tensor) {
    return tensor ? static_cast<const Element*>(hold(fa::contiguous(*tensor), false)) : nullptr;
  }

  // The first element, of a tensor that now lives as long as the call.
  void* hold(const Tensor& tensor, bool writable);
  void* allocate(size_t bytes) override;
  void finish();

 private:
  struct Staged {
    Tensor destination, copy;
  };

  Tensor new_staging(const Tensor& tensor, int width) const;

  Tensor anchor_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Arch arch_ = Arch::kCpu;
  Launch launch_{};
  std::vector<Tensor> held_;
  std::vector<Staged> staged_;
};

}  // namespace fa
