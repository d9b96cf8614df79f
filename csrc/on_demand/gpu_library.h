// Ends the main source of a score function's library for a GPU. Each of its instances has a source of its own.
#pragma once

#include <map>

#include "host/error.h"
#include "host/registry.h"
#include "on_demand/operations.h"

namespace fa {
namespace {

constexpr int kPrepareThreads = 64;

__global__ void prepare_score_function(const score::Inputs inputs, score::Function* by_head, int count, int heads) {
  const int index = blockIdx.x * kPrepareThreads + threadIdx.x;
  if (index < count) by_head[index].prepare(inputs, index / heads, index % heads);
}

void prepare(const score::Inputs& inputs, void* by_head, int batch, int heads, const Launch& launch) {
#if defined(__HIP__)
  const auto stream = static_cast<hipStream_t>(launch.stream);
#else
  const auto stream = static_cast<cudaStream_t>(launch.stream);
#endif
  const int count = batch * heads;
  prepare_score_function<<<ceil_div(count, kPrepareThreads), kPrepareThreads, 0, stream>>>(
      inputs, static_cast<score::Function*>(by_head), count, heads);
  check_launch("preparing the score function");
}

std::map<std::string, Launcher>& launchers() {
  static std::map<std::string, Launcher> by_name;
  return by_name;
}

const Launcher* launcher_for(const char* instance) {
  const auto found = launchers().find(instance);
  return found == launchers().end() ? nullptr : &found->second;
}

}  // namespace

bool register_kernel(const char* name, Launcher launcher) { return launchers().emplace(name, launcher).second; }

#if !defined(__HIP__)
// CUDA's runtime is linked statically, so the op library's copy never sees this one's errors.
void check_launch(const char* what) {
  const cudaError_t status = cudaGetLastError();
  FA_REQUIRE(status == cudaSuccess, what, " failed: ", cudaGetErrorString(status));
}
#endif

}  // namespace fa

extern "C" __attribute__((visibility("default"))) const fa::CompiledKernels* flash_attn_compiled_kernels() {
  static const fa::CompiledKernels kernels{sizeof(fa::Problem), sizeof(fa::score::Function),
                                           fa::score::Function::kSites > 0, fa::prepare, fa::launcher_for};
  return &kernels;
}
