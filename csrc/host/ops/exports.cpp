#include "host/ops/exports.h"

#include "host/args/arguments.h"
#include "host/error.h"
#include "host/plan/planner.h"
#include "host/plan/tuning.h"
#include "host/run/call.h"
#include "host/run/runtime.h"

namespace fa {
namespace {

const char* keep(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

int bounded(int64_t count) { return static_cast<int>(clamp_to<int64_t>(count, 0, kMaxLength)); }

// The planner asks only whether a pointer is set, so these stand in for every array.
Problem problem_of(const FlashAttnQuestion& question) {
  static const int32_t indices = 0;
  static const int64_t seed = 0;
  static const float slope = 0;
  Problem problem{};
  const DType q_dtype = static_cast<DType>(question.dtype);
  problem.dtype = is_fp8(q_dtype) ? DType::kBf16 : q_dtype;
  problem.kv_dtype = static_cast<DType>(question.kv_dtype);
  problem.heads = bounded(question.heads);
  problem.heads_k = bounded(question.heads_k);
  problem.head_dim = bounded(question.head_dim);
  problem.head_dim_v = bounded(question.head_dim_v);
  problem.window = window_of(question.causal, question.window_left, question.window_right);
  problem.scale = 1;
  problem.softcap = question.softcap ? 1 : 0;
  if (question.alibi) problem.alibi_slopes.data = &slope;
  if (question.dropout) problem.dropout.rng_state = &seed;

  Geometry& geometry = problem.geometry;
  geometry.batch = geometry.entries_k = bounded(question.batch);
  geometry.rows_q = geometry.max_len_q = bounded(question.seqlen_q);
  geometry.rows_k = geometry.max_len_k = bounded(question.seqlen_k);
  geometry.page_size = bounded(question.page_size);
  if (question.page_size > 0) geometry.block_table = &indices;
  if (question.varlen) {
    geometry.cu_seqlens_q = geometry.cu_seqlens_k = &indices;
    geometry.rows_q = bounded(int64_t{geometry.batch} * geometry.rows_q);
    if (!geometry.block_table) geometry.rows_k = bounded(int64_t{geometry.batch} * geometry.rows_k);
  }
  return problem;
}

std::string explain(const char* card, const FlashAttnQuestion& question) {
  const std::optional<Arch> arch = arch_for(card);
  if (!arch) return join("refused ", unsupported_card_message(card));
  const Problem problem = problem_of(question);
  const Precision precision{question.quantization ? scheme_named(question.quantization) : Scheme::kExact,
                            static_cast<DType>(question.dtype)};
  const Plan plan = question.backward ? plan_backward(*arch, problem, precision, question.deterministic)
                                      : plan_forward(*arch, problem, precision, bounded(question.num_splits));
  if (!plan.refusal.empty()) return join("refused ", plan.refusal);
  if (*arch == Arch::kCpu) {
    return join("kernel cpu_", question.quantization ? "quantised_" : "", question.backward ? "backward_" : "forward_",
                cpu::instruction_set(), " 0 0 1\n");
  }
  std::string text;
  for (const KernelInfo* kernel : plan.kernels()) {
    text +=
        join("kernel ", kernel->name, " ", kernel->block_q, " ", kernel->block_k, " ", kernel->launcher.built(), "\n");
  }
  return text;
}

std::string build_info() {
  std::string text =
      join("runtime ", runtime::name(), "\nemulated ", runtime::emulated(), "\ncpu_isa ", cpu::instruction_set(), "\n");
  for (const KernelInfo& kernel : kernel_table()) {
    if (kernel.launcher.built()) text += join("kernel ", kernel.name, "\n");
  }
  return text;
}

// An exception must not cross into ctypes.
template <class Answer>
const char* answer_or_refuse(Answer answer) {
  try {
    return keep(answer());
  } catch (const std::exception& error) {
    return keep(join("refused ", error.what()));
  }
}

}  // namespace
}  // namespace fa

const char* flash_attn_explain(const char* arch, const FlashAttnQuestion* question) {
  return fa::answer_or_refuse([&] { return fa::explain(arch, *question); });
}

const char* flash_attn_build_info() { return fa::answer_or_refuse(fa::build_info); }

int flash_attn_add_preference(const char* kernel, int causal, int64_t shortest, int64_t longest) {
  return fa::add_preference(kernel, causal, shortest, longest);
}

void flash_attn_clear_preferences() { fa::clear_preferences(); }

void flash_attn_set_checks_only(int on) { fa::checks_only() = on != 0; }
