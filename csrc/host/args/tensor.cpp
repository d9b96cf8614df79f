#include "host/args/tensor.h"

#include <torch/csrc/stable/ops.h>

#include "host/error.h"

namespace fa {
namespace {

std::string text_of(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Half:
      return "float16";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Byte:
      return "uint8";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    default:
      std::string name = torch::headeronly::toString(dtype);
      name[0] = static_cast<char>(std::tolower(name[0]));
      return name;
  }
}

// Python turns these words into torch.OutOfMemoryError, and tools that search for a batch size look for them.
[[noreturn]] void out_of_memory(const Tensor& like, const Shape& shape, ScalarType dtype) {
  fail(like.is_cuda() ? "CUDA " : "", "out of memory. Tried to allocate a ", text_of(dtype), " tensor of shape ",
       fa::text_of(shape));
}

// The stable ABI does not say why a call failed. One that only makes a tensor like this one has run out of memory.
template <class Make>
Tensor allocate_like(const Tensor& tensor, Make make) try {
  return make();
} catch (const std::runtime_error&) {
  out_of_memory(tensor, shape_of(tensor), tensor.scalar_type());
}

Tensor empty_strided(const Tensor& like, const Shape& shape, const int64_t* strides, ScalarType dtype) {
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status =
      aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(), strides,
                               torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype)), device_type,
                               like.get_device_index(), &handle);
  if (status != AOTI_TORCH_SUCCESS) out_of_memory(like, shape, dtype);
  return Tensor(handle);
}

// Whether its dimensions, in some order, are contiguous.
bool fills_its_memory(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t elements = tensor.numel();
  int64_t covered = 1;
  for (size_t round = 0; round < sizes.size() && covered < elements; ++round) {
    for (size_t dim = 0; dim < sizes.size(); ++dim) covered *= strides[dim] == covered ? sizes[dim] : 1;
  }
  return covered == elements;
}

}  // namespace

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

std::string text_of(const Shape& shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

std::string dtype_text(const Tensor& tensor) { return text_of(tensor.scalar_type()); }

std::string device_text(const Tensor& tensor) {
  if (tensor.is_cpu()) return "cpu";
  if (tensor.is_cuda()) return join("cuda:", tensor.get_device_index());
  return "a device other than cpu or cuda";
}

bool has_adjacent_channels(const Tensor& tensor) {
  return tensor.size(tensor.dim() - 1) <= 1 || tensor.stride(tensor.dim() - 1) == 1 || tensor.numel() == 0;
}

DType require_floating(const char* name, const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half:
      return DType::kFp16;
    case ScalarType::BFloat16:
      return DType::kBf16;
    case ScalarType::Float:
      return DType::kFp32;
    case ScalarType::Float8_e4m3fn:
      return DType::kE4m3;
    case ScalarType::Float8_e4m3fnuz:
      return DType::kE4m3Fnuz;
    default:
      fail(name, " has dtype ", dtype_text(tensor),
           "; it must be float16 or bfloat16, float8_e4m3fn or float8_e4m3fnuz, or float32 on the CPU");
  }
}

void require_wide_floating(const char* name, const Tensor& tensor) {
  const ScalarType dtype = tensor.scalar_type();
  FA_REQUIRE(dtype == ScalarType::Float || dtype == ScalarType::Half || dtype == ScalarType::BFloat16, name,
             " has dtype ", dtype_text(tensor), "; it must be float16, bfloat16 or float32");
}

void require_dtype(const char* name, const Tensor& tensor, ScalarType dtype) {
  FA_REQUIRE(tensor.scalar_type() == dtype, name, " has dtype ", dtype_text(tensor), "; it must be ", text_of(dtype));
}

void require_shape(const char* name, const Tensor& tensor, const Shape& shape) {
  const auto sizes = tensor.sizes();
  FA_REQUIRE(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), name, " has shape ",
             text_of(shape_of(tensor)), "; it must be ", text_of(shape));
}

void require_same_device(const char* name, const Tensor& tensor, const char* other_name, const Tensor& other) {
  FA_REQUIRE(tensor.is_cpu() == other.is_cpu() && tensor.is_cuda() == other.is_cuda() &&
                 tensor.get_device_index() == other.get_device_index(),
             name, " is on ", device_text(tensor), "; it must be on the same device as ", other_name, ", ",
             device_text(other));
}

void require_indices(const char* name, const OptionalTensor& tensor, const char* other_name, const Tensor& other,
                     const Shape& shape) {
  if (!tensor) return;
  require_same_device(name, *tensor, other_name, other);
  require_dtype(name, *tensor, ScalarType::Int);
  require_shape(name, *tensor, shape);
}

void require_writable(const char* name, const Tensor& tensor) {
  for (int64_t dim = 0; tensor.numel() > 0 && dim < tensor.dim(); ++dim) {
    FA_REQUIRE(tensor.size(dim) == 1 || tensor.stride(dim) != 0, name, " is expanded along dimension ", dim,
               "; a tensor that is written must have memory for every element");
  }
}

Tensor new_empty(const Tensor& like, const Shape& shape, ScalarType dtype) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  return empty_strided(like, shape, strides.data(), dtype);
}

Tensor empty_like(const Tensor& tensor) {
  const Shape shape = shape_of(tensor);
  if (tensor.is_contiguous()) return fa::new_empty(tensor, shape, tensor.scalar_type());
  // Such as a transposed tensor. Torch would give it the same strides, but at the cost of a boxed call.
  if (fills_its_memory(tensor)) return empty_strided(tensor, shape, tensor.strides().data(), tensor.scalar_type());
  return allocate_like(tensor, [&] { return torch::stable::empty_like(tensor); });
}

Tensor contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : allocate_like(tensor, [&] { return torch::stable::contiguous(tensor); });
}

Tensor leading_channels(const Tensor& tensor, int64_t count) {
  Tensor whole = tensor;
  return torch::stable::narrow(whole, whole.dim() - 1, 0, count);
}

Tensor strided_view(const Tensor& tensor, const Shape& shape, const Shape& strides) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), static_cast<int64_t>(shape.size()), shape.data(),
                                                        strides.data(), 0, &handle));
  return Tensor(handle);
}

Tensor transposed(const Tensor& tensor, int64_t dim, int64_t other_dim) {
  return torch::stable::transpose(tensor, dim, other_dim);
}

Tensor difference(const Tensor& minuend, const Tensor& subtrahend) {
  return allocate_like(minuend, [&] { return torch::stable::subtract(minuend, subtrahend); });
}

void copy_into(const Tensor& destination, const Tensor& source) {
  Tensor target = destination;
  torch::stable::copy_(target, source, false);
}

void fill(const Tensor& tensor, double value) { torch::stable::fill_(tensor, value); }

Tensor to_host(const Tensor& tensor) {
  return fa::contiguous(torch::stable::to(tensor, torch::stable::Device(torch::headeronly::DeviceType::CPU)));
}

}  // namespace fa
