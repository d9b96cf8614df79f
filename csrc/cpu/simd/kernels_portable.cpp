// The kernels for any processor.
#include "cpu/quant/kernel_table.h"
#include "cpu/simd/kernel_table.h"

const fa::cpu::Kernels fa::cpu::kPortableKernels = kernel_table<Fp32Operands>();
const fa::cpu::QuantizedKernels fa::cpu::kPortableQuantizedKernels = quantized_kernel_table();
