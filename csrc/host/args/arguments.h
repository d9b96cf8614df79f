// An attention call's arguments as torch passes them, and the one validation that every op and back end shares.
#pragma once

#include <functional>

#include "host/args/option_table.h"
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

// The table's types and defaults, in C++.
namespace option {
using Bool = bool;
using Int = int64_t;
using SymInt = int64_t;
using Float = double;
using OptionalFloat = std::optional<double>;
using OptionalString = std::optional<std::string>;
using fa::OptionalTensor;
constexpr bool False = false;
constexpr std::nullopt_t None = std::nullopt;

struct Options {
#define FA_MEMBER(name, type, value, ...) type name = value;
  FA_OPTIONS(FA_MEMBER)
#undef FA_MEMBER

  // Calls visit(info, member) for each option, in the table's order.
  template <class Self, class Visit>
  static void for_each(Self& options, Visit visit) {
    const OptionInfo* info = kOptionTable;
#define FA_VISIT(name, ...) visit(*info++, options.name);
    FA_OPTIONS(FA_VISIT)
#undef FA_VISIT
  }

  void take_options(OpStack& stack) {
    for_each(*this, [&](const OptionInfo&, auto& value) { stack.take(value); });
  }
};
}  // namespace option

using option::Options;

// Sets an option from a double, or returns false if it is a tensor or a string.
template <class Member>
bool set_number(Member& member, double number) {
  constexpr double kLargestInteger = 0x1p62;
  if constexpr (std::is_integral_v<Member>) {
    member = static_cast<Member>(clamp_to(number, -kLargestInteger, kLargestInteger));
  } else if constexpr (std::is_same_v<Member, option::Float> || std::is_same_v<Member, option::OptionalFloat>) {
    member = number;
  } else {
    return false;
  }
  return true;
}

struct AttentionArguments : Options {
  // Takes q, k and v.
  explicit AttentionArguments(OpStack& stack)
      : q(stack.take_tensor()), k(stack.take_tensor()), v(stack.take_tensor()) {}

  Tensor q, k, v;
  ScalarType widened_dtype = ScalarType::BFloat16;  // of out, when q is FP8
  bool cache = false;  // k and v are caches: they may have spare entries, and the arguments go by other names
  std::function<void(Call&, Problem&)> bind_score_function;  // empty without one

  const char* k_name() const { return cache ? "k_cache" : "k"; }
  const char* v_name() const { return cache ? "v_cache" : "v"; }
  const char* seqused_name() const { return cache ? "cache_seqlens" : "seqused_k"; }
  const char* leftpad_name() const { return cache ? "cache_leftpad" : "leftpad_k"; }
};

constexpr int kMaxSplits = 128;

// Checks all that the host can see, and returns the problem's sizes and scalars. Its pointers are still null.
Problem validate(const AttentionArguments& arguments);
// The part of that which needs no tensor, given the problem's head size.
void validate_scalars(const Options& options, Problem& problem);
// Throws if an option is in use that has no backward pass.
void require_differentiable(const Options& options);
// Whether `part` is a view of the tensor's first channels, as MLA's V is of its K.
bool begins_with(const Tensor& tensor, const Tensor& part);
void validate_latent(const AttentionArguments& arguments, const Problem& problem);
// With gather_kv_indices, each query becomes a paged sequence of its own. These give what is left of the options then,
// or throw if one cannot be honoured, and the problem as the planner must see it.
Options options_by_query(const Options& options);
Problem problem_by_query(const Options& options, Problem problem);
Precision precision_of(const Options& options, DType q_dtype);
Precision precision_of(const AttentionArguments& arguments);

// Under FLASH_ATTN_CHECK=1, copies the index arrays to the host and names the first bad value.
void check_device_values(const AttentionArguments& arguments, const Problem& problem);

ScalarType out_dtype(const AttentionArguments& arguments);
Shape out_shape(const AttentionArguments& arguments);
Shape lse_shape(const AttentionArguments& arguments);
Tensor new_out(const AttentionArguments& arguments);
Tensor new_lse(const AttentionArguments& arguments);
// In the tensor's order of dimensions, provided that its channels are adjacent.
Tensor new_gradient(const Tensor& tensor);

// Sets the pointers to the index arrays and per-head values: enough for the planner. `reader` is a Call, or like one.
template <class Reader>
void point_at_options(Reader& reader, const Options& options, Problem& problem) {
  const auto indices = [&](const OptionalTensor& tensor) { return reader.template read_array<int32_t>(tensor); };
  Geometry& geometry = problem.geometry;
  geometry.cu_seqlens_q = indices(options.cu_seqlens_q);
  geometry.cu_seqlens_k = indices(options.cu_seqlens_k);
  geometry.seqused_q = indices(options.seqused_q);
  geometry.seqused_k = indices(options.seqused_k);
  geometry.leftpad_k = indices(options.leftpad_k);
  geometry.cache_batch_idx = indices(options.cache_batch_idx);
  geometry.block_table = indices(options.block_table);
  // An empty table has no address, and would pass for an absent one. It addresses no keys.
  if (options.block_table && !geometry.block_table) geometry.cu_seqlens_k = nullptr;
  problem.alibi_slopes = reader.read_heads(options.alibi_slopes);
  problem.sink = reader.read_heads(options.sink);
  problem.q_descale = reader.read_heads(options.q_descale);
  problem.k_descale = reader.read_heads(options.k_descale);
  problem.v_descale = reader.read_heads(options.v_descale);
  if (options.dropout_p > 0) problem.dropout.rng_state = reader.template read_array<int64_t>(options.rng_state);
}

// The same for a call that will run, whose boundaries it also puts in order.
void bind_options(Call& call, const AttentionArguments& arguments, Problem& problem);
// A copy of an FP8 tensor in out's dtype, which holds every value exactly; any other tensor as it is.
Tensor widened(const AttentionArguments& arguments, const Tensor& tensor);
// A bf16 copy of an fp32 tensor; any other tensor as it is.
Tensor narrowed(const Tensor& tensor);
AttentionArguments narrowed(AttentionArguments arguments);
// To what the kernels take. With `widens`, they read 16-bit copies of FP8 keys and values.
void pad_head_sizes(const Call& call, bool widens, Problem& problem);
// Sets k and v, for a problem whose head sizes are padded.
void bind_keys(Call& call, const AttentionArguments& arguments, bool widens, Problem& problem);

}  // namespace fa
