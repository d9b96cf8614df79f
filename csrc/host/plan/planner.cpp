#include "host/plan/planner.h"

#include <cstdlib>
#include <tuple>

#include "core/score_function/inputs.h"
#include "host/args/option_table.h"
#include "host/error.h"
#include "host/plan/cost.h"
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

// AMD kernels tell the two FP8 encodings apart at run time.
bool reads(const KernelInfo& kernel, DType kv_dtype) {
  return kernel.kv_dtype == kv_dtype || (is_amd(kernel.arch) && is_fp8(kernel.kv_dtype) && is_fp8(kv_dtype));
}

// A decode kernel has no plan: it reads a dense boolean mask as a bias. A score function gets a soft cap's tiles.
Features needed_of(const KernelInfo& kernel, const Problem& problem) {
  Features needed = problem.features();
  if (const CompiledKernels* function = problem.score_function.kernels) {
    needed = (needed & ~kScoreFunction) | kSoftCap | (function->learns ? kBiasGradient : 0);
  }
  return kernel.role == Role::kDecode && problem.mask.boolean() ? (needed & ~kTileMask) | kBias : needed;
}

// A quantized kernel's operands can be made from any dtype and from pages.
bool serves(const KernelInfo& kernel, const Problem& problem) {
  const bool quantized = kernel.scheme != Scheme::kExact;
  const bool takes_inputs = quantized || (kernel.dtype == problem.dtype && reads(kernel, problem.kv_dtype));
  if (has_any(kernel.features, kLatent) != problem.latent) return false;
  return takes_inputs && kernel.head_dim >= problem.head_dim && kernel.head_dim_v >= problem.head_dim_v &&
         has_all(kernel.features | (quantized ? kPages : 0), needed_of(kernel, problem));
}

struct Wanted {
  Role role;
  Scheme scheme = Scheme::kExact;
  bool deterministic = false;
  int64_t rows = 0;
  bool tuned = true;  // a tuned tile depends on the batch's longest sequence, and may give other bits
};

// The smallest bucket wins, then the fewest unneeded features, then a tuned tile, then the quicker forward tile, then
// the manifest's order. Given `rows`, the smallest tile that holds them breaks a tie, or else the largest.
const KernelInfo* choose(Arch arch, const Problem& problem, const Wanted& wanted) {
  const int64_t rows = wanted.rows;
  const bool forward = wanted.role == Role::kForward || wanted.role == Role::kQuantizedForward;
  const auto tuned = [&](const KernelInfo& kernel) { return wanted.tuned && preferred(kernel, problem); };
  const auto fit = [&](const KernelInfo& kernel) {
    return std::tuple(!requested(kernel), kernel.head_dim + kernel.head_dim_v, __builtin_popcount(kernel.features));
  };
  const auto cost = [&](const KernelInfo& kernel) {
    const auto misfit = std::pair(kernel.block_q < rows, rows > 0 ? std::abs(kernel.block_q - rows) : 0);
    return std::tuple(!tuned(kernel), forward ? forward_time(kernel, problem, wanted.tuned ? 0 : 1) : 0, misfit);
  };
  const KernelInfo* best = nullptr;
  for (const KernelInfo* kernel : kernels_of(arch, wanted.role)) {
    if (kernel->scheme != wanted.scheme || !serves(*kernel, problem)) continue;
    if (wanted.deterministic && !kernel->deterministic) continue;
    if (kernel->on_request && !tuned(*kernel) && !requested(*kernel)) continue;
    if (!best || fit(*kernel) < fit(*best) || (fit(*kernel) == fit(*best) && cost(*kernel) < cost(*best)))
      best = kernel;
  }
  return best;
}

const KernelInfo* choose_prefill(Arch arch, const Problem& problem, Scheme scheme, bool batch_independent) {
  Wanted wanted{scheme == Scheme::kExact ? Role::kForward : Role::kQuantizedForward, scheme};
  wanted.tuned = !batch_independent;
  return choose(arch, problem, wanted);
}

