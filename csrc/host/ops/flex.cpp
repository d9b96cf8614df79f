// The private ops under flex_attention: _block_table, _score_fwd and _score_bwd_into.
#include <torch/csrc/stable/library.h>

#include "host/error.h"
#include "host/ops/attention.h"
#include "host/run/attend.h"
#include "host/run/call.h"
#include "host/run/score_function.h"
#include "portable/block_table.h"

namespace fa {
namespace {

void block_table(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  const Tensor table = stack.take_tensor();
  std::vector<Tensor> lists;
  OptionalTensor slots, complete;
  stack.take(lists, slots, complete);
  FA_REQUIRE(table.dim() == 4 && (lists.size() == 2 || lists.size() == 4) && !slots == !complete,
             "_block_table takes a table of 4 dimensions, one or two pairs of lists, and slots together with complete");
  FA_REQUIRE(table.numel() <= INT32_MAX, "block_mask has ", table.numel(), " blocks; the limit is ", INT32_MAX);
  if (table.numel() == 0 || checks_only()) return;

  Call call(table);
  const Shape shape = shape_of(table);
  const auto bind = [&](const Tensor& tensor, int64_t width, bool writable = false) {
    require_indices("block_mask", tensor, "query", table, {shape[0], shape[1], shape[2], width});
    return call.in_place(writable || has_adjacent_channels(tensor) ? tensor : fa::contiguous(tensor), writable);
  };
  const auto bind_lists = [&](size_t first) -> BlockTableJob::Lists {
    if (first >= lists.size()) return {};
    const int64_t width = lists[first + 1].size(lists[first + 1].dim() - 1);
    return {bind(lists[first], 1), bind(lists[first + 1], width), static_cast<int>(min_of<int64_t>(width, kMaxLength))};
  };
  const auto size = [&](int axis) { return static_cast<int>(shape[axis]); };
  require_indices("complete", complete, "query", table, {});
  const BlockTableJob job{bind_lists(0),
                          bind_lists(2),
                          slots ? bind(*slots, shape[3]) : Strided{},
                          complete ? static_cast<int32_t*>(call.in_place(*complete, true).data) : nullptr,
                          bind(table, shape[3], true),
                          size(0),
                          size(1),
                          size(2),
                          size(3)};
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!call.on_cpu()) return portable::fill_block_table(job, call.launch());
#endif
  for (int64_t number = 0; number < job.count(); ++number) job.fill(job.row(number), 0, 1, [] {});
}

void take_score_function(OpStack& stack, ScoreArguments& score, AttentionArguments& arguments) {
  stack.take(score.kernels, score.captured, score.numbers, score.sums);
  arguments.take_options(stack);
  arguments.bind_score_function = [&](Call& call, Problem& problem) {
    bind_score_function(call, score, arguments.q, problem);
  };
}

void score_fwd(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  ScoreArguments score;
  take_score_function(stack, score, arguments);
  const Problem problem = validate(arguments);
  const Tensor out = new_out(arguments);
  stack.give(out, attend(arguments, problem, out));
}

void score_bwd_into(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  BackwardTensors tensors;
  stack.take(tensors.dout, tensors.dlse, tensors.out, tensors.lse, tensors.dq, tensors.dk, tensors.dv);
  ScoreArguments score;
  take_score_function(stack, score, arguments);
  differentiate(arguments, tensors);
}

}  // namespace
}  // namespace fa

// The function's library, its run-time values, and where its tensors' gradients are summed.
#define FA_SCORE_SCHEMA ", int kernels, Tensor[] captured, int[] numbers, Tensor(s!)[] sums" FA_OPTIONS_SCHEMA

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  m.def("_block_table(Tensor(a!) table, Tensor[] lists, Tensor? slots, Tensor(b!)? complete) -> ()");
  m.def("_score_fwd(Tensor q, Tensor k, Tensor v" FA_SCORE_SCHEMA ") -> (Tensor, Tensor)");
  m.def(
      "_score_bwd_into(Tensor q, Tensor k, Tensor v, Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor(a!) dq, "
      "Tensor(b!) dk, Tensor(c!) dv" FA_SCORE_SCHEMA ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) {
  m.impl("_block_table", &fa::block_table);
  m.impl("_score_fwd", &fa::score_fwd);
  m.impl("_score_bwd_into", &fa::score_bwd_into);
}
