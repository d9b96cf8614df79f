// A stand-in for libamdhip64: one device, whose memory is the host's and whose launches finish before they return.
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <utility>

#include "emulator.h"

namespace emulator {
namespace {

struct Module {
  const char* bundle;
  std::unique_ptr<CodeObject> code;
};

struct Function {
  Module* module;
  std::string name;
};

struct Runtime {
  std::mutex mutex;
  std::map<const void*, Function> functions;
  bool recording = false;
  std::vector<Profile> profiles;
};

// Never destroyed: libraries unregister their kernels during exit.
Runtime& runtime() {
  static Runtime* instance = new Runtime;
  return *instance;
}

struct CallConfiguration {
  dim3 grid, block;
  size_t lds_bytes;
  hipStream_t stream;
};

thread_local std::vector<CallConfiguration> configurations;
thread_local std::vector<Buffer> buffers;
thread_local bool tolerate_races = false;
thread_local hipError_t last_error = hipSuccess;
thread_local hipError_t explained_error = hipSuccess;
thread_local std::string explanation;

const Device& device() {
  const char* name = std::getenv("FLASH_ATTN_EMULATED_ARCH");
  return device_named(name ? name : "");
}

hipError_t refuse(hipError_t error, const std::string& reason) {
  explanation = "emulator: " + reason;
  return last_error = explained_error = error;
}

template <class Body>
hipError_t guarded(hipError_t error, Body body) {
  try {
    body();
    return hipSuccess;
  } catch (const std::exception& exception) {
    return refuse(error, exception.what());
  }
}

const Device& device(int ordinal) {
  if (ordinal != 0) throw Fault("there is no device " + std::to_string(ordinal));
  return device();
}

const Function& loaded(const void* stub) {
  const auto found = runtime().functions.find(stub);
  if (found == runtime().functions.end()) throw Fault("the function is not a registered kernel");
  Module& module = *found->second.module;
  if (!module.code) {
    std::string elf = unbundle(module.bundle, device());
    if (elf.empty()) throw Fault(found->second.name + " was not compiled for " + device().name);
    module.code = std::make_unique<CodeObject>(std::move(elf));
  }
  return found->second;
}

std::string pack_arguments(const Kernel& kernel, void** values) {
  std::string packed;
  for (const KernelArgument& argument : kernel.arguments) {
    if (argument.kind.starts_with("hidden_")) continue;
    packed.resize(argument.offset);
    packed.append(static_cast<const char*>(*values++), argument.size);
  }
  return packed;
}

hipDeviceProp_t properties_of(const Device& device) {
  hipDeviceProp_t properties{};
  std::snprintf(properties.name, sizeof properties.name, "Emulated %s", device.name);
  std::snprintf(properties.gcnArchName, sizeof properties.gcnArchName, "%s%s", device.name,
                is_rdna(device.architecture) ? "" : ":sramecc+:xnack-");
  std::sscanf(device.name, is_rdna(device.architecture) ? "gfx%2d%1d" : "gfx%1d%1d", &properties.major,
              &properties.minor);
  properties.warpSize = wave_size(device.architecture);
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.multiProcessorCount = device.multiprocessors;
  properties.l2CacheSize = device.l2_bytes;
  properties.sharedMemPerBlock = properties.sharedMemPerBlockOptin = device.lds_bytes;
  properties.sharedMemPerMultiprocessor = properties.maxSharedMemoryPerMultiProcessor = device.lds_bytes;
  for (int axis = 0; axis < 3; ++axis) {
    properties.maxThreadsDim[axis] = 1024;
    properties.maxGridSize[axis] = axis == 0 ? 0x7fffffff : 65536;
  }
  return properties;
}

int attribute_of(const hipDeviceProp_t& properties, hipDeviceAttribute_t attribute) {
  switch (attribute) {
    case hipDeviceAttributeComputeCapabilityMajor:
      return properties.major;
    case hipDeviceAttributeComputeCapabilityMinor:
      return properties.minor;
    case hipDeviceAttributeWarpSize:
      return properties.warpSize;
    case hipDeviceAttributeMaxThreadsPerBlock:
      return properties.maxThreadsPerBlock;
    case hipDeviceAttributeMultiprocessorCount:
      return properties.multiProcessorCount;
    case hipDeviceAttributeL2CacheSize:
      return properties.l2CacheSize;
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
    case hipDeviceAttributeSharedMemPerBlockOptin:
    case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor:
      return properties.sharedMemPerBlock;
    default:
      throw Fault("device attribute " + std::to_string(attribute) + " is not emulated");
  }
}

}  // namespace

void start_recording() {
  const std::lock_guard lock(runtime().mutex);
  runtime().recording = true;
}

std::vector<Profile> stop_recording() {
  const std::lock_guard lock(runtime().mutex);
  runtime().recording = false;
  return std::exchange(runtime().profiles, {});
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Until they are forgotten, this thread's launches may touch only the buffers that it has allowed.
void hipEmulatorAllowBuffer(const void* begin, size_t bytes, int writable) {
  buffers.push_back({reinterpret_cast<uint64_t>(begin), bytes, writable != 0});
}

void hipEmulatorForgetBuffers() { buffers.clear(); }

void hipEmulatorTolerateRaces(int tolerate) { tolerate_races = tolerate; }

void* __hipRegisterFatBinary(const void* wrapper) {
  struct Wrapper {
    uint32_t magic, version;
    const char* bundle;
  };
  return new Module{static_cast<const Wrapper*>(wrapper)->bundle};
}

void __hipUnregisterFatBinary(void* module) {
  const std::lock_guard lock(runtime().mutex);
  std::erase_if(runtime().functions, [&](const auto& entry) { return entry.second.module == module; });
  delete static_cast<Module*>(module);
}

void __hipRegisterFunction(void* module, const void* stub, char*, const char* name, unsigned, void*, void*, void*,
                           void*, int*) {
  const std::lock_guard lock(runtime().mutex);
  runtime().functions.try_emplace(stub, Function{static_cast<Module*>(module), name});
}

// Device constants live in the code object's image; the host never addresses them.
void __hipRegisterVar(void*, void*, char*, char*, int, size_t, int, int) {}

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds_bytes, hipStream_t stream) {
  configurations.push_back({grid, block, lds_bytes, stream});
  return hipSuccess;
}

hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* lds_bytes, hipStream_t* stream) {
  const CallConfiguration top = configurations.back();
  configurations.pop_back();
  *grid = top.grid, *block = top.block, *lds_bytes = top.lds_bytes, *stream = top.stream;
  return hipSuccess;
}

