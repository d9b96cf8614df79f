// Composable Kernel's older half, outside ck_tile, is the one that uses gfx12's transposing loads, DPP8 and
// v_permlane16_b32.
#include <hip/hip_runtime.h>

#if defined(__HIP_DEVICE_COMPILE__)
// The toolchain has no hip_fp16.h. The headers name these, in functions that are not used here.
using __half = _Float16;
__device__ __half __hneg(__half), hsin(__half), hceil(__half), hfloor(__half), hexp(__half), hlog(__half);

// The order matters.
// clang-format off
#include <ck/utility/common_header.hpp>
#include <ck/utility/amd_gemm_dpp.hpp>
#include <ck/tensor_description/tensor_adaptor.hpp>
#include <ck/tensor_description/tensor_descriptor_helper.hpp>
#include <ck/tensor_operation/gpu/element/unary_element_wise_operation.hpp>
#include <ck/tensor_operation/gpu/grid/gridwise_ab_transfer_wave_tiles.hpp>
#include <ck/tensor_operation/gpu/thread/threadwise_tensor_slice_transfer.hpp>
// clang-format on
#endif

// Transposes 16 x 16 elements. Composable Kernel alone says which run of eight each lane reads, and which it receives.
template <class T>
__global__ void transpose(const T* input, T* output) {
#if defined(__GFX12__)
  struct RowMajor;
  struct ColumnMajor;
  using Transfer = ck::ABTransferWaveTiles<ColumnMajor, RowMajor, T, 32, 16, 16, 16, 16, 8, 32>;
  const auto start = [](auto half_and_row) { return half_and_row[Transfer::I1] * 16 + half_and_row[Transfer::I0] * 8; };
  const auto run = ck::amd_global_load_transpose_to_vgpr(input + start(Transfer::template GetGridLaneIdx<T>()));
  __builtin_memcpy(output + start(Transfer::GetBlockLaneIdx()), &run, sizeof run);
#endif
}

// In each eight lanes, with a pair of halves of a and of b in each, c = b transpose(a).
__global__ void lane_products(const int* a, const int* b, float* c) {
#if defined(__HIP_DEVICE_COMPILE__)
  ck::static_for<0, 8, 1>{}([&](auto source) {
    ck::dpp8::intrinsic_fdot2<source, true>(ck::bit_cast<ck::half2_t>(a[threadIdx.x]),
                                            ck::bit_cast<ck::half2_t>(b[threadIdx.x]), c[threadIdx.x * 8 + source]);
  });
#endif
}

// c = a transpose(b). Each lane starts with half a row of a. Composable Kernel's transfer completes the rows, and
// reorders them so that gfx11's WMMA leaves each lane eight consecutive rows of c.
__global__ void reordered_product(const _Float16* a, const _Float16* b, float* c) {
#if defined(__GFX11__)
  using namespace ck;
  constexpr auto half_row = make_naive_tensor_descriptor_packed(make_tuple(Number<8>{}));
  constexpr auto row = make_naive_tensor_descriptor_packed(make_tuple(Number<16>{}));
  constexpr auto origin = make_tuple(Number<0>{});
  using Transfer =
      ThreadwiseTensorSliceTransfer_StaticToStatic_InterRow<half_t, half_t, decltype(half_row), decltype(row),
                                                            tensor_operation::element_wise::PassThrough, Sequence<8>,
                                                            Sequence<0>, 0, 8, 0x76543210, 0xfedcba98, true>;
  const int n = threadIdx.x % 16, first = threadIdx.x / 16 * 8;
  StaticBuffer<AddressSpaceEnum::Vgpr, half_t, 8, true> own;
  StaticBuffer<AddressSpaceEnum::Vgpr, half_t, 16, true> whole;
  static_for<0, 8, 1>{}([&](auto k) { own(k) = a[n * 16 + first + k]; });
  Transfer(make_multi_index(0)).Run(half_row, origin, own, row, origin, whole);
  half16_t factor;
  static_for<0, 16, 1>{}([&](auto k) { factor[k.value] = whole[k]; });
  const auto sums =
      __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(factor, reinterpret_cast<const half16_t*>(b)[n], float8_t{});
  for (int i = 0; i < 8; ++i) c[(first + i) * 16 + n] = sums[i];
#endif
}

extern "C" int reordered(const _Float16* a, const _Float16* b, float* c) {
  reordered_product<<<1, 32>>>(a, b, c);
  return hipGetLastError();
}

extern "C" int transpose_b128(const _Float16* input, _Float16* output) {
  transpose<<<1, 32>>>(input, output);
  return hipGetLastError();
}

extern "C" int transpose_b64(const int8_t* input, int8_t* output) {
  transpose<<<1, 32>>>(input, output);
  return hipGetLastError();
}

extern "C" int products(const int* a, const int* b, float* c) {
  lane_products<<<1, 32>>>(a, b, c);
  return hipGetLastError();
}
