// The kernels for bf16 tensors on AMX, if the compiler knows it.
#include "cpu/kernels.h"

#if defined(__AMX_BF16__)
#include "cpu/amx_forward.h"
#include "cpu/kernel_table.h"

const fa::cpu::Kernels fa::cpu::kAmxKernels = kernel_table<AmxOperands, AmxForward>();
#else
const fa::cpu::Kernels fa::cpu::kAmxKernels = {};
#endif
