// The kernels for AVX2, with FMA and F16C.
#include "cpu/quant/kernel_table.h"
#include "cpu/simd/kernel_table.h"

const fa::cpu::Kernels fa::cpu::kAvx2Kernels = kernel_table<Fp32Operands>();
const fa::cpu::QuantizedKernels fa::cpu::kAvx2QuantizedKernels = quantized_kernel_table();
