// Contiguous inputs count as one long row, so these are strided, as the halves of one tensor are. Their packs would
// have to be pieced together, and it is quicker to move single elements. A thread keeps to one column.
#include "portable/fused/tiled/tiled.h"
#include "portable/fused/tiled/tiling.h"

namespace fa::portable {
namespace {

constexpr int kThreads = 256;
template <bool kBackward>
constexpr int kElementsOf = kBackward ? 12 : 16;

// blockDim.x is the width, and a block takes kElements passes of blockDim.y rows.
template <DType kDType, bool kBackward>
__global__ __launch_bounds__(kMostThreads) void tiled_swiglu_kernel(const Activation call) {
  constexpr int kElements = kElementsOf<kBackward>;
  const int first_row = blockIdx.x * blockDim.y * kElements + threadIdx.y;
  const auto element = [&](const Matrix& matrix, int pass) -> uint16_t& {
    char* first = matrix[first_row].data + 2 * threadIdx.x;
    return *reinterpret_cast<uint16_t*>(first + pass * (blockDim.y * matrix.row_bytes));
  };
  const auto present = [&](int pass) { return first_row + pass * blockDim.y < call.rows; };
  uint16_t xs[kElements] = {}, ys[kElements] = {}, gradients[kElements] = {};
  FA_EACH (pass, kElements) {
    if (!present(pass)) break;
    xs[pass] = element(call.x, pass), ys[pass] = element(call.y, pass);
    if (kBackward) gradients[pass] = element(call.gradient, pass);
  }
  FA_EACH (pass, kElements) {
    if (!present(pass)) break;
    const auto result = activate<ActivationKind::kSwiGlu, ScalarMath>(widen<kDType>(xs[pass]), widen<kDType>(ys[pass]));
    const float gradient = widen<kDType>(gradients[pass]);
    const uint32_t pair =
        narrow_pair<kDType>(kBackward ? result.by_x * gradient : result.value, result.by_y * gradient);
    element(call.out, pass) = pair;
    if (kBackward) element(call.out_y, pass) = pair >> 16;
  }
}

template <DType kDType>
auto kernel_of(const Activation& call) {
  return call.gradient ? tiled_swiglu_kernel<kDType, true> : tiled_swiglu_kernel<kDType, false>;
}

}  // namespace

bool run_tiled(const Activation& call, const Launch& launch) {
  const DType dtype = call.x.dtype;
  const bool one_dtype = call.y.dtype == dtype && (!call.gradient || call.gradient.dtype == dtype);
  if (call.kind != ActivationKind::kSwiGlu || !is_narrow_and_odd(call.width) || !one_dtype || dtype == DType::kFp32)
    return false;
  const dim3 block(call.width, max_of(kThreads / call.width, 1));
  const int elements = call.gradient ? kElementsOf<true> : kElementsOf<false>;
  const unsigned blocks = checked_grid(ceil_div<int>(call.rows, block.y * elements), block.x * block.y);
  const auto kernel = dtype == DType::kBf16 ? kernel_of<DType::kBf16>(call) : kernel_of<DType::kFp16>(call);
  kernel<<<blocks, block, 0, static_cast<cudaStream_t>(launch.stream)>>>(call);
  check_launch("the activation function");
  return true;
}

}  // namespace fa::portable
