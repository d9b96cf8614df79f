// The op _fwd_kvcache.
#include <torch/csrc/stable/library.h>

#include "host/error.h"
#include "host/run/attend.h"
#include "host/run/rows.h"

namespace fa {
namespace {

struct NewTokens {
  OptionalTensor k, v, rotary_cos, rotary_sin;
  bool interleaved = true;
};

void validate_new_rows(const char* name, const Tensor& rows, const char* cache_name, const Tensor& cache,
                       const AttentionArguments& arguments, int64_t count) {
  const Tensor& q = arguments.q;
  require_same_device(name, rows, "q", q);
  if (rows.scalar_type() != cache.scalar_type()) require_dtype(name, rows, out_dtype(arguments));
  require_shape(name, rows, {q.size(0), count, cache.size(2), cache.size(3)});
  require_movable(name, rows);
  require_writable(cache_name, cache);
  FA_REQUIRE(has_adjacent_channels(cache), cache_name, " has a stride of ", cache.stride(3),
             " in its last dimension; it must be 1 for an append");
}

// Returns how many tokens each sequence appends.
int validate_new_tokens(const NewTokens& tokens, const AttentionArguments& arguments, const Geometry& geometry) {
  FA_REQUIRE(tokens.k.has_value() == tokens.v.has_value(), "k and v must be given together, or neither");
  FA_REQUIRE(tokens.rotary_cos.has_value() == tokens.rotary_sin.has_value(),
             "rotary_cos and rotary_sin must be given together, or neither");
  FA_REQUIRE(tokens.k || !tokens.rotary_cos, "rotary_cos and rotary_sin need new k and v to append");
  if (!tokens.k) return 0;

  FA_REQUIRE(arguments.seqused_k, "appending k and v needs cache_seqlens, which says where they go");
  FA_REQUIRE(tokens.k->dim() == 4, "k has shape ", text_of(shape_of(*tokens.k)),
             "; it must have 4 dimensions, (batch, new tokens, heads, head size)");
  const int64_t count = tokens.k->size(1);
  validate_new_rows("k", *tokens.k, "k_cache", arguments.k, arguments, count);
  validate_new_rows("v", *tokens.v, "v_cache", arguments.v, arguments, count);
  FA_REQUIRE(count <= geometry.rows_k, "k has ", count, " new tokens, past the capacity of ", geometry.rows_k,
             arguments.block_table ? " that block_table addresses" : "");
  if (tokens.rotary_cos) {
    validate_rotary_tables("rotary_cos", *tokens.rotary_cos, "rotary_sin", *tokens.rotary_sin, "q", arguments.q);
    FA_REQUIRE(tokens.rotary_cos->size(0) >= geometry.rows_k, "rotary_cos has ", tokens.rotary_cos->size(0),
               " positions; it must cover the cache's capacity of ", geometry.rows_k);
    require_movable("q", arguments.q);
  }
  return static_cast<int>(count);
}

// Also replaces q by a rotated copy, if there are tables.
void append(Call& call, const NewTokens& tokens, AttentionArguments& arguments, const Problem& problem) {
  Append job{};
  job.geometry = problem.geometry;
  Rotary rotary{};
  if (tokens.rotary_cos) {
    rotary = bind_rotary(call, *tokens.rotary_cos, *tokens.rotary_sin, tokens.interleaved);
    const Tensor rotated = fa::new_empty(arguments.q, shape_of(arguments.q), arguments.q.scalar_type());
    job.moves[Append::kQueries] = bind_move(call, with_adjacent_channels(arguments.q), rotated, rotary);
    job.queries_advance = arguments.causal || arguments.window_left >= 0 || arguments.window_right >= 0;
    arguments.q = rotated;
  }
  RowMove& keys = job.moves[Append::kKeys] = bind_move(call, with_adjacent_channels(*tokens.k), arguments.k, rotary);
  RowMove& values = job.moves[Append::kValues] = bind_move(call, with_adjacent_channels(*tokens.v), arguments.v, {});
  // Rows that come as FP8 are already stored values.
  if (!is_fp8(keys.from_dtype)) job.descales[Append::kKeys] = problem.k_descale;
  if (!is_fp8(values.from_dtype)) job.descales[Append::kValues] = problem.v_descale;
  move_rows(call, job);
}

void fwd_kvcache(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments{stack.take_tensor(), stack.take_tensor(), stack.take_tensor()};
  arguments.cache = true;
  NewTokens tokens;
  stack.take(tokens.k, tokens.v, tokens.rotary_cos, tokens.rotary_sin, arguments.seqused_k, arguments.cache_batch_idx,
             arguments.leftpad_k, arguments.block_table, arguments.softmax_scale, arguments.causal,
             arguments.window_left, arguments.window_right, arguments.softcap, tokens.interleaved,
             arguments.alibi_slopes, arguments.num_splits, arguments.sink);
  arguments.take_descales(stack);
  Problem problem = validate(arguments);
  problem.geometry.appended_k = validate_new_tokens(tokens, arguments, problem.geometry);
  const Tensor out = new_out(arguments);
  // Rotated queries would lose bits if they went back to FP8.
  if (tokens.rotary_cos) arguments.q = widened(arguments, arguments.q);
  const auto append_tokens = [&](Call& call, const Problem& bound) {
    if (tokens.k) append(call, tokens, arguments, bound);
  };
  stack.give(out, attend(arguments, problem, out, append_tokens));
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) { m.impl("_fwd_kvcache", &fa::fwd_kvcache); }
