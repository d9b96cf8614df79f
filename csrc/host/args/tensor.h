// Torch's stable tensors, and the checks on one argument that every op makes.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/util/dtype.h"

namespace fa {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

Shape shape_of(const Tensor& tensor);
std::string text_of(const Shape& shape);
std::string dtype_text(const Tensor& tensor);
std::string device_text(const Tensor& tensor);
bool has_adjacent_channels(const Tensor& tensor);

// Each check names the argument, what it was and what is allowed.
DType require_floating(const char* name, const Tensor& tensor);
void require_wide_floating(const char* name, const Tensor& tensor);  // float16, bfloat16 or float32
void require_dtype(const char* name, const Tensor& tensor, ScalarType dtype);
void require_shape(const char* name, const Tensor& tensor, const Shape& shape);
void require_same_device(const char* name, const Tensor& tensor, const char* other_name, const Tensor& other);
// An optional int32 tensor on the device of `other`.
void require_indices(const char* name, const OptionalTensor& tensor, const char* other_name, const Tensor& other,
                     const Shape& shape);
// Refuses an expanded tensor, whose elements share memory.
void require_writable(const char* name, const Tensor& tensor);

// Contiguous, on the device of `like`.
Tensor new_empty(const Tensor& like, const Shape& shape, ScalarType dtype);
Tensor empty_like(const Tensor& tensor);
Tensor contiguous(const Tensor& tensor);
Tensor leading_channels(const Tensor& tensor, int64_t count);
// Shares the memory from the tensor's first element on.
Tensor strided_view(const Tensor& tensor, const Shape& shape, const Shape& strides);
Tensor transposed(const Tensor& tensor, int64_t dim, int64_t other_dim);
Tensor difference(const Tensor& minuend, const Tensor& subtrahend);
void copy_into(const Tensor& destination, const Tensor& source);
void fill(const Tensor& tensor, double value);
// A contiguous copy in host memory. Waits for the device.
Tensor to_host(const Tensor& tensor);

}  // namespace fa
