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

Options options_of(const FlashAttnQuery& query) {
  const FlashAttnOption* next = query.options;
  Options options;
  Options::for_each(options, [&](const OptionInfo&, auto& member) {
    using Member = std::decay_t<decltype(member)>;
    const FlashAttnOption& value = *next++;
    if (!value.given) return;
    if constexpr (std::is_same_v<Member, OptionalTensor>) {
      member = Tensor();
    } else if constexpr (std::is_same_v<Member, option::OptionalString>) {
      member = value.text;
    } else {
      set_number(member, value.number);
    }
  });
  return options;
}

// The planner asks only whether a pointer is set, so one address stands in for every array.
struct Placeholders {
  template <class Element>
  const Element* read_array(const OptionalTensor& tensor) const {
    static const Element element{};
    return tensor ? &element : nullptr;
  }
  HeadValues read_heads(const OptionalTensor& tensor) const { return {read_array<float>(tensor), 0, 0}; }
};

// The options go through the code of a real call, so the planner sees what it would see there.
Problem problem_of(const FlashAttnQuery& query, const Options& options) {
  Problem problem{};
  const DType q_dtype = static_cast<DType>(query.dtype);
  problem.dtype = is_fp8(q_dtype) ? DType::kBf16 : q_dtype;
  problem.kv_dtype = static_cast<DType>(query.kv_dtype);
  problem.heads = bounded(query.heads);
  problem.heads_k = bounded(query.heads_k);
  problem.head_dim = bounded(query.head_dim);
  problem.head_dim_v = bounded(query.head_dim_v);
  validate_scalars(options, problem);
  Placeholders placeholders;
  point_at_options(placeholders, options, problem);
  static char any_tensor;
  if (options.attn_mask || options.qq_bias) problem.mask.data = &any_tensor;
  if (options.qq_bias || query.additive_mask) problem.mask.type = MaskType::kFp32;
  problem.mask.from_diagonal = options.qq_bias.has_value();
  problem.mask.over_cache = options.qq_bias || options.block_table || options.seqused_k;
  problem.block_mask.table = placeholders.read_array<int32_t>(options.block_mask);
  if (query.backward && query.bias_gradient) {
    (problem.mask.additive() ? problem.bias_gradient : problem.slope_gradient).data = &any_tensor;
  }

  Geometry& geometry = problem.geometry;
  geometry.batch = geometry.entries_k = bounded(query.batch);
  geometry.rows_q = geometry.max_len_q = bounded(query.seqlen_q);
  geometry.rows_k = geometry.max_len_k = bounded(query.seqlen_k);
  geometry.page_size = bounded(query.page_size);
  if (geometry.cu_seqlens_q) {
    geometry.rows_q = bounded(int64_t{geometry.batch} * geometry.rows_q);
    if (!geometry.block_table) geometry.rows_k = bounded(int64_t{geometry.batch} * geometry.rows_k);
  }
  return options.gather_kv_indices ? problem_by_query(options, problem) : problem;
}

std::string explain(const char* card, const FlashAttnQuery& query) {
  const std::optional<Arch> arch = arch_for(card);
  if (!arch) return join("refused ", unsupported_card_message(card));
  const Options options = options_of(query);
  const Problem problem = problem_of(query, options);
  const Precision precision = precision_of(options, static_cast<DType>(query.dtype));
  Plan plan = query.backward ? plan_backward(*arch, problem, precision, options.deterministic)
                             : plan_forward(*arch, problem, precision, bounded(options.num_splits));
  plan = leaving_margin(plan, *arch, problem, options.sm_margin);
  if (!plan.refusal.empty()) return join("refused ", plan.refusal);
  if (query.backward) require_differentiable(options);
  if (*arch == Arch::kCpu) {
    return join("kernel cpu_", options.quantization ? "quantised_" : "", query.backward ? "backward_" : "forward_",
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

std::string option_table() {
  std::string text;
  for (const OptionInfo& row : kOptionTable) {
    text += join(row.name, ",", row.schema_type, ",", row.default_value, ",", row.axes, ",", row.gradient, ",",
                 row.feature, "\n");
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

const char* flash_attn_explain(const char* arch, const FlashAttnQuery* query) {
  return fa::answer_or_refuse([&] { return fa::explain(arch, *query); });
}

const char* flash_attn_option_table() { return fa::answer_or_refuse(fa::option_table); }

const char* flash_attn_build_info() { return fa::answer_or_refuse(fa::build_info); }

int flash_attn_add_preference(const char* kernel, int causal, int64_t shortest, int64_t longest) {
  return fa::add_preference(kernel, causal, shortest, longest);
}

void flash_attn_clear_preferences() { fa::clear_preferences(); }

void flash_attn_set_checks_only(int on) { fa::checks_only() = on != 0; }