hipError_t hipLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t lds_bytes, hipStream_t) {
  return guarded(hipErrorLaunchFailure, [&] {
    const std::lock_guard lock(runtime().mutex);
    const Function& function = loaded(stub);
    const CodeObject& code = *function.module->code;
    const char* seed = std::getenv("FLASH_ATTN_EMULATOR_SEED");
    // Each launch has an order of its own, so that repeating a call exposes any dependence on it.
    static uint64_t launches = 0;
    Profile profile = run(code, {.kernel = function.name,
                                 .grid = {grid.x, grid.y, grid.z},
                                 .block = {block.x, block.y, block.z},
                                 .dynamic_lds_bytes = uint32_t(std::min<size_t>(lds_bytes, UINT32_MAX)),
                                 .arguments = pack_arguments(code.kernel(function.name), arguments),
                                 .buffers = buffers,
                                 .seed = (seed ? std::strtoull(seed, nullptr, 0) << 32 : 0) + launches++,
                                 .profile = runtime().recording,
                                 .tolerate_races = tolerate_races});
    if (runtime().recording) {
      runtime().profiles.push_back(std::move(profile));
    } else if (const char* log = std::getenv("FLASH_ATTN_EMULATOR_LOG")) {
      std::ofstream(log, std::ios::app) << function.name << '\n';
    }
  });
}

hipError_t hipFuncSetAttribute(const void* stub, hipFuncAttribute attribute, int value) {
  return guarded(hipErrorInvalidValue, [&] {
    const std::lock_guard lock(runtime().mutex);
    const Function& function = loaded(stub);
    const int64_t room = int64_t{device().lds_bytes} - function.module->code->kernel(function.name).lds_bytes;
    if (attribute == hipFuncAttributeMaxDynamicSharedMemorySize && (value < 0 || value > room))
      throw Fault(std::to_string(value) + " bytes of dynamic LDS asked for; there is room for " + std::to_string(room));
  });
}

hipError_t hipMemsetAsync(void* begin, int value, size_t bytes, hipStream_t) {
  if (bytes == 0) return hipSuccess;
  for (const Buffer& buffer : buffers) {
    const uint64_t offset = reinterpret_cast<uint64_t>(begin) - buffer.begin;
    if (!buffer.writable || offset > buffer.bytes || bytes > buffer.bytes - offset) continue;
    std::memset(begin, value, bytes);
    return hipSuccess;
  }
  return refuse(hipErrorInvalidValue,
                "out of bounds: hipMemsetAsync of " + std::to_string(bytes) + " bytes is in no writable buffer");
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipExtGetLastError() { return hipGetLastError(); }
hipError_t hipPeekAtLastError() { return last_error; }
hipError_t hipDeviceSynchronize() { return hipSuccess; }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

const char* hipGetErrorString(hipError_t error) {
  return error == hipSuccess ? "no error" : error == explained_error ? explanation.c_str() : "unknown error";
}

hipError_t hipGetDeviceCount(int* count) { return *count = 1, hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { return *ordinal = 0, hipSuccess; }
hipError_t hipSetDevice(int ordinal) {
  return guarded(hipErrorInvalidDevice, [&] { device(ordinal); });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  return guarded(hipErrorInvalidDevice, [&] { *properties = properties_of(device(ordinal)); });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int ordinal) {
  return guarded(hipErrorInvalidValue, [&] { *value = attribute_of(properties_of(device(ordinal)), attribute); });
}

}  // extern "C"