bool reads_a_cache(const Geometry& geometry) { return geometry.seqused_k || geometry.block_table; }

const KernelInfo* choose_decode(Arch arch, const Problem& problem, int len_q) {
  return choose(arch, problem,
                {Role::kDecode, Scheme::kExact, false, int64_t{max_of(len_q, 1)} * problem.group_size()});
}

// The decode kernel is made for a few queries, and the forward kernel for more. The other one takes over where it is
// clearly quicker, which it never is for a call of a few microseconds.
bool suits_decode(const KernelInfo& decode, const KernelInfo& prefill, const Problem& problem, int num_splits) {
  constexpr double kDoubt = 5;
  constexpr int kManyKeys = 1024;
  const Geometry& geometry = problem.geometry;
  const bool few_queries = geometry.max_len_q <= kDecodeLenQ;
  if (num_splits == 1) return few_queries;
  if (num_splits > 1 && !prefill.splits_keys) return true;
  // Short requests stay exact. And only split keys spread a long request that the host cannot see.
  if (few_queries && (prefill.scheme != Scheme::kExact || (reads_a_cache(geometry) && !prefill.splits_keys)))
    return true;
  if (!few_queries && (geometry.max_len_k < kManyKeys || geometry.max_len_k < 2 * geometry.max_len_q)) return false;
  const double gain = forward_time(prefill, problem, num_splits) - decode_time(decode, problem, num_splits);
  return gain > (few_queries ? -kDoubt : kDoubt);
}

// In a ragged batch, the decode kernel takes the requests up to the length at which it suits a batch of their like.
// With num_splits = 1, which kernel gets a request must depend on nothing but that request's own length.
void share_with_decode(Arch arch, Problem alike, int num_splits, Plan& plan) {
  Geometry& geometry = alike.geometry;
  geometry.cu_seqlens_q = nullptr;
  for (int len_q = kDecodeLenQ; len_q > 0; len_q /= 2) {
    geometry.rows_q = geometry.max_len_q = len_q;
    const KernelInfo* decode = choose_decode(arch, alike, len_q);
    if (!decode || !suits_decode(*decode, *plan.prefill(), alike, num_splits)) continue;
    plan.decode = decode;
    plan.decode_len_q = len_q;
    return;
  }
}

void consider_decode(Arch arch, const Problem& problem, int num_splits, Plan& plan) {
  const Geometry& geometry = problem.geometry;
  const bool countable = int64_t{geometry.rows_q} * problem.group_size() <= kMaxLength;
  if (problem.dropout.rng_state || !countable) return;
  const KernelInfo* decode = choose_decode(arch, problem, num_splits == 1 ? kDecodeLenQ : geometry.max_len_q);
  // A build with a kernel filter may hold the forward kernel only. A quantized one would be a less exact stand-in.
  if (!decode || (!decode->launcher.built() && plan.forward && plan.forward->launcher.built())) return;
  if (!plan.prefill() || suits_decode(*decode, *plan.prefill(), problem, num_splits)) {
    plan.decode = decode;
    plan.decode_len_q = kDecodeLenQ;
    plan.forward = plan.quantized = nullptr;
  } else if (geometry.cu_seqlens_q && (reads_a_cache(geometry) || num_splits == 1)) {
    share_with_decode(arch, problem, num_splits, plan);
  }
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

// gfx11 has no FP8, and multiplies INT8 no faster than 16 bits.
bool int8_saves_nothing(Arch arch) {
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
  consider_decode(arch, problem, num_splits, plan);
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
    if (precision.scheme == Scheme::kSage && int8_saves_nothing(arch)) return in_16_bits(problem, plan_exact);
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
  if (dq && (!plan.backward || preferred(*dq, problem))) {
    plan.backward_dq = dq;
    plan.backward = choose(arch, problem, {Role::kBackward});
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
