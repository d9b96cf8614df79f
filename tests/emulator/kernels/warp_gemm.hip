// One MFMA or WMMA for each shape and type. Composable Kernel alone decides which lane holds which element.
#include <hip/hip_runtime.h>

#include <ck_tile/core.hpp>
#include <ck_tile/ops/gemm/warp/warp_gemm_attribute_mfma.hpp>
#include <ck_tile/ops/gemm/warp/warp_gemm_impl.hpp>
#if defined(WMMA)
#include <ck_tile/ops/gemm/warp/warp_wmma_gemm.hpp>
#endif

namespace {

using namespace ck_tile;

template <int kRows, int kColumns, class Encoding, class T>
__device__ auto window(T* matrix) {
  const auto view =
      make_naive_tensor_view<address_space_enum::global>(matrix, make_tuple(kRows, kColumns), make_tuple(kColumns, 1));
  return make_tile_window(view, make_tuple(number<kRows>{}, number<kColumns>{}), {0, 0},
                          make_static_tile_distribution(Encoding{}));
}

// c += a * transpose(b)
template <class Gemm>
__device__ void product(void* a, void* b, void* c) {
  using A = typename Gemm::ADataType;
  using B = typename Gemm::BDataType;
  auto sum_window =
      window<Gemm::kM, Gemm::kN, typename Gemm::CWarpDstrEncoding>(static_cast<typename Gemm::CDataType*>(c));
  auto sum = load_tile(sum_window);
  Gemm{}(sum, load_tile(window<Gemm::kM, Gemm::kK, typename Gemm::AWarpDstrEncoding>(static_cast<A*>(a))),
         load_tile(window<Gemm::kN, Gemm::kK, typename Gemm::BWarpDstrEncoding>(static_cast<B*>(b))));
  store_tile(sum_window, sum);
}

}  // namespace

// The host knows no WMMA types, so it must not see the kernel's body.
#if defined(__HIP_DEVICE_COMPILE__)
#define ON_DEVICE(...) __VA_ARGS__
#else
#define ON_DEVICE(...)
#endif

#define EXPORT(name, lanes, Gemm)                                                                 \
  __global__ void name##_kernel(void* a, void* b, void* c) { ON_DEVICE(product<Gemm>(a, b, c)); } \
  extern "C" int name(void* a, void* b, void* c) {                                                \
    name##_kernel<<<1, lanes>>>(a, b, c);                                                         \
    return hipGetLastError();                                                                     \
  }
#define EXPORT_MFMA(name, Shape) \
  EXPORT(name, 64, WarpGemmImpl<WarpGemmAttributeMfma<WarpGemmAttributeMfmaImpl##Shape<WGAttrCtlEnum::Default_>>>)
#define EXPORT_WMMA(name, types) EXPORT(name##_16x16, 32, WarpGemmWmma_##types<>)

#if defined(WMMA)
EXPORT_WMMA(f16, f32_16x16x16_f16_f16)
EXPORT_WMMA(bf16, f32_16x16x16_bf16_bf16)
EXPORT_WMMA(i8, i32_16x16x16_i8_i8)
#if !defined(WITHOUT_FP8)
EXPORT_WMMA(fp8, f32_16x16x16_f8_f8)
EXPORT_WMMA(bf8, f32_16x16x16_bf8_bf8)
EXPORT_WMMA(fp8_bf8, f32_16x16x16_f8_bf8)
EXPORT_WMMA(bf8_fp8, f32_16x16x16_bf8_f8)
#endif
#else
EXPORT_MFMA(f16_32x8, F16F16F32M32N32K8)
EXPORT_MFMA(f16_16x16, F16F16F32M16N16K16)
EXPORT_MFMA(bf16_32x8, Bf16Bf16F32M32N32K8)
EXPORT_MFMA(bf16_16x16, Bf16Bf16F32M16N16K16)
EXPORT_MFMA(f16_32x16, F16F16F32M32N32K16)
EXPORT_MFMA(f16_16x32, F16F16F32M16N16K32)
EXPORT_MFMA(bf16_32x16, Bf16Bf16F32M32N32K16)
EXPORT_MFMA(bf16_16x32, Bf16Bf16F32M16N16K32)
#if !defined(WITHOUT_FP8)
EXPORT_MFMA(fp8_32x16, _f32_32x32x16_fp8_fp8)
EXPORT_MFMA(fp8_32x64, _f32_32x32x64_fp8_fp8)
EXPORT_MFMA(i8_32x16, _i32_32x32x16_i8)
#endif
#endif
