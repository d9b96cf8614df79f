#include "host/run/quantized.h"

#if defined(FA_CUDA) || defined(FA_HIP)

#include "core/quant/quantize.h"
#include "host/error.h"
#include "portable/quantizer/quantizer.h"

namespace fa {
namespace {

// A round of paged keys has room for this many of the longest requests, and for at least this many rows.
constexpr int64_t kRequestsPerRound = 4;
constexpr int64_t kLeastRoundRows = 65536;

template <class Element>
Element* new_array(const Launch& launch, int64_t count) {
  return static_cast<Element*>(launch.workspace->allocate(count * sizeof(Element)));
}

// Allocates the arrays of the queries' side or of the keys'.
class Side {
 public:
  // No array is empty, so that a kernel can describe it to the hardware.
  Side(const char* name, int64_t rows, int heads, const Launch& launch)
      : rows_(static_cast<int>(max_of<int64_t>(rows, kOperandRows))), heads_(heads), launch_(launch) {
    FA_REQUIRE(rows <= INT32_MAX, "quantizing this call needs ", rows, " rows of ", name,
               " for each head, over the limit of ", INT32_MAX, "; split the batch");
  }

  int rows() const { return rows_; }
  QuantizedOperand scales_only(int row_bytes) const { return {nullptr, new_scales(), rows_, row_bytes}; }
  QuantizedOperand data_only(int row_bytes) const { return {new_data(row_bytes), nullptr, rows_, row_bytes}; }
  QuantizedOperand operand(int row_bytes) const { return {new_data(row_bytes), new_scales(), rows_, row_bytes}; }

  template <class Element>
  PerRow<Element> per_row(int heads) const {
    return {new_array<Element>(launch_, int64_t{heads} * rows_), rows_};
  }

 private:
  uint8_t* new_data(int row_bytes) const { return new_array<uint8_t>(launch_, int64_t{heads_} * rows_ * row_bytes); }
  float* new_scales() const { return new_array<float>(launch_, int64_t{heads_} * rows_ / kScaleRows); }

  int rows_, heads_;
  const Launch& launch_;
};

Side query_side(const Problem& problem, const Launch& launch) {
  return {"queries", query_slots(problem.geometry, kOperandRows).count() * kOperandRows, problem.heads, launch};
}

Side key_side(const Problem& problem, const Launch& launch) {
  return {"keys", key_slots(problem.geometry, kOperandRows).count() * kOperandRows, problem.heads_k, launch};
}

OperandFormat format_of(const KernelInfo& kernel) { return {kernel.scheme, kernel.dtype, kernel.head_dim}; }

// Hopper's kernel has one warp to spare for transposing V, which keeps ahead if each key serves many queries.
bool can_transpose_v(const KernelInfo& kernel, const Problem& problem) {
  constexpr int kLeastQueriesPerKey = 1024;
  const Geometry& geometry = problem.geometry;
  return kernel.arch == Arch::kSm90 && !geometry.cu_seqlens_q && !geometry.cu_seqlens_k &&
         int64_t{geometry.rows_q} * problem.group_size() >= kLeastQueriesPerKey;
}

// The host does not know the requests' lengths, so it launches the rounds that the longest possible batch would need.
struct PagedPlan {
  int longest;  // keys of a request
  int64_t stride, rows, rounds;

