// Gathers the kernels below 16 bits, compiled for the including file's instruction set.
#pragma once

#include "cpu/backward/kernel.h"
#include "cpu/forward/kernel.h"
#include "cpu/quant/measure.h"
#include "cpu/quant/quantizer.h"

namespace fa::cpu {
namespace {

using QuantizedForward = Forward<Fp32Operands, ForwardQuantizer>;
using QuantizedBackward = Backward<Fp32Operands, BackwardQuantizer>;

void measure(const Problem& problem, const Gradients* gradients, const Tile& tile, const Statistics& statistics,
             void* scratch) {
  static_cast<Measure*>(scratch)->run(problem, gradients, tile, statistics);
}

void quantized_forward_tile(const Problem& problem, const Tile& tile, const Statistics& statistics, void* scratch) {
  QuantizedForward& forward = *static_cast<QuantizedForward*>(scratch);
  forward.quantizer.begin(statistics);
  forward.run(problem, tile, keys_of_tile(problem, tile), nullptr);
}

void quantized_backward_tile(const Problem& problem, const Gradients& gradients, const Tile& tile,
                             const Statistics& statistics, Share share, KeySums sums, void* scratch) {
  QuantizedBackward& backward = *static_cast<QuantizedBackward*>(scratch);
  backward.quantizer.begin(statistics);
  backward.run(problem, gradients, tile, share, sums);
}

constexpr QuantizedKernels quantized_kernel_table() {
  return {sizeof(Measure), sizeof(QuantizedForward), sizeof(QuantizedBackward),
          measure,         quantized_forward_tile,   quantized_backward_tile};
}

}  // namespace
}  // namespace fa::cpu
