// The kernels for bf16 tensors on AVX-512's bf16 dot products.
#include "cpu/simd/kernel_table.h"

const fa::cpu::Kernels fa::cpu::kAvx512Bf16Kernels = kernel_table<Bf16Operands>();