  explicit PagedPlan(const Problem& problem) {
    const Geometry& geometry = problem.geometry;
    longest = round_up(problem.decode_over_k > 0 ? problem.decode_over_k : max_of(geometry.rows_k, 1), kOperandRows);
    const int64_t most_prefills =
        geometry.cu_seqlens_q ? min_of(geometry.batch, geometry.rows_q / (problem.decode_len_q + 1)) : geometry.batch;
    const int64_t worst = max_of<int64_t>(most_prefills, 1) * longest;
    stride = min_of(worst, max_of(kRequestsPerRound * longest, kLeastRoundRows));
    rows = min_of(worst, stride + longest - kOperandRows);
    rounds = ceil_div(worst, stride);
  }
};

ForwardOperands new_forward_operands(const OperandFormat& format, const Problem& problem, const Side& keys,
                                     bool in_place, const Launch& launch) {
  const Side queries = query_side(problem, launch);
  const int row_bytes = rotated_row_bytes(format.scheme, format.width);
  ForwardOperands operands{};
  operands.format = format;
  operands.in_place = in_place;
  operands.q = in_place ? queries.scales_only(row_bytes) : queries.operand(row_bytes);
  operands.k = in_place ? keys.scales_only(row_bytes) : keys.operand(row_bytes);
  operands.terms = queries.per_row<QueryTerms>(problem.heads);
  operands.v = keys.data_only(format.width);
  operands.v_scales = new_array<float>(launch, int64_t{problem.geometry.batch} * problem.heads_k * format.width);
  if (format.scheme == Scheme::kSageMxfp4) {
    operands.q_exponents = queries.data_only(format.width / kMxChannels);
    operands.k_exponents = keys.data_only(format.width / kMxChannels);
    operands.key_bias = keys.per_row<float>(problem.heads);
  }
  return operands;
}

BackwardOperands new_backward_operands(const KernelInfo& kernel, const Problem& problem, const Launch& launch) {
  const OperandFormat format = format_of(kernel);
  const Side queries = query_side(problem, launch), keys = key_side(problem, launch);
  BackwardOperands operands{};
  operands.format = format;
  for (QuantizedOperand* operand : {&operands.q, &operands.q_transposed, &operands.dout})
    *operand = queries.operand(format.width);
  for (QuantizedOperand* operand : {&operands.k, &operands.v}) *operand = keys.operand(format.width);
  if (kernel.wide_dq) {
    operands.k_bf16 = keys.data_only(2 * format.width);
  } else {
    operands.k_transposed = keys.operand(format.width);
  }
  operands.dout_transposed = queries.data_only(format.width);
  operands.dout_transposed.scales = operands.dout.scales;
  operands.offset = queries.per_row<float>(problem.heads);
  operands.delta = queries.per_row<float>(problem.heads);
  return operands;
}

}  // namespace

void run_quantized_forward(const KernelInfo& kernel, const Problem& problem, DType q_dtype, const Launch& launch) {
  const Geometry& geometry = problem.geometry;
  const OperandFormat format = format_of(kernel);
  const bool verbatim = format.scheme == Scheme::kFp8 && q_dtype == format.fp8 && problem.kv_dtype == format.fp8;
  const auto fill = verbatim ? portable::rearrange_fp8 : portable::quantize_forward;
  const PagedPlan plan(problem);
  const bool paged = geometry.block_table;
  const Side keys = paged ? Side("keys", plan.rows, problem.heads_k, launch) : key_side(problem, launch);
  ForwardOperands operands = new_forward_operands(format, problem, keys, verbatim && !paged, launch);

  portable::Quantizer quantizer{problem,      q_dtype, Divisor::of(problem.group_size()),
                                format.width, false,   paged ? plan.longest : geometry.rows_k};
  if (!verbatim) {
    portable::gather_statistics(quantizer, {format.scheme == Scheme::kSageMxfp4, centers_keys(problem), true}, launch);
  }
  if (!paged) {
    operands.kernel_transposes_v = operands.in_place && can_transpose_v(kernel, problem);
    if (!operands.kernel_transposes_v) fill(quantizer, operands, nullptr, launch);
    return kernel.launcher.quantized_forward(problem, operands, launch);
  }

  portable::PagedRound round{0, static_cast<int>(plan.stride), keys.rows()};
  round.boundaries = new_array<int32_t>(launch, geometry.batch + 1);
  operands.paged_rows_k = round.first_rows = new_array<int32_t>(launch, geometry.batch);
  for (; round.number < plan.rounds; ++round.number) {
    portable::lay_out_round(quantizer, round, launch);
    fill(quantizer, operands, &round, launch);
    kernel.launcher.quantized_forward(problem, operands, launch);
  }
}

void run_quantized_backward(const KernelInfo& kernel, const Problem& problem, const Gradients& gradients,
                            const Launch& launch) {
  const BackwardOperands operands = new_backward_operands(kernel, problem, launch);
  portable::Quantizer quantizer{
      problem, problem.dtype, Divisor::of(problem.group_size()), operands.format.width, true, problem.geometry.rows_k};
  portable::gather_statistics(quantizer, {false, centers_keys(problem), false}, launch);
  portable::quantize_backward(quantizer, gradients, operands, launch);
  kernel.launcher.quantized_backward(problem, gradients, operands, launch);
}

}  // namespace fa

#endif
