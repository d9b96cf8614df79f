// One call of a fused op, which sees each tensor as rows of its last dimension.
#pragma once

#include <torch/csrc/stable/library.h>

#include "cpu/fused/fused.h"
#include "host/error.h"
#include "host/run/call.h"
#include "portable/fused/fused.h"

namespace fa {

using OptionalType = std::optional<ScalarType>;

struct Extent {
  int rows, width;
};

// Checks the tensor that sets a call's device and shape. Its last dimension is the width.
Extent require_rows(const char* name, const Tensor& tensor);
// Checks a floating-point argument, if it is given, against that tensor.
void require_operand(const char* name, const OptionalTensor& tensor, const Shape& shape, const char* anchor_name,
                     const Tensor& anchor);
void require_result_dtype(const char* name, const OptionalType& dtype);

// A contiguous result, if there is a dtype for it.
OptionalTensor new_result(const Tensor& like, const Shape& shape, const OptionalType& dtype);
inline OptionalType dtype_of(const OptionalTensor& tensor) { return tensor ? tensor->scalar_type() : OptionalType{}; }

class FusedCall {
 public:
  FusedCall(const Tensor& anchor, Extent extent) : call_(anchor), extent_(extent) {}

  bool on_cpu() const { return call_.on_cpu(); }

  // These take an absent tensor too. One whose rows are unevenly spaced, or whose columns are not adjacent, is copied.
  fused::Matrix read(const OptionalTensor& tensor);
  // On a GPU, so is one that is not in_phase().
  fused::Matrix read_in_phase(const OptionalTensor& tensor);
  // One row, such as a weight, that serves every row. On a GPU, it is repeated in each phase that they have.
  fused::Matrix read_shared_row(const OptionalTensor& tensor);
  // One element for each row.
  fused::Matrix read_column(const OptionalTensor& tensor);
  fused::Matrix write(const OptionalTensor& tensor);

  // The tensor's own memory, whatever its strides.
  char* address(const Tensor& tensor, bool writable);
  template <class Element>
  const Element* read_array(const OptionalTensor& tensor) {
    return call_.read_array<Element>(tensor);
  }
  template <class Element>
  Element* write_array(const OptionalTensor& tensor) {
    return tensor ? reinterpret_cast<Element*>(address(*tensor, true)) : nullptr;
  }

  template <class Arguments>
  void run(const Arguments& arguments) {
    if (on_cpu()) return cpu::run(arguments, Call::threads());
#if defined(FA_CUDA) || defined(FA_HIP)
    portable::run(arguments, call_.launch());
#endif
  }

 private:
  fused::Matrix matrix(const Tensor& tensor, int64_t row_stride, bool writable);

  Call call_;
  Extent extent_;
};

// A fresh, contiguous tensor of this shape, to which `tensor` is broadcast.
Tensor copy_of(const Tensor& tensor, const Shape& shape);

}  // namespace fa
