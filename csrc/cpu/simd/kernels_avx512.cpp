// The kernels for AVX-512.
#include "cpu/quant/kernel_table.h"
#include "cpu/simd/kernel_table.h"

const fa::cpu::Kernels fa::cpu::kAvx512Kernels = kernel_table<Fp32Operands>();
const fa::cpu::QuantizedKernels fa::cpu::kAvx512QuantizedKernels = quantized_kernel_table();
