#include "host/ops/fused/call.h"

#include "host/run/runtime.h"

namespace fa {
namespace {

using fused::kMaxExtent;
using fused::kPack;
using fused::Matrix;

// The stride from one run of `width` elements to the next, if the elements of a run are adjacent and it is constant.
std::optional<int64_t> row_stride_of(const Tensor& tensor, int64_t width) {
  if (tensor.is_contiguous()) return width;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t elements = 1, row_stride = 0;
  for (int64_t dim = tensor.dim(); dim-- > 0; elements *= sizes[dim]) {
    if (sizes[dim] == 1) continue;
    if (elements == width) row_stride = strides[dim];
    if (strides[dim] != (elements < width ? elements : elements / width * row_stride)) return {};
  }
  return row_stride;
}

}  // namespace

Extent require_rows(const char* name, const Tensor& tensor) {
  FA_REQUIRE(tensor.is_cpu() || tensor.is_cuda(), name, " is on ", device_text(tensor), "; it must be on cpu or cuda");
  require_wide_floating(name, tensor);
  const int64_t width = tensor.dim() > 0 ? tensor.size(tensor.dim() - 1) : 0;
  FA_REQUIRE(width > 0 && width <= kMaxExtent && tensor.numel() / width <= kMaxExtent, name, " has shape ",
             text_of(shape_of(tensor)), "; its last dimension must be from 1 to ", kMaxExtent,
             ", and the others may multiply to as much");
  return {static_cast<int>(tensor.numel() / width), static_cast<int>(width)};
}

void require_operand(const char* name, const OptionalTensor& tensor, const Shape& shape, const char* anchor_name,
                     const Tensor& anchor) {
  if (!tensor) return;
  require_same_device(name, *tensor, anchor_name, anchor);
  require_wide_floating(name, *tensor);
  require_shape(name, *tensor, shape);
}

void require_result_dtype(const char* name, const OptionalType& dtype) {
  FA_REQUIRE(!dtype || dtype == ScalarType::Half || dtype == ScalarType::BFloat16 || dtype == ScalarType::Float, name,
             " must be float16, bfloat16 or float32");
}

OptionalTensor new_result(const Tensor& like, const Shape& shape, const OptionalType& dtype) {
  return dtype ? fa::new_empty(like, shape, *dtype) : OptionalTensor{};
}

Tensor copy_of(const Tensor& tensor, const Shape& shape) {
  const Tensor copy = fa::new_empty(tensor, shape, tensor.scalar_type());
  copy_into(copy, tensor);
  return copy;
}

char* FusedCall::address(const Tensor& tensor, bool writable) {
  char* data = static_cast<char*>(call_.in_place(tensor, writable).data);
  if (runtime::emulated()) {
    int64_t last = 0;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
    // Kernels read the whole of a tensor's first and last packs.
    const int64_t bytes = tensor.element_size(), phase = reinterpret_cast<uintptr_t>(data) / bytes % kPack;
    runtime::declare_buffer(data - phase * bytes, round_up<int64_t>(phase + last + 1, kPack) * bytes, false);
  }
  return data;
}

Matrix FusedCall::matrix(const Tensor& tensor, int64_t row_stride, bool writable) {
  const DType dtype = require_floating("an argument", tensor);
  return {address(tensor, writable), row_stride * element_bytes(dtype), dtype};
}

Matrix FusedCall::read(const OptionalTensor& tensor) {
  if (!tensor) return {};
  const auto row_stride = row_stride_of(*tensor, extent_.width);
  return row_stride ? matrix(*tensor, *row_stride, false) : read(copy_of(*tensor, shape_of(*tensor)));
}

Matrix FusedCall::read_in_phase(const OptionalTensor& tensor) {
  const Matrix rows = read(tensor);
  return on_cpu() || rows.in_phase(extent_.rows, extent_.width) ? rows : read(copy_of(*tensor, shape_of(*tensor)));
}

Matrix FusedCall::read_shared_row(const OptionalTensor& tensor) {
  if (!tensor) return {};
  if (!on_cpu() && extent_.width % kPack != 0) return read(copy_of(*tensor, {kPack, extent_.width}));
  Matrix row = read_in_phase(tensor);
  row.row_bytes = 0;
  return row;
}

Matrix FusedCall::read_column(const OptionalTensor& tensor) {
  if (!tensor) return {};
  const auto row_stride = row_stride_of(*tensor, 1);
  return row_stride ? matrix(*tensor, *row_stride, false) : read_column(fa::contiguous(*tensor));
}

Matrix FusedCall::write(const OptionalTensor& tensor) {
  return tensor ? matrix(*tensor, row_stride_of(*tensor, extent_.width).value(), true) : Matrix{};
}

}  // namespace fa
