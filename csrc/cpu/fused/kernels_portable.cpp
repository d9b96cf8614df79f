// The fused kernels for any processor.
#include "cpu/fused/kernels.h"

const fa::cpu::FusedKernels fa::cpu::kPortableFusedKernels = fused_kernel_table();
