// An attention call's arguments as torch passes them, and the one validation that every op and back end shares.
#pragma once

#include "host/args/tensor.h"
#include "host/plan/planner.h"

namespace fa {

class Call;

// Takes a boxed op's arguments off its stack, in the schema's order, and puts the results there.
class OpStack {
 public:
  explicit OpStack(StableIValue* stack) : stack_(stack) {}

  template <class... Values>
  void take(Values&... values) {
    ((values = torch::stable::detail::to<Values>(stack_[next_++])), ...);
  }
  Tensor take_tensor() { return torch::stable::detail::to<Tensor>(stack_[next_++]); }

  template <class... Results>
  void give(const Results&... results) {
    int slot = 0;
    ((stack_[slot++] = torch::stable::detail::from(results)), ...);
  }

 private:
  StableIValue* stack_;
  int next_ = 0;
};

struct AttentionArguments {
  Tensor q, k, v;
  std::optional<double> softmax_scale = {};
  bool causal = false;
  int64_t window_left = -1, window_right = -1;
  double softcap = 0;
  OptionalTensor alibi_slopes = {}, sink = {};
  double dropout_p = 0;
  OptionalTensor rng_state = {};
  bool deterministic = false;
  OptionalTensor cu_seqlens_q = {}, cu_seqlens_k = {};
  int64_t max_seqlen_q = 0, max_seqlen_k = 0;
  OptionalTensor seqused_k = {};
  OptionalTensor q_descale = {}, k_descale = {}, v_descale = {};
  OptionalTensor leftpad_k = {}, block_table = {}, cache_batch_idx = {};
  int64_t num_splits = 0;
  std::optional<std::string> quantization = {};
  ScalarType widened_dtype = ScalarType::BFloat16;  // of out, when q is FP8
  bool cache = false;  // k and v are caches: they may have spare entries, and the arguments go by other names

  const char* k_name() const { return cache ? "k_cache" : "k"; }
  const char* v_name() const { return cache ? "v_cache" : "v"; }
  const char* seqused_name() const { return cache ? "cache_seqlens" : "seqused_k"; }
  const char* leftpad_name() const { return cache ? "cache_leftpad" : "leftpad_k"; }

  void take_options(OpStack& stack) {
    stack.take(softmax_scale, causal, window_left, window_right, softcap, alibi_slopes, sink, dropout_p, rng_state,
               deterministic, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k);
  }
  void take_descales(OpStack& stack) { stack.take(q_descale, k_descale, v_descale); }
};

constexpr int kMaxSplits = 128;

Window window_of(bool causal, int64_t left, int64_t right);

// Checks all that the host can see, and returns the problem's sizes and scalars. Its pointers are still null.
Problem validate(const AttentionArguments& arguments);
Precision precision_of(const AttentionArguments& arguments);

// Under FLASH_ATTN_CHECK=1, copies the index arrays to the host and names the first bad value.
void check_device_values(const AttentionArguments& arguments, const Problem& problem);

ScalarType out_dtype(const AttentionArguments& arguments);
Shape out_shape(const AttentionArguments& arguments);
Shape lse_shape(const AttentionArguments& arguments);
Tensor new_out(const AttentionArguments& arguments);
Tensor new_lse(const AttentionArguments& arguments);

// Sets the pointers to the index arrays and per-head values: enough for the planner.
void bind_options(Call& call, const AttentionArguments& arguments, Problem& problem);
// A copy of an FP8 tensor in out's dtype, which holds every value exactly; any other tensor as it is.
Tensor widened(const AttentionArguments& arguments, const Tensor& tensor);
// Sets k and v, and pads the head sizes to what the kernels take.
void bind_keys(Call& call, const AttentionArguments& arguments, bool widens, Problem& problem);

}  // namespace fa
