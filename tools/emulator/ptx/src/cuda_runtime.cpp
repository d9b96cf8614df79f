// A stand-in for the CUDA runtime: one device, whose memory is the host's and whose launches finish before they return.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "machine.h"
#include "tensor_map.h"

namespace ptx {
namespace {

constexpr u32 kDefaultSharedBytes = 48 << 10;
// Few, so that small calls give a persistent block several items.
constexpr int kMultiprocessors = 4;

struct Device {
  std::string_view name;
  int major, minor;
  u32 shared_bytes;
  int l2_bytes;
};

constexpr Device kDevices[] = {{"sm80", 8, 0, 163 << 10, 40 << 20},
                               {"sm86", 8, 6, 99 << 10, 6 << 20},
                               {"sm89", 8, 9, 99 << 10, 72 << 20},
                               {"sm90", 9, 0, 227 << 10, 50 << 20}};

const Device& device(int ordinal = 0) {
  const char* name = std::getenv("FLASH_ATTN_EMULATED_ARCH");
  if (ordinal != 0) fail("there is no device ", ordinal);
  for (const Device& device : kDevices) {
    if (name && device.name == name) return device;
  }
  fail("FLASH_ATTN_EMULATED_ARCH must be sm80, sm86, sm89 or sm90");
}

struct Function {
  const char* fat_binary;
  std::string name;
  std::optional<Kernel> kernel;
  std::optional<u32> dynamic_shared_limit;
};

struct Runtime {
  std::mutex mutex;
  std::map<const void*, Function> functions;
  u64 launches = 0;
};

// Never destroyed: libraries unregister their kernels during exit.
Runtime& runtime() {
  static Runtime* instance = new Runtime;
  return *instance;
}

thread_local std::vector<cudaLaunchConfig_t> configurations;
thread_local std::vector<Buffer> buffers;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string explanation;

template <class Body>
cudaError_t guarded(cudaError_t error, Body body) {
  try {
    const std::lock_guard lock(runtime().mutex);
    body();
    return cudaSuccess;
  } catch (const std::exception& exception) {
    explanation = join("emulator: ", exception.what());
    return last_error = error;
  }
}

// After a header of 16 bytes, each image has its kind at 0, the size of its header at 4, its own size at 8, and its
// architecture at 28. Like the driver, this takes the latest PTX that is not too new.
std::string_view ptx_in(const char* fat_binary) {
  const char* end = fat_binary + 16 + load_unaligned<u64>(fat_binary + 8);
  std::map<i32, std::string_view> fitting;
  for (const char* image = fat_binary + 16; image < end;) {
    const char* payload = image + load_unaligned<u32>(image + 4);
    const std::string_view text(payload, load_unaligned<u64>(image + 8));
    const i32 architecture = load_unaligned<i32>(image + 28);
    const bool fits = architecture <= 10 * device().major + device().minor;
    if (load_unaligned<u16>(image) == 1 && fits) fitting[architecture] = text.substr(0, text.find('\0'));
    image = text.end();
  }
  if (fitting.empty()) fail("it has no PTX for ", device().name);
  return fitting.rbegin()->second;
}

template <class Body>
cudaError_t with_function(const void* stub, cudaError_t error, Body body) {
  return guarded(error, [&] {
    const auto found = runtime().functions.find(stub);
    if (found == runtime().functions.end()) fail("the function is not a registered kernel");
    Function& function = found->second;
    try {
      if (!function.kernel) function.kernel = parse_kernel(ptx_in(function.fat_binary), function.name);
      body(function, *function.kernel);
    } catch (const Fault& fault) {
      fail(fault.what(), "\n  of ", device().name, " kernel ", function.name);
    }
  });
}

template <class... Arguments>
CUresult encode_or_explain(Arguments... arguments) {
  if (guarded(cudaErrorInvalidValue, [&] { encode_tensor_map(arguments...); }) == cudaSuccess) return CUDA_SUCCESS;
  std::fprintf(stderr, "%s\n", explanation.c_str());  // A driver call has no other way to say why.
  last_error = cudaSuccess;
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace
}  // namespace ptx

using namespace ptx;

extern "C" {

// Until they are forgotten, this thread's launches may touch only the buffers that it has allowed.
void cudaEmulatorAllowBuffer(const void* begin, size_t bytes, int writable) {
  buffers.push_back({reinterpret_cast<u64>(begin), bytes, writable != 0});
}

void cudaEmulatorForgetBuffers() { buffers.clear(); }

const char* __cudaRegisterFatBinary(const char* wrapper) { return load_unaligned<const char*>(wrapper + 8); }
void __cudaRegisterFatBinaryEnd(const char*) {}
char __cudaInitModule(const char*) { return 1; }
void __cudaRegisterVar(const char*, char*, char*, const char*, int, size_t, int, int) {}

void __cudaUnregisterFatBinary(const char* fat_binary) {
  const std::lock_guard lock(runtime().mutex);
  std::erase_if(runtime().functions, [&](const auto& entry) { return entry.second.fat_binary == fat_binary; });
}

void __cudaRegisterFunction(const char* fat_binary, const void* stub, char*, const char* name, int, void*, void*, void*,
                            void*, int*) {
  const std::lock_guard lock(runtime().mutex);
  runtime().functions.try_emplace(stub, Function{fat_binary, name});
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const cudaLaunchConfig_t top = configurations.back();
  configurations.pop_back();
  *grid = top.gridDim, *block = top.blockDim, *shared_bytes = top.dynamicSmemBytes, *stream = top.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  return with_function(stub, cudaErrorLaunchFailure, [&](const Function& function, const Kernel& kernel) {
    const u64 threads = u64{block.x} * block.y * block.z;
    if (threads == 0 || threads > kernel.max_threads || block.z > 64) fail("invalid launch: ", threads, " threads");
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
      fail("invalid launch: a grid of ", grid.x, " x ", grid.y, " x ", grid.z);
    }
    const i64 limit = function.dynamic_shared_limit ? *function.dynamic_shared_limit
                                                    : i64{kDefaultSharedBytes} - kernel.static_shared_bytes;
    if (i64(shared_bytes) > limit)
      fail("invalid launch: ", shared_bytes, " bytes of dynamic shared memory, over ", limit);
    const char* seed = std::getenv("FLASH_ATTN_EMULATOR_SEED");
    // Each launch has an order of its own, so that repeating a call exposes any dependence on it.
    Launch launch{.grid = {grid.x, grid.y, grid.z},
                  .block = {block.x, block.y, block.z},
                  .dynamic_shared_bytes = u32(shared_bytes),
                  .buffers = buffers,
                  .resident_blocks = kMultiprocessors,
                  .seed = (seed ? std::strtoull(seed, nullptr, 0) << 32 : 0) + runtime().launches++};
    for (const Parameter& parameter : kernel.parameters) {
      launch.parameters.resize(parameter.offset + parameter.bytes);
      std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.bytes);
    }
    run(kernel, launch);
    if (const char* log = std::getenv("FLASH_ATTN_EMULATOR_LOG"))
      std::ofstream(log, std::ios::app) << function.name << '\n';
  });
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  for (unsigned index = 0; index < config->numAttrs; ++index) {
    if (config->attrs[index].id == cudaLaunchAttributeProgrammaticStreamSerialization) continue;
    return guarded(cudaErrorInvalidValue,
                   [&] { fail("launch attribute ", config->attrs[index].id, " is not emulated"); });
  }
  return cudaLaunchKernel(stub, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return with_function(stub, cudaErrorInvalidValue, [&](Function& function, const Kernel& kernel) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) fail("attribute ", attribute, " is not emulated");
    const i64 room = i64{device().shared_bytes} - kernel.static_shared_bytes;
    if (value < 0 || value > room) fail("invalid launch: ", value, " bytes of dynamic shared memory, over ", room);
    function.dynamic_shared_limit = value;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return with_function(stub, cudaErrorInvalidValue, [&](const Function&, const Kernel&) {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = 10 * device().major + device().minor;
  });
}

cudaError_t cudaMemsetAsync(void* begin, int value, size_t bytes, cudaStream_t) {
  return guarded(cudaErrorInvalidValue, [&] {
    const auto allows = [&](const Buffer& buffer) {
      return buffer.writable && buffer.holds(reinterpret_cast<u64>(begin), bytes);
    };
    if (bytes && std::ranges::none_of(buffers, allows))
      fail("out of bounds: a memset of ", bytes, " bytes is in no writable buffer");
    std::fill_n(static_cast<u8*>(begin), bytes, value);
  });
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult*) {
#endif
  return guarded(cudaErrorInvalidValue, [&] {
    if (std::string_view(name) != "cuTensorMapEncodeTiled") fail(name, " is not emulated");
    const decltype(&cuTensorMapEncodeTiled) encode = encode_or_explain;
    *function = reinterpret_cast<void*>(encode);
  });
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t error) { return error == cudaSuccess ? "no error" : explanation.c_str(); }

cudaError_t cudaSetDevice(int ordinal) {
  return guarded(cudaErrorInvalidDevice, [&] { device(ordinal); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  return guarded(cudaErrorInvalidValue, [&] {
    if (attribute != cudaDevAttrMaxSharedMemoryPerBlockOptin) fail("attribute ", attribute, " is not emulated");
    *value = device(ordinal).shared_bytes;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  return guarded(cudaErrorInvalidDevice, [&] {
    const Device& card = device(ordinal);
    *properties = {};
    properties->major = card.major, properties->minor = card.minor;
    properties->multiProcessorCount = kMultiprocessors;
    properties->l2CacheSize = card.l2_bytes;
  });
}

}  // extern "C"
