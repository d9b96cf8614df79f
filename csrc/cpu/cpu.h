// The CPU back end's entry points. They take any head size and any alignment.
#pragma once

#include "core/quant/operands.h"

namespace fa::cpu {

// A pool of `count` threads. `run` calls `task` once for each index in [0, tasks) and returns when all are done.
struct Threads {
  int count;
  void (*run)(int64_t tasks, void (*task)(void* context, int64_t index), void* context);
};

// num_splits divides the keys of sequences with few queries among threads; 0 chooses. With 1, a sequence's bits depend
// neither on its batch nor on the number of threads.
void forward(const Problem& problem, int num_splits, const Threads& threads);

// Fills delta, dq, dk and dv. The same call on the same number of threads always gives the same bits.
void backward(const Problem& problem, const Gradients& gradients, const Threads& threads);

// The same passes on operands and P rounded as a GPU rounds them, with E4M3 in the OCP encoding. Sequences that
// are left_to_decode() stay exact.
void quantized_forward(const Problem& problem, Scheme scheme, const Threads& threads);
void quantized_backward(const Problem& problem, const Gradients& gradients, const Threads& threads);

// "portable", "avx2", "avx512", "avx512bf16" or "amx": the processor's best, or FLASH_ATTN_CPU_ISA if that names a
// lesser one. Like the two passes, it throws std::invalid_argument if that variable holds another word.
const char* instruction_set();

}  // namespace fa::cpu
