// The fused kernels for AVX2, with FMA and F16C.
#include "cpu/fused/kernels.h"

const fa::cpu::FusedKernels fa::cpu::kAvx2FusedKernels = fused_kernel_table();
