#include "host/plan/serving.h"

#include "host/plan/choose.h"
#include "host/plan/cost.h"

namespace fa {
namespace {

// A dense batch of so many requests, each with so many queries and as many keys as the longest.
Problem alike(Problem problem, int batch, int len_q) {
  problem.geometry.cu_seqlens_q = nullptr;
  problem.geometry.batch = batch;
  problem.geometry.rows_q = problem.geometry.max_len_q = len_q;
  return problem;
}

Problem widened(Problem problem) {
  problem.kv_dtype = problem.dtype;
  problem.geometry.block_table = nullptr;
  return problem;
}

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
  // The decode kernel would read the tiles that a mask hides.
  if (!few_queries && problem.mask.boolean() && has_any(prefill.features, kTileMask) && prefill.splits_keys)
    return false;
  const double gain = forward_time(prefill, problem, num_splits) - decode_time(decode, problem, num_splits);
  return gain > (few_queries ? -kDoubt : kDoubt);
}

// In a ragged batch, the decode kernel takes the requests up to the length at which it suits a batch of their like.
// With num_splits = 1, which kernel gets a request must depend on nothing but that request's own length.
void share_with_decode(Arch arch, const Problem& problem, int num_splits, Plan& plan) {
  for (int len_q = kDecodeLenQ; len_q > 0; len_q /= 2) {
    const Problem batch = alike(problem, problem.geometry.batch, len_q);
    const KernelInfo* decode = choose_decode(arch, batch, len_q);
    if (!decode || !suits_decode(*decode, *plan.prefill(), batch, num_splits)) continue;
    plan.decode = decode;
    plan.decode_len_q = len_q;
    return;
  }
}

}  // namespace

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

// Whether a request finds room for a copy depends on the others, so num_splits = 1 forbids this. A mask's columns would
// not follow the copies.
void consider_widened_cache(Arch arch, const Problem& problem, int num_splits, Plan& plan) {
  const Geometry& geometry = problem.geometry;
  const int longest = min_of(geometry.max_len_q, geometry.rows_q);
  if (longest <= kDecodeLenQ || num_splits == 1 || problem.masked() || problem.latent) return;
  const KernelInfo* forward = choose_prefill(arch, widened(problem), Scheme::kExact, false);
  if (!forward || (num_splits > 1 && !forward->splits_keys)) return;
  if (!forward->launcher.built() && plan.decode->launcher.built()) return;
  const int prefills = geometry.cu_seqlens_q ? min_of(geometry.rows_q / longest, geometry.batch) : geometry.batch;
  const auto repays = [&](int len_q) {
    const Problem batch = alike(problem, prefills, len_q);
    return widening_time(arch, batch) + forward_time(*forward, widened(batch), num_splits) <
           decode_time(*plan.decode, batch, num_splits);
  };
  if (!repays(longest)) return;
  plan.forward = forward;
  plan.widens_cache = true;
  while (2 * plan.decode_len_q < longest && !repays(2 * plan.decode_len_q)) plan.decode_len_q *= 2;
}

}  // namespace fa
