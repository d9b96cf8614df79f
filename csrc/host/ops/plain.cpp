// The ops _plain_fwd and _plain_bwd, for flash_attn/_dispatch/shortcut.py.
//
// The dispatcher spends time on every argument of an op, given or not. These take the options that are numbers as one
// tensor, which the caller makes once for many calls.
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "host/error.h"
#include "host/ops/attention.h"
#include "host/run/attend.h"

namespace fa {
namespace {

// `numbers` has an entry for each row of the option table, and NaN where an option has its default.
void take_plain_options(OpStack& stack, Options& options) {
  const Tensor numbers = stack.take_tensor();
  FA_REQUIRE(numbers.is_cpu() && numbers.is_contiguous() && numbers.scalar_type() == ScalarType::Double &&
                 numbers.numel() == int64_t{std::size(kOptionTable)},
             "numbers must be ", std::size(kOptionTable), " adjacent float64 on the CPU");
  const double* next = static_cast<const double*>(numbers.const_data_ptr());
  Options::for_each(options, [&](const OptionInfo& info, auto& member) {
    const double number = *next++;
    FA_REQUIRE(std::isnan(number) || set_number(member, number), info.name, " is not a number");
  });
  stack.take(options.cu_seqlens_q, options.cu_seqlens_k, options.max_seqlen_q, options.max_seqlen_k);
}

void plain_fwd(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  take_plain_options(stack, arguments);
  const Problem problem = validate(arguments);
  const Tensor out = new_out(arguments);
  stack.give(out, attend(arguments, problem, out));
}

void plain_bwd(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  const Tensor out = stack.take_tensor(), lse = stack.take_tensor(), dout = stack.take_tensor();
  take_plain_options(stack, arguments);
  const Tensor dq = new_gradient(arguments.q), dk = new_gradient(arguments.k), dv = new_gradient(arguments.v);
  differentiate(arguments, {dout, std::nullopt, out, lse, dq, dk, dv});
  stack.give(dq, dk, dv);
}

}  // namespace
}  // namespace fa

#define FA_PLAIN_OPTIONS \
  "Tensor numbers, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int max_seqlen_q=0, int max_seqlen_k=0"

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  m.def("_plain_fwd(Tensor q, Tensor k, Tensor v, " FA_PLAIN_OPTIONS ") -> (Tensor, Tensor)");
  m.def("_plain_bwd(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, " FA_PLAIN_OPTIONS
        ") -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_plain_fwd", &fa::plain_fwd);
  m.impl("_plain_bwd", &fa::plain_bwd);
}
