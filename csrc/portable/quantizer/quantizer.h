// The memory-bound passes that write the quantized operands of core/quant/operands.h. One gathers statistics, and one
// writes every operand.
#pragma once

#include "core/quant/operands.h"
#include "core/util/divisor.h"
#include "host/launch.h"

namespace fa::portable {

// One value for each channel of a (sequence, head), in a few parts that the second pass combines.
struct Statistic {
  float* parts;  // null if not gathered
  TileSlots slots;
};

struct Quantizer {
  Problem problem;
  DType q_dtype;
  Divisor group;  // query heads for each KV head
  int width;
  bool backward;
  int longest_k;  // no sequence that is quantized has more keys
  Statistic q_sum, k_sum, v_amax;
};

// Paged keys are laid end to end, `stride` rows in each round. A request belongs to the round in which it starts.
struct PagedRound {
  int number, stride;
  int rows;             // of the operands: enough for the last request to overhang the stride
  int32_t* boundaries;  // (batch + 1): the stretch of the operands that each request covers
  int32_t* first_rows;  // (batch): ForwardOperands::paged_rows_k
};

struct WantedStatistics {
  bool q_sum, k_sum, v_amax;
};

// Allocates and fills these members of `quantizer`.
void gather_statistics(Quantizer& quantizer, WantedStatistics wanted, const Launch& launch);

void lay_out_round(const Quantizer& quantizer, const PagedRound& round, const Launch& launch);

// `round` is null unless the keys are paged. The first round quantizes the queries of all.
void quantize_forward(const Quantizer& quantizer, const ForwardOperands& operands, const PagedRound* round,
                      const Launch& launch);

// The same for inputs that already have the operands' encoding, and keep their values. It needs no statistics.
void rearrange_fp8(const Quantizer& quantizer, const ForwardOperands& operands, const PagedRound* round,
                   const Launch& launch);

// Also fills gradients.delta.
void quantize_backward(const Quantizer& quantizer, const Gradients& gradients, const BackwardOperands& operands,
                       const Launch& launch);

}  // namespace fa::portable
