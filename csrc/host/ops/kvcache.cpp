// The op _fwd_kvcache.
#include <torch/csrc/stable/library.h>

#include "host/error.h"
#include "host/run/attend.h"
#include "host/run/rows.h"
#include "host/run/sequences.h"

namespace fa {
namespace {

struct NewTokens {
  OptionalTensor k, v, cu_seqlens, rotary_cos, rotary_sin, rotary_seqlens;
  bool interleaved = true, latent = false;
};

// `shape` is that of the rows, up to their heads.
void validate_new_rows(const char* name, const Tensor& rows, const char* cache_name, const Tensor& cache,
                       const AttentionArguments& arguments, Shape shape) {
  require_same_device(name, rows, "q", arguments.q);
  if (rows.scalar_type() != cache.scalar_type()) require_dtype(name, rows, out_dtype(arguments));
  shape.insert(shape.end(), {cache.size(2), cache.size(3)});
  require_shape(name, rows, shape);
  require_movable(name, rows);
  require_writable(cache_name, cache);
  FA_REQUIRE(has_adjacent_channels(cache), cache_name, " has a stride of ", cache.stride(3),
             " in its last dimension; it must be 1 for an append");
}

void validate_rotation(const NewTokens& tokens, const AttentionArguments& arguments, const Geometry& geometry) {
  FA_REQUIRE(tokens.rotary_cos.has_value() == tokens.rotary_sin.has_value(),
             "rotary_cos and rotary_sin must be given together, or neither");
  require_indices("rotary_seqlens", tokens.rotary_seqlens, "q", arguments.q, {geometry.batch});
  if (!tokens.rotary_cos) return;
  FA_REQUIRE(tokens.k, "rotary_cos and rotary_sin need new k and v to append");
  validate_rotary_tables("rotary_cos", *tokens.rotary_cos, "rotary_sin", *tokens.rotary_sin, "q", arguments.q);
  FA_REQUIRE(tokens.rotary_cos->size(0) >= geometry.rows_k, "rotary_cos has ", tokens.rotary_cos->size(0),
             " positions; it must cover the cache's capacity of ", geometry.rows_k);
  require_movable("q", arguments.q);
}

// Returns how many tokens each sequence appends, or 0 if only the device knows.
int validate_new_tokens(const NewTokens& tokens, const AttentionArguments& arguments, const Geometry& geometry) {
  FA_REQUIRE(tokens.latent || tokens.k.has_value() == tokens.v.has_value(),
             "k and v must be given together, or neither");
  if (!tokens.k) return 0;

  FA_REQUIRE(arguments.seqused_k, "appending k and v needs cache_seqlens, which says where they go");
  FA_REQUIRE(arguments.k.dim() == 4, "appending k and v with cu_seqlens_q needs a block_table");
  const bool ragged = tokens.cu_seqlens.has_value();
  FA_REQUIRE(tokens.k->dim() == (ragged ? 3 : 4), "k has shape ", text_of(shape_of(*tokens.k)), "; it must have ",
             ragged ? "3 dimensions with cu_seqlens_k_new, (new tokens, heads, head size)"
                    : "4 dimensions, (batch, new tokens, heads, head size)");
  require_indices("cu_seqlens_k_new", tokens.cu_seqlens, "q", arguments.q, {geometry.batch + 1});
  const Shape shape = ragged ? Shape{tokens.k->size(0)} : Shape{geometry.batch, tokens.k->size(1)};
  validate_new_rows("k", *tokens.k, "k_cache", arguments.k, arguments, shape);
  if (tokens.v) validate_new_rows("v", *tokens.v, "v_cache", arguments.v, arguments, shape);
  if (ragged) return 0;
  FA_REQUIRE(shape[1] <= geometry.rows_k, "k has ", shape[1], " new tokens, past the capacity of ", geometry.rows_k,
             arguments.block_table ? " that block_table addresses" : "");
  return static_cast<int>(shape[1]);
}

// Also replaces q by a rotated copy, if there are tables, and counts ragged new keys into the problem's lengths.
void append(Call& call, const NewTokens& tokens, AttentionArguments& arguments, Problem& problem) {
  const int batch = problem.geometry.batch;
  if (batch == 0) return;
  Append job{};
  job.geometry = problem.geometry;
  if (tokens.cu_seqlens) {
    const int32_t* none = nullptr;
    job.cu_seqlens_new = call.read_array<int32_t>(tokens.cu_seqlens);
    order_boundaries(call, batch, job.cu_seqlens_new, none);
    problem.geometry.seqused_k = job.lengths_after = static_cast<int32_t*>(call.allocate(batch * sizeof(int32_t)));
  }
  Rotary rotary{};
  if (tokens.rotary_cos) {
    rotary = bind_rotary(call, *tokens.rotary_cos, *tokens.rotary_sin, tokens.interleaved);
    const Tensor rotated = fa::new_empty(arguments.q, shape_of(arguments.q), arguments.q.scalar_type());
    job.moves[Append::kQueries] = bind_move(call, with_adjacent_channels(arguments.q), rotated, rotary);
    job.rotary_seqlens = call.read_array<int32_t>(tokens.rotary_seqlens);
    job.queries_advance =
        arguments.causal || arguments.window_left >= 0 || arguments.window_right >= 0 || arguments.attention_chunk > 0;
    arguments.q = rotated;
  }
  RowMove& keys = job.moves[Append::kKeys] = bind_move(call, with_adjacent_channels(*tokens.k), arguments.k, rotary);
  RowMove& values = job.moves[Append::kValues];
  if (tokens.v) values = bind_move(call, with_adjacent_channels(*tokens.v), arguments.v, {});
  // Rows that come as FP8 are already stored values.
  if (!is_fp8(keys.from_dtype)) job.descales[Append::kKeys] = problem.k_descale;
  if (!is_fp8(values.from_dtype)) job.descales[Append::kValues] = problem.v_descale;
  move_rows(call, job);
}

void fwd_kvcache(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  AttentionArguments arguments(stack);
  arguments.cache = true;
  NewTokens tokens;
  stack.take(tokens.k, tokens.v, tokens.cu_seqlens, tokens.rotary_cos, tokens.rotary_sin, tokens.rotary_seqlens,
             tokens.interleaved);
  arguments.take_options(stack);
  Problem problem = validate(arguments);
  // In a latent cache, storing a key stores its value.
  tokens.latent = tokens.k && !tokens.v && begins_with(arguments.k, arguments.v) && is_wide(problem.head_dim);
  problem.geometry.appended_k = validate_new_tokens(tokens, arguments, problem.geometry);
  validate_rotation(tokens, arguments, problem.geometry);
  const Tensor out = new_out(arguments);
  // Rotated queries would lose bits if they went back to FP8.
  if (tokens.rotary_cos) arguments.q = widened(arguments, arguments.q);
  const auto append_tokens = [&](Call& call, Problem& bound) {
    if (tokens.k) append(call, tokens, arguments, bound);
  };
  stack.give(out, attend(arguments, problem, out, append_tokens));
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) { m.impl("_fwd_kvcache", &fa::fwd_kvcache); }
