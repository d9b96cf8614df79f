#include "host/run/score_function.h"

#include <map>
#include <mutex>

#include "core/score_function/inputs.h"
#include "host/error.h"
#include "host/run/call.h"

namespace fa {
namespace {

score::Captured captured_tensor(Call& call, const Tensor& tensor) {
  FA_REQUIRE(tensor.dim() <= score::kMaxRank, "score_mod captures a tensor of shape ", text_of(shape_of(tensor)),
             "; it may have up to ", score::kMaxRank, " dimensions");
  score::Captured captured{static_cast<const char*>(call.in_place(tensor, false).data)};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    const int64_t size = tensor.size(axis), stride = size > 1 ? tensor.stride(axis) * tensor.element_size() : 0;
    FA_REQUIRE(size >= 1 && size <= INT32_MAX && (axis + 1 < tensor.dim() || stride <= UINT32_MAX),
               "score_mod captures a tensor of shape ", text_of(shape_of(tensor)),
               "; each size must be from 1 to 2^31 - 1, and the last stride under 4 GB");
    captured.sizes[axis] = static_cast<int>(size);
    captured.strides[axis] = stride;
  }
  return captured;
}

score::Sums sums_in(Call& call, const Tensor& sums) {
  if (sums.numel() == 0) return {};
  FA_REQUIRE(sums.numel() <= UINT32_MAX, "score_mod captures a tensor of ", sums.size(1),
             " elements that requires a gradient; the limit is 2^32 - 1");
  return {static_cast<float*>(call.in_place(sums, true).data), static_cast<uint32_t>(sums.size(1)),
          static_cast<uint32_t>(sums.size(0) - 1)};
}

}  // namespace

void bind_score_function(Call& call, const ScoreArguments& arguments, const Tensor& q, Problem& problem) {
  const auto* kernels = reinterpret_cast<const CompiledKernels*>(arguments.kernels);
  FA_REQUIRE(kernels->problem_bytes == sizeof(Problem),
             "the op library was built from other sources than the headers beside it; rebuild it");
  FA_REQUIRE(arguments.captured.size() <= score::kMaxTensors && arguments.numbers.size() <= score::kMaxNumbers,
             "score_mod reads ", arguments.captured.size(), " tensors and ", arguments.numbers.size(),
             " numbers; the limits are ", score::kMaxTensors, " and ", score::kMaxNumbers);
  const int64_t functions = int64_t{problem.geometry.batch} * problem.heads;
  FA_REQUIRE(functions <= kMaxLength, "with a score_mod, batch times heads may be up to ", kMaxLength);

  score::Inputs inputs{problem.scale};
  std::copy(arguments.numbers.begin(), arguments.numbers.end(), inputs.numbers);
  for (size_t place = 0; place < arguments.captured.size(); ++place) {
    require_same_device("a tensor that score_mod captures", arguments.captured[place], "query", q);
    inputs.tensors[place] = captured_tensor(call, arguments.captured[place]);
    if (place < arguments.sums.size()) inputs.tensors[place].sums = sums_in(call, arguments.sums[place]);
  }
  void* by_head = call.allocate(functions * kernels->function_bytes);
  if (functions > 0) kernels->prepare(inputs, by_head, problem.geometry.batch, problem.heads, call.launch());
  problem.score_function = {by_head, kernels};
}

Plan with_score_function(Plan plan, const Problem& problem) {
  const CompiledKernels* kernels = problem.score_function.kernels;
  if (!kernels) return plan;
  static std::mutex mutex;
  static std::map<const Launcher*, KernelInfo> stand_ins;
  const std::lock_guard lock(mutex);
  for (const KernelInfo** kernel : {&plan.forward, &plan.quantized, &plan.decode, &plan.backward, &plan.backward_dq}) {
    if (!*kernel) continue;
    const Launcher* launcher = kernels->launcher_for((*kernel)->name);
    FA_REQUIRE(launcher, "the score function was not compiled for ", (*kernel)->name);
    const auto [stand_in, added] = stand_ins.emplace(launcher, **kernel);
    if (added) stand_in->second.launcher = *launcher;
    *kernel = &stand_in->second;
  }
  return plan;
}

}  // namespace fa
