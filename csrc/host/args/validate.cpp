#include <cmath>
#include <string_view>

#include "host/args/masks.h"
#include "host/error.h"
#include "host/plan/planner.h"

namespace fa {
namespace {

int64_t size_from_end(const Tensor& tensor, int64_t position) { return *(tensor.sizes().end() - position); }

int bounded(const char* what, int64_t count) {
  FA_REQUIRE(count <= kMaxLength, what, " is ", count, "; the limit is ", kMaxLength);
  return static_cast<int>(count);
}

void require_rank(const char* name, const Tensor& tensor, bool ragged, bool paged) {
  const char* layout = paged    ? "4 dimensions, (pages, page size, heads, head size)"
                       : ragged ? "3 dimensions with cu_seqlens, (tokens, heads, head size)"
                                : "4 dimensions, (batch, length, heads, head size)";
  FA_REQUIRE(tensor.dim() == (ragged && !paged ? 3 : 4), name, " has shape ", text_of(shape_of(tensor)),
             "; it must have ", layout);
}

void validate_tensors(const AttentionArguments& arguments, Problem& problem) {
  const Tensor &q = arguments.q, &k = arguments.k, &v = arguments.v;
  const char *k_name = arguments.k_name(), *v_name = arguments.v_name();
  FA_REQUIRE(q.is_cpu() || q.is_cuda(), "q is on ", device_text(q), "; it must be on cpu or cuda");
  require_same_device(k_name, k, "q", q);
  require_same_device(v_name, v, "q", q);

  problem.dtype = require_floating("q", q);
  if (is_fp8(problem.dtype)) problem.dtype = arguments.widened_dtype == ScalarType::Half ? DType::kFp16 : DType::kBf16;
  problem.kv_dtype = require_floating(k_name, k);
  if (!is_fp8(problem.kv_dtype)) require_dtype(k_name, k, q.scalar_type());
  require_dtype(v_name, v, k.scalar_type());

  const bool ragged = arguments.cu_seqlens_q.has_value(), paged = arguments.block_table.has_value();
  FA_REQUIRE(ragged || !arguments.cu_seqlens_k, "cu_seqlens_k was given without cu_seqlens_q; pass both or neither");
  FA_REQUIRE(!ragged || arguments.cu_seqlens_k || (paged && arguments.seqused_k),
             "cu_seqlens_q was given without cu_seqlens_k; pass both or neither");
  require_rank("q", q, ragged, false);
  require_rank(k_name, k, ragged, paged);
  require_rank(v_name, v, ragged, paged);

  for (const auto& [name, tensor, limit] : {std::tuple("q", &q, kMaxMlaHeadDim), std::tuple(v_name, &v, kMaxHeadDim)}) {
    const int64_t size = size_from_end(*tensor, 1);
    FA_REQUIRE(size >= 1 && size <= limit, name, " has head size ", size, "; ", head_size_limits());
  }
  problem.head_dim = static_cast<int>(size_from_end(q, 1));
  problem.head_dim_v = static_cast<int>(size_from_end(v, 1));
  FA_REQUIRE(size_from_end(k, 1) == problem.head_dim, k_name, " has head size ", size_from_end(k, 1), "; it must be ",
             problem.head_dim, " like q");
  problem.heads = bounded("the number of heads of q", size_from_end(q, 2));
  problem.heads_k = bounded("the number of heads of k", size_from_end(k, 2));
  FA_REQUIRE(problem.heads_k > 0 && problem.heads % problem.heads_k == 0, k_name, " has ", problem.heads_k,
             " heads; that must divide the ", problem.heads, " heads of q");
  Shape value_shape = shape_of(k);
  value_shape.back() = problem.head_dim_v;
  require_shape(v_name, v, value_shape);
}

void validate_pages(const AttentionArguments& arguments, Geometry& geometry) {
  const Tensor& table = *arguments.block_table;
  FA_REQUIRE(!arguments.cache_batch_idx, "block_table and cache_batch_idx cannot be used together");
  FA_REQUIRE(table.dim() == 2, "block_table has shape ", text_of(shape_of(table)),
             "; it must have 2 dimensions, (batch, pages per sequence)");
  require_indices("block_table", table, "q", arguments.q, {geometry.batch, table.size(1)});
  geometry.page_size = geometry.rows_k;
  FA_REQUIRE(geometry.page_size > 0, arguments.k_name(), " has a page size of 0; it must be at least 1");
  geometry.block_table_stride = table.size(1);
  const int64_t addressable = geometry.entries_k > 0 ? table.size(1) * geometry.page_size : 0;
  geometry.rows_k = bounded("the number of keys that a row of block_table addresses", addressable);
}

void validate_geometry(const AttentionArguments& arguments, Geometry& geometry) {
  const Tensor &q = arguments.q, &k = arguments.k;
  const OptionalTensor& cu_seqlens_q = arguments.cu_seqlens_q;
  if (cu_seqlens_q) {
    FA_REQUIRE(cu_seqlens_q->dim() == 1 && cu_seqlens_q->size(0) > 0, "cu_seqlens_q has shape ",
               text_of(shape_of(*cu_seqlens_q)), "; it must be (batch + 1,)");
  }
  const int batch = geometry.batch = bounded("the batch size", cu_seqlens_q ? cu_seqlens_q->size(0) - 1 : q.size(0));
  geometry.rows_q = bounded("the length of q", size_from_end(q, 3));
  geometry.rows_k = bounded("the length of k", size_from_end(k, 3));
  geometry.entries_k = k.dim() == 4 ? bounded("the first dimension of k", k.size(0)) : 1;
  if (arguments.block_table) {
    validate_pages(arguments, geometry);
  } else if (arguments.cache_batch_idx) {
    FA_REQUIRE(!cu_seqlens_q, "cache_batch_idx and cu_seqlens_q cannot be used together");
    FA_REQUIRE(geometry.entries_k > 0 || batch == 0, arguments.k_name(),
               " has no entries for cache_batch_idx to choose from");
  } else if (!cu_seqlens_q) {
    FA_REQUIRE(arguments.cache ? geometry.entries_k >= batch : geometry.entries_k == batch, arguments.k_name(),
               " has batch size ", geometry.entries_k, "; it must be ", arguments.cache ? "at least " : "", batch,
               " like q");
  }
  require_indices("cu_seqlens_q", cu_seqlens_q, "q", q, {batch + 1});
  require_indices("cu_seqlens_k", arguments.cu_seqlens_k, "q", q, {batch + 1});
  require_indices("seqused_q", arguments.seqused_q, "q", q, {batch});
  require_indices(arguments.seqused_name(), arguments.seqused_k, "q", q, {batch});
  require_indices(arguments.leftpad_name(), arguments.leftpad_k, "q", q, {batch});
  require_indices("cache_batch_idx", arguments.cache_batch_idx, "q", q, {batch});

  const auto longest = [&](const char* name, int64_t hint, int rows) {
    FA_REQUIRE(hint >= 0, name, " is ", hint, "; it must not be negative");
    return cu_seqlens_q && hint > 0 ? static_cast<int>(min_of<int64_t>(hint, rows)) : rows;
  };
  geometry.max_len_q = longest("max_seqlen_q", arguments.max_seqlen_q, geometry.rows_q);
  geometry.max_len_k = longest("max_seqlen_k", arguments.max_seqlen_k, geometry.rows_k);
}

void validate_head_values(const AttentionArguments& arguments, const Problem& problem) {
  const int64_t batch = problem.geometry.batch;
  if (const OptionalTensor& slopes = arguments.alibi_slopes) {
    require_same_device("alibi_slopes", *slopes, "q", arguments.q);
    require_dtype("alibi_slopes", *slopes, ScalarType::Float);
    const Shape shape = shape_of(*slopes), shared{problem.heads}, own{batch, problem.heads};
    FA_REQUIRE(shape == shared || shape == own, "alibi_slopes has shape ", text_of(shape), "; it must be ",
               text_of(shared), " or ", text_of(own));
  }
  if (const OptionalTensor& sink = arguments.sink) {
    require_same_device("sink", *sink, "q", arguments.q);
    require_wide_floating("sink", *sink);
    require_shape("sink", *sink, {problem.heads});
  }
  for (const auto& [name, descale] :
       {std::pair("q_descale", &arguments.q_descale), std::pair("k_descale", &arguments.k_descale),
        std::pair("v_descale", &arguments.v_descale)}) {
    if (!*descale) continue;
    require_same_device(name, **descale, "q", arguments.q);
    require_dtype(name, **descale, ScalarType::Float);
    const Shape shape = shape_of(**descale), own{batch, problem.heads_k};
    FA_REQUIRE(((*descale)->numel() == 1 && shape.size() <= 2) || shape == own, name, " has shape ", text_of(shape),
               "; it must be a scalar or ", text_of(own));
  }
}

void validate_rng_state(const AttentionArguments& arguments, Problem& problem) {
  if (arguments.dropout_p == 0) return;
  FA_REQUIRE(arguments.rng_state, "dropout_p is ", arguments.dropout_p,
             " but rng_state is None; pass two int64 on the device of q");
  require_same_device("rng_state", *arguments.rng_state, "q", arguments.q);
  require_dtype("rng_state", *arguments.rng_state, ScalarType::Long);
  const Shape shape = shape_of(*arguments.rng_state);
  const int64_t batch = problem.geometry.batch, runs = shape.size() == 2 && shape[0] > 0 ? shape[0] : 1;
  require_shape("rng_state", *arguments.rng_state, shape.size() == 2 && batch % runs == 0 ? Shape{runs, 2} : Shape{2});
  problem.dropout.run = Divisor::of(static_cast<int>(max_of<int64_t>(batch / runs, 1)));
}

Window window_of(const Options& options) {
  FA_REQUIRE(options.attention_chunk >= 0, "attention_chunk is ", options.attention_chunk,
             "; it must be positive, or 0 for none");
  const auto side = [](int64_t bound) {
    return bound < 0 || bound > kMaxLength ? kMaxLength : static_cast<int>(bound);
  };
  return {side(options.window_left), options.causal ? 0 : side(options.window_right),
          Chunks::of(options.attention_chunk)};
}

}  // namespace

void validate_scalars(const Options& options, Problem& problem) {
  problem.latent = options.qv.has_value();
  const int channels = problem.head_dim + (problem.latent ? problem.head_dim_v : 0);
  const double scale = options.softmax_scale.value_or(1 / std::sqrt(static_cast<double>(max_of(channels, 1))));
  problem.scale = static_cast<float>(scale);
  FA_REQUIRE(std::isfinite(problem.scale), "softmax_scale is ", scale, "; it must be finite");
  problem.softcap = static_cast<float>(std::max(options.softcap, 0.0));
  FA_REQUIRE(std::isfinite(problem.softcap), "softcap is ", options.softcap, "; it must be finite, or 0 for none");
  problem.window = window_of(options);
  FA_REQUIRE(options.num_splits >= 0 && options.num_splits <= kMaxSplits, "num_splits is ", options.num_splits,
             "; it must be from 1 to ", kMaxSplits, ", or 0 to choose automatically");
  FA_REQUIRE(options.sm_margin >= 0, "sm_margin is ", options.sm_margin, "; it must not be negative");

  const double p = options.dropout_p;
  FA_REQUIRE(p >= 0 && p < 1, "dropout_p is ", p, "; it must be at least 0 and less than 1");
  problem.dropout = {nullptr, static_cast<uint32_t>(std::ldexp(p, 32)), static_cast<float>(1 / (1 - p))};
}

void require_differentiable(const Options& options) {
  Options::for_each(options, [](const OptionInfo& info, const auto& value) {
    if constexpr (std::is_same_v<decltype(value), const OptionalTensor&>) {
      FA_REQUIRE(!value || info.gradient != std::string_view("inference"), "attention with ", info.name,
                 " is for inference and has no gradient");
    }
  });
}

Precision precision_of(const Options& options, DType q_dtype) {
  return {options.quantization ? scheme_named(*options.quantization) : Scheme::kExact, q_dtype};
}

Precision precision_of(const AttentionArguments& arguments) {
  return precision_of(arguments, require_floating("q", arguments.q));
}

Problem validate(const AttentionArguments& arguments) {
  Problem problem{};
  validate_tensors(arguments, problem);
  validate_geometry(arguments, problem.geometry);
  validate_head_values(arguments, problem);
  validate_masks(arguments, problem);
  validate_scalars(arguments, problem);
  validate_rng_state(arguments, problem);
  validate_latent(arguments, problem);
  return problem;
}

}  // namespace fa
