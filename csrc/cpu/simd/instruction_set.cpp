// Chooses the kernels' instruction set at run time.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace fa::cpu {
namespace {

enum Level { kPortable, kAvx2, kAvx512, kAvx512Bf16, kAmx };
constexpr const char* kNames[] = {"portable", "avx2", "avx512", "avx512bf16", "amx"};

#if defined(__x86_64__)
// Linux lets a process use AMX's registers only on request.
constexpr int kGetSupportedState = 0x1021, kRequestState = 0x1023, kTileState = 18;
std::atomic<bool> amx_refused{false};

bool processor_has_amx() {
  static const bool has = [] {
    constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTiles) == kBf16AndTiles;
  }();
  return has;
}

bool amx_offered() {
  static const bool supported = [] {
    uint64_t state = 0;
    return kAmxKernels.forward && syscall(SYS_arch_prctl, kGetSupportedState, &state) == 0 && state >> kTileState & 1;
  }();
  return supported && !amx_refused;
}

// The permission enlarges every signal frame of the process, so only a call that needs it asks.
bool amx_granted() {
  static const bool granted = syscall(SYS_arch_prctl, kRequestState, kTileState) == 0;
  if (!granted) amx_refused = true;
  return granted;
}
#endif

Level processor_level() {
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return kAvx2;
  }
  if (!__builtin_cpu_supports("avx512bf16")) return kAvx512;
  return processor_has_amx() ? kAmx : kAvx512Bf16;
#else
  return kPortable;
#endif
}

Level ceiling() {
  const char* cap = std::getenv("FLASH_ATTN_CPU_ISA");
  if (!cap || !*cap) return kAmx;
  for (Level level : {kPortable, kAvx2, kAvx512, kAvx512Bf16, kAmx}) {
    if (std::strcmp(cap, kNames[level]) == 0) return level;
  }
  throw std::invalid_argument(std::string("FLASH_ATTN_CPU_ISA is '") + cap +
                              "', but must be portable, avx2, avx512, avx512bf16 or amx");
}

Level chosen_level() {
  const Level level = min_of(ceiling(), processor_level());
#if defined(__x86_64__)
  // On the processors that have AMX, AVX-512's bf16 products are slower than its fp32 ones.
  if (level == kAmx && !amx_offered()) return kAvx512;
#endif
  return level;
}

}  // namespace

const char* instruction_set() { return kNames[chosen_level()]; }

const Kernels& kernels_for([[maybe_unused]] const Problem& problem) {
  [[maybe_unused]] const Level level = chosen_level();
#if defined(__x86_64__)
  if (problem.dtype == DType::kBf16 && problem.kv_dtype == DType::kBf16) {
    if (level == kAmx && amx_granted()) return kAmxKernels;
    if (level == kAvx512Bf16) return kAvx512Bf16Kernels;
  }
  if (level >= kAvx512) return kAvx512Kernels;
  if (level == kAvx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

const Kernels& backward_kernels_for(const Problem& problem) {
#if defined(__x86_64__)
  if (problem.dtype == DType::kFp16 && problem.kv_dtype == DType::kFp16 && chosen_level() == kAmx && amx_granted()) {
    return kAmxFp16Kernels;
  }
#endif
  return kernels_for(problem);
}

const QuantizedKernels& quantized_kernels() {
  [[maybe_unused]] const Level level = chosen_level();
#if defined(__x86_64__)
  if (level >= kAvx512) return kAvx512QuantizedKernels;
  if (level == kAvx2) return kAvx2QuantizedKernels;
#endif
  return kPortableQuantizedKernels;
}

}  // namespace fa::cpu
