// The kernels on AMX, if the compiler knows it.
#include "cpu/kernels.h"

#if defined(__AMX_BF16__)
#include "cpu/amx/forward.h"
#include "cpu/amx/fp16.h"
#include "cpu/simd/kernel_table.h"

const fa::cpu::Kernels fa::cpu::kAmxKernels = kernel_table<AmxOperands, AmxForward>();
const fa::cpu::Kernels fa::cpu::kAmxFp16Kernels = backward_table<SplitOperands>();
#else
const fa::cpu::Kernels fa::cpu::kAmxKernels = {};
const fa::cpu::Kernels fa::cpu::kAmxFp16Kernels = {};
#endif
