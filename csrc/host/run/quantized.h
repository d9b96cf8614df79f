// Attention below 16 bits on a GPU: allocates the operands, has the quantizer fill them, and runs the kernel.
#pragma once

#include "host/plan/kernel_table.h"

namespace fa {

// problem.dtype is out's. Under Scheme::kFp8, inputs that all have the kernel's own encoding keep their values.
void run_quantized_forward(const KernelInfo& kernel, const Problem& problem, DType q_dtype, const Launch& launch);

// Also fills gradients.delta.
void run_quantized_backward(const KernelInfo& kernel, const Problem& problem, const Gradients& gradients,
                            const Launch& launch);

}  // namespace fa
