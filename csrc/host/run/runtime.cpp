#include "host/run/runtime.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <map>
#include <mutex>

#include "host/error.h"

#if defined(FA_CUDA)
#include <cuda_runtime_api.h>
#define FA_GPU(name) cuda##name
#elif defined(FA_HIP)
#include <hip/hip_runtime_api.h>
#define FA_GPU(name) hip##name
#endif

#if defined(FA_CUDA)
#define FA_EMULATOR(name) cudaEmulator##name
#else
#define FA_EMULATOR(name) hipEmulator##name
#endif

// Weak, since each exists only in some processes: torch 2.13 and later, GPU builds of torch, and an emulator.
extern "C" {
__attribute__((weak, visibility("default"))) AOTITorchError torch_stream_native_handle(StreamHandle, void**);
__attribute__((weak, visibility("default"))) AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**);
__attribute__((weak, visibility("default"))) void FA_EMULATOR(AllowBuffer)(const void*, size_t, int);
__attribute__((weak, visibility("default"))) void FA_EMULATOR(ForgetBuffers)();
}

namespace fa {

#if defined(FA_GPU)

namespace {

void check(FA_GPU(Error_t) status, const char* what) {
  FA_REQUIRE(status == FA_GPU(Success), what, " failed: ", FA_GPU(GetErrorString)(status));
}

runtime::Card read_card(int device) {
#if defined(FA_CUDA)
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "reading the device's properties");
  const std::string name = join("sm", properties.major, properties.minor);
#else
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, device), "reading the device's properties");
  const std::string name = properties.gcnArchName;
#endif
  return {name, arch_for(name), properties.multiProcessorCount, properties.l2CacheSize};
}

}  // namespace

void check_launch(const char* what) {
#if defined(FA_HIP)
  // The runtime is shared with torch, and from ROCm 7 on hipGetLastError also reports other callers' old errors.
  check(hipExtGetLastError(), what);
#else
  check(cudaGetLastError(), what);
#endif
}

const runtime::Card& runtime::use_device(int device) {
  static std::mutex mutex;
  static std::map<int, Card> cards;
  // Selecting a device would replace the thread's context on it, which may be a green one, by the primary context.
  if (!has_context_on(device)) check(FA_GPU(SetDevice)(device), "selecting the device");
  const std::lock_guard lock(mutex);
  const auto known = cards.find(device);
  return known != cards.end() ? known->second : cards.emplace(device, read_card(device)).first->second;
}

#else

const runtime::Card& runtime::use_device(int) {
  fail("the tensors are on a GPU, but this build has CPU kernels only. In the source folder, on a machine that sees ",
       "the GPU or with GPU_ARCHS set, run: pip install --no-build-isolation --force-reinstall --no-deps .");
}

#endif

bool runtime::has_context_on([[maybe_unused]] int device) {
#if defined(FA_CUDA)
  if (emulated()) return false;
  static const auto context_device = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    const cudaError_t status = cudaGetDriverEntryPointByVersion("cuCtxGetDevice", &function, 12000, cudaEnableDefault);
#else
    const cudaError_t status = cudaGetDriverEntryPoint("cuCtxGetDevice", &function, cudaEnableDefault);
#endif
    check(status, "reaching the driver");
    return reinterpret_cast<int (*)(int*)>(function);
  }();
  int current = -1;
  return context_device(&current) == 0 && current == device;
#else
  return false;
#endif
}

const char* runtime::name() {
#if defined(FA_CUDA)
  return "cuda";
#elif defined(FA_HIP)
  return "hip";
#else
  return "none";
#endif
}

unsigned checked_grid(int64_t blocks, [[maybe_unused]] int threads) {
#if defined(FA_HIP)
  // A dispatch packet counts threads, in 32 bits.
  const int64_t limit = min_of<int64_t>(INT32_MAX, UINT32_MAX / threads);
#else
  const int64_t limit = INT32_MAX;
#endif
  FA_REQUIRE(blocks <= limit, "the call needs ", blocks, " thread blocks, over the limit of ", limit,
             "; split the batch");
  return static_cast<unsigned>(blocks);
}

void* runtime::current_stream(int device) {
  void* stream = nullptr;
  if (emulated()) return stream;
  AOTITorchError status = AOTI_TORCH_FAILURE;
  StreamHandle handle = nullptr;
  if (torch_stream_native_handle && aoti_torch_get_current_stream(device, &handle) == AOTI_TORCH_SUCCESS) {
    status = torch_stream_native_handle(handle, &stream);
    aoti_torch_delete_stream(handle);
  }
  if (status != AOTI_TORCH_SUCCESS && aoti_torch_get_current_cuda_stream) {
    status = aoti_torch_get_current_cuda_stream(device, &stream);
  }
  FA_REQUIRE(status == AOTI_TORCH_SUCCESS, "torch did not give the current stream of device ", device);
  return stream;
}

bool runtime::emulated() { return FA_EMULATOR(AllowBuffer) != nullptr; }

void runtime::declare_buffer(const void* begin, size_t bytes, bool writable) {
  if (emulated()) FA_EMULATOR(AllowBuffer)(begin, bytes, writable);
}

void runtime::forget_buffers() {
  if (emulated()) FA_EMULATOR(ForgetBuffers)();
}

}  // namespace fa
