// Divides each op's items evenly among the threads.
#include "cpu/fused/fused.h"

#include <string_view>
#include <vector>

namespace fa::cpu {
namespace {

using namespace fused;

constexpr int64_t kLeastElementsPerTask = 1 << 15;
constexpr int kWidestVector = 16;

// Memory bounds these ops before AVX2 does, so there are no kernels for wider vectors.
const FusedKernels& kernels() {
#if defined(__x86_64__)
  if (std::string_view(instruction_set()) != "portable") return kAvx2FusedKernels;
#endif
  return kPortableFusedKernels;
}

class Tasks {
 public:
  Tasks(int64_t items, int item_width, int scratch_width, const Threads& threads)
      : threads_(threads),
        items_(items),
        count_(clamp_to<int64_t>(items * item_width / kLeastElementsPerTask, 1, min_of<int64_t>(threads.count, items))),
        pitch_(round_up(scratch_width, kWidestVector)),
        scratch_(count_ * FusedTask::kScratchRows * pitch_) {}

  int64_t count() const { return count_; }
  FusedTask operator[](int64_t task) {
    return {items_ * task / count_, items_ * (task + 1) / count_, &scratch_[task * FusedTask::kScratchRows * pitch_],
            pitch_};
  }

  template <class Call>
  void run(void (*kernel)(const Call&, const FusedTask&), const Call& call) {
    auto body = [&](int64_t task) { kernel(call, (*this)[task]); };
    threads_.run(count_, [](void* context, int64_t task) { (*static_cast<decltype(body)*>(context))(task); }, &body);
  }

 private:
  const Threads& threads_;
  int64_t items_, count_, pitch_;
  std::vector<float> scratch_;
};

}  // namespace

void run(const Activation& call, const Threads& threads) {
  const int span = min_of(call.width, kSpan);
  Tasks(int64_t{call.rows} * ceil_div(call.width, kSpan), span, span, threads).run(kernels().activation, call);
}

void run(const CrossEntropyForward& call, const Threads& threads) {
  Tasks(call.rows, call.width, kSpan, threads).run(kernels().cross_entropy, call);
}

void run(const CrossEntropyBackward& call, const Threads& threads) {
  Tasks(call.rows, call.width, kSpan, threads).run(kernels().cross_entropy_backward, call);
}

void run(const MergeForward& call, const Threads& threads) {
  Tasks(call.rows, call.width, call.width, threads).run(kernels().merge, call);
}

void run(const MergeBackward& call, const Threads& threads) {
  Tasks(call.rows, call.width, call.width, threads).run(kernels().merge_backward, call);
}

void run(const NormForward& call, const Threads& threads) {
  Tasks(call.rows, call.width, call.width, threads).run(kernels().norm, call);
}

void run(const NormBackward& call, const Threads& threads) {
  Tasks tasks(call.rows, call.width, call.width, threads);
  tasks.run(kernels().norm_backward, call);
  for (int parameter = 0; parameter < NormBackward::kParameters; ++parameter) {
    if (!call.dparameters[parameter]) continue;
    float* total = tasks[0].row(parameter);
    for (int64_t task = 1; task < tasks.count(); ++task) {
      const float* sums = tasks[task].row(parameter);
      for (int column = 0; column < call.width; ++column) total[column] += sums[column];
    }
    for (int column = 0; column < call.width; ++column) call.dparameters[parameter][0].set(column, total[column]);
  }
}

}  // namespace fa::cpu
