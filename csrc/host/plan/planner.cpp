#include "host/plan/planner.h"

#include "core/score_function/inputs.h"
#include "host/args/option_table.h"
#include "host/error.h"
#include "host/plan/choose.h"
#include "host/plan/serving.h"
#include "host/plan/tuning.h"

namespace fa {
namespace {

std::string refusal_for(Arch arch, const Problem& problem, Precision precision) {
  const int score_channels = problem.head_dim + (problem.latent ? problem.head_dim_v : 0);
  for (const auto& [size, limit] :
       {std::pair(score_channels, kMaxMlaHeadDim), std::pair(problem.head_dim_v, kMaxHeadDim)}) {
    if (size < 1 || size > limit) return join("the head size is ", size, "; ", head_size_limits());
    if (precision.scheme != Scheme::kExact && size > kMaxQuantizedHeadDim) {
      return join("the head size is ", size, "; with quantization it must be at most ", kMaxQuantizedHeadDim);
    }
  }
  if (precision.scheme != Scheme::kExact && problem.latent) return "qv and quantization cannot be used together";
  if (problem.heads_k < 1 || problem.heads % problem.heads_k != 0) {
    return join(problem.heads, " query heads are not a multiple of ", problem.heads_k, " KV heads");
  }
  if (problem.dtype == DType::kFp32 && arch != Arch::kCpu && precision.scheme == Scheme::kExact) {
    return join("q has dtype float32; ", name_of(arch), " takes float16 or bfloat16");
  }
  if (problem.kv_dtype != precision.q_dtype && !is_fp8(problem.kv_dtype)) {
    return join("k and v have dtype ", name_of(problem.kv_dtype), "; they must be FP8 or ", name_of(precision.q_dtype),
                " like q");
  }
  return {};
}

std::string no_kernel(Arch arch, const char* pass, const Problem& problem) {
  std::string options;
  for (const OptionInfo& option : kOptionTable) {
    if (has_any(problem.features() & ~(kBias | kTileMask), option.feature))
      options += join(options.empty() ? ", with " : " and ", option.name);
  }
  if (problem.masked()) {
    options += join(options.empty() ? ", with " : " and ",
                    problem.slope_gradient.data ? "the gradient of alibi_slopes" : "a mask");
  }
  return join(name_of(arch), " has no ", pass, " kernel for ", name_of(problem.dtype), " queries, ",
              name_of(problem.kv_dtype), " keys and head sizes ", problem.head_dim, " and ", problem.head_dim_v,
              options);
}

// gfx11 has no FP8, and multiplies INT8 no faster than 16 bits. sm100 has FP8 only in instructions that no kernel uses.
bool sage_saves_nothing(Arch arch) {
  if (arch == Arch::kSm100 || arch == Arch::kSm103) return true;
  const auto& kernels = kernels_of(arch, Role::kForward);
  return !kernels.empty() && kernels.front()->arch == Arch::kGfx11;
}

std::string no_products(Arch arch, const Problem& problem, Scheme scheme) {
  if (choose(arch, problem, {Role::kQuantizedForward, scheme})) {
    return join("the ", name_of(arch), " kernels have FP8 products in the forward pass only, so '", name_of(scheme),
                "' quantization has no gradient. Train in 16 bits: flash_attn_func and its kin, or quantization=None");
  }
  const bool has_sage = choose(arch, problem, {Role::kQuantizedForward, Scheme::kSage});
  const char* products = scheme == Scheme::kFp8 ? "FP8" : scheme == Scheme::kSage ? "INT8 and FP8" : "MXFP4";
  return join("the ", name_of(arch), " kernels have no ", products, " products, which '", name_of(scheme),
              "' quantization needs. The nearest is ",
              has_sage ? "INT8: sageattn with qk_format='int8', or quantization='sage'"
                       : "16 bits: flash_attn_func and its kin, or quantization=None");
}

// Over pages, short requests are bound by memory, so they stay exact. Only a request's own length decides that.
void plan_quantized_forward(Arch arch, const Problem& problem, Scheme scheme, int num_splits, Plan& plan) {
  const bool paged = problem.geometry.block_table;
  if (num_splits > 1) {
    plan.refusal = join("num_splits is ", num_splits, "; with quantization it must be 0 or 1");
    return;
  }
  if (arch == Arch::kCpu) {
    if (paged && !problem.dropout.rng_state) plan.decode_len_q = kDecodeLenQ;
    return;
  }
  plan.quantized = choose_prefill(arch, problem, scheme, paged || num_splits == 1);
  if (!plan.quantized) {
    plan.refusal = no_products(arch, problem, scheme);
  } else if (paged) {
    consider_decode(arch, problem, 1, plan);
  }
}

// A build for sm86 alone runs on sm89 too, where it widens FP8 inputs as it does on its own cards.
bool built_for_fallback(const KernelInfo& quantized, Problem problem) {
  if (quantized.launcher.built()) return false;
  problem.kv_dtype = problem.dtype;
  const KernelInfo* exact = choose(quantized.arch, problem, {Role::kForward});
  return exact && exact->arch != quantized.arch && exact->launcher.built();
}

// FP8 inputs are multiplied as they are if the card can. Otherwise a kernel widens the keys as it reads them; where
// only the decode kernel does that, a pass that needs more than it offers gets widened copies.
void plan_exact_forward(Arch arch, Problem problem, DType q_dtype, int num_splits, Plan& plan) {
  if (is_fp8(q_dtype) && q_dtype == problem.kv_dtype) {
    const KernelInfo* kernel = choose_prefill(arch, problem, Scheme::kFp8, num_splits == 1);
    if (kernel && kernel->dtype == q_dtype && !built_for_fallback(*kernel, problem)) plan.quantized = kernel;
  }
  if (!plan.quantized) plan.forward = choose_prefill(arch, problem, Scheme::kExact, num_splits == 1);
  const Geometry& geometry = problem.geometry;
  const bool prefill = problem.dropout.rng_state || (num_splits == 0 && geometry.max_len_q > kDecodeLenQ);
  if (!plan.prefill() && prefill && is_fp8(problem.kv_dtype) && !reads_a_cache(geometry)) {
    plan.widens_keys = true;
    problem.kv_dtype = problem.dtype;
    plan.forward = choose_prefill(arch, problem, Scheme::kExact, num_splits == 1);
  }
  const bool cannot_prefill = !plan.prefill() && is_fp8(problem.kv_dtype) && reads_a_cache(geometry);
  consider_decode(arch, problem, num_splits, plan);
  if (cannot_prefill && plan.decode) consider_widened_cache(arch, problem, num_splits, plan);
  if (!plan.prefill() && !plan.decode) plan.refusal = no_kernel(arch, "forward", problem);
}

// Quantized operands pad every sequence to whole tiles, so for many short sequences they would take several times the
// memory of the inputs, and longer to write than attention takes in 16 bits.
bool mostly_padding(const Problem& problem) {
  constexpr double kMostGrowth = 2, kHarmlessBytes = 1 << 23;
  const Geometry& geometry = problem.geometry;
  if (geometry.block_table) return false;
  double rows = 0, padded_rows = 0;
  for (const auto& [slots, heads] : {std::pair(query_slots(geometry, kOperandRows), problem.heads),
                                     std::pair(key_slots(geometry, kOperandRows), problem.heads_k)}) {
    rows += 1.0 * heads * slots.rows * (slots.cu_seqlens ? 1 : slots.batch);
    padded_rows += 1.0 * heads * slots.count() * kOperandRows;
  }
  return (padded_rows - kMostGrowth * rows) * operand_width(problem.head_dim, problem.head_dim_v) > kHarmlessBytes;
}

// plan_exact(the problem in 16 bits). The quantized kernels have no masks, so masked calls get this too.
template <class PlanExact>
Plan in_16_bits(Problem problem, PlanExact plan_exact) {
  const bool narrows = problem.dtype == DType::kFp32;
  if (narrows) problem.dtype = DType::kBf16;
  if (problem.kv_dtype == DType::kFp32) problem.kv_dtype = DType::kBf16;
  Plan exact = plan_exact(problem);
  exact.narrows = narrows;
  return exact;
}

// Replaces a quantized plan that is mostly padding by one in 16 bits, if that has kernels.
template <class PlanExact>
Plan unless_mostly_padding(const Plan& plan, const Problem& problem, PlanExact plan_exact) {
  if (!plan.quantized || !mostly_padding(problem)) return plan;
  const Plan exact = in_16_bits(problem, plan_exact);
  return exact.refusal.empty() ? exact : plan;
}

}  // namespace

std::vector<const KernelInfo*> Plan::kernels() const {
  std::vector<const KernelInfo*> chosen;
  for (const KernelInfo* kernel : {forward, quantized, decode, backward, backward_dq}) {
    if (kernel) chosen.push_back(kernel);
  }
  return chosen;
}

Plan plan_forward(Arch arch, const Problem& problem, Precision precision, int num_splits) {
  Plan plan;
  plan.refusal = refusal_for(arch, problem, precision);
  if (!plan.refusal.empty()) return plan;
  const auto plan_exact = [&](const Problem& exact) {
    return plan_forward(arch, exact, {Scheme::kExact, exact.dtype}, num_splits);
  };
  if (precision.scheme != Scheme::kExact) {
    if (problem.masked()) return arch == Arch::kCpu ? plan : in_16_bits(problem, plan_exact);
    if (precision.scheme == Scheme::kSage && sage_saves_nothing(arch)) return in_16_bits(problem, plan_exact);
    plan_quantized_forward(arch, problem, precision.scheme, num_splits, plan);
  } else if (arch != Arch::kCpu) {
    plan_exact_forward(arch, problem, precision.q_dtype, num_splits, plan);
  }
  // max_seqlen_k sizes the operands of paged keys. It is only a hint, so the decode kernel takes any longer request.
  if (plan.quantized && plan.decode && problem.geometry.block_table) {
    plan.decode_over_k = round_up(max_of(problem.geometry.max_len_k, 1), kOperandRows);
  }
  if (num_splits == 1) return plan;
  return unless_mostly_padding(plan, problem, plan_exact);
}

Plan leaving_margin(Plan plan, Arch arch, const Problem& problem, int64_t sm_margin) {
  if (sm_margin == 0 || !plan.refusal.empty()) return plan;
  if (plan.forward && !plan.forward->persistent && !plan.widens_keys && problem.geometry.max_len_q <= kDecodeLenQ) {
    Plan decoding;
    consider_decode(arch, problem, 0, decoding);
    if (decoding.decode && !plan.narrows) return decoding;
  }
  for (const KernelInfo* kernel : plan.kernels()) {
    if (kernel->persistent) continue;
    plan.refusal = join("sm_margin is ", sm_margin, ", but ", kernel->name,
                        " cannot leave multiprocessors free; pass 0, and give the other stream a higher priority");
  }
  return plan;
}

std::string head_size_limits() {
  return join("it must be from 1 to ", kMaxHeadDim, ", or for MLA's queries and keys at most ", kMaxMlaHeadDim);
}

std::string gradient_refusal(const Problem& problem, Scheme scheme) {
  if (problem.head_dim > kMaxHeadDim) {
    return join("head size ", problem.head_dim,
                " is for inference with MLA and has no gradient; the limit in training is ", kMaxHeadDim);
  }
  if (scheme == Scheme::kSage || scheme == Scheme::kSageMxfp4) {
    return "Sage attention is for inference and has no gradient; train with flash_attn_fp8_func or flash_attn_func";
  }
  if (is_fp8(problem.kv_dtype) || problem.geometry.block_table) {
    return "paged and FP8 keys have no backward pass, and so no gradient";
  }
  return {};
}

Plan plan_backward(Arch arch, const Problem& problem, Precision precision, bool deterministic) {
  Plan plan;
  plan.refusal = refusal_for(arch, problem, precision);
  if (plan.refusal.empty()) plan.refusal = gradient_refusal(problem, precision.scheme);
  if (!plan.refusal.empty() || arch == Arch::kCpu) return plan;
  if (precision.scheme != Scheme::kExact) {
    // The FP8 functions promise deterministic gradients.
    const auto plan_exact = [&](const Problem& exact) {
      return plan_backward(arch, exact, {Scheme::kExact, exact.dtype}, true);
    };
    if (problem.masked()) return in_16_bits(problem, plan_exact);
    plan.quantized = choose(arch, problem, {Role::kQuantizedBackward, precision.scheme, deterministic});
    if (!plan.quantized) plan.refusal = no_products(arch, problem, precision.scheme);
    return unless_mostly_padding(plan, problem, plan_exact);
  }
  plan.backward = choose(arch, problem, {Role::kBackward, Scheme::kExact, deterministic});
  // A kernel of its own for dQ makes the pass deterministic, and is the quicker way where atomics are slow.
  const KernelInfo* dq = choose(arch, problem, {Role::kBackwardDq});
  const KernelInfo* leanest = choose(arch, problem, {Role::kBackward});
  if (dq && (!plan.backward || breadth(*leanest) < breadth(*plan.backward) || preferred(*dq, problem))) {
    plan.backward_dq = dq;
    plan.backward = leanest;
  }
  if (!plan.backward) plan = {}, plan.refusal = no_kernel(arch, "backward", problem);
  return plan;
}

void require_runnable(const Plan& plan) {
  FA_REQUIRE(plan.refusal.empty(), plan.refusal);
  for (const KernelInfo* kernel : plan.kernels()) {
    FA_REQUIRE(kernel->launcher.built(), "this call needs the kernel ", kernel->name,
               ", which this build lacks. In the source folder, run: GPU_ARCHS=", name_of(kernel->arch),
               " pip install --no-build-isolation --force-reinstall --no-deps .");
  }
}

}  // namespace fa
