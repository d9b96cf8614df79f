// The arguments of MLA and of top-k attention.
#include <algorithm>
#include <string_view>

#include "host/args/arguments.h"
#include "host/error.h"

namespace fa {

bool begins_with(const Tensor& tensor, const Tensor& part) {
  if (tensor.dim() != part.dim() || tensor.scalar_type() != part.scalar_type()) return false;
  if (tensor.numel() == 0 || tensor.const_data_ptr() != part.const_data_ptr()) return false;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const bool fits = dim + 1 < tensor.dim() ? part.size(dim) == tensor.size(dim) : part.size(dim) <= tensor.size(dim);
    if (!fits || (part.size(dim) > 1 && part.stride(dim) != tensor.stride(dim))) return false;
  }
  return true;
}

void validate_latent(const AttentionArguments& arguments, const Problem& problem) {
  if (const OptionalTensor& qv = arguments.qv) {
    require_same_device("qv", *qv, "q", arguments.q);
    require_dtype("qv", *qv, arguments.q.scalar_type());
    require_shape("qv", *qv, out_shape(arguments));
    FA_REQUIRE(problem.head_dim + problem.head_dim_v <= kMaxMlaHeadDim, "q and qv have head sizes ", problem.head_dim,
               " and ", problem.head_dim_v, "; together they must not pass ", kMaxMlaHeadDim);
  }
  if (const OptionalTensor& indices = arguments.gather_kv_indices) {
    options_by_query(arguments);
    const int64_t queries = int64_t{arguments.cu_seqlens_q ? 1 : problem.geometry.batch} * problem.geometry.rows_q;
    FA_REQUIRE(queries <= kMaxLength, "q has ", queries, " tokens; with gather_kv_indices the limit is ", kMaxLength);
    Shape shape = shape_of(arguments.q);
    shape.pop_back();
    shape.back() = indices->dim() > 0 ? indices->size(indices->dim() - 1) : 1;
    require_indices("gather_kv_indices", indices, "q", arguments.q, shape);
    FA_REQUIRE(shape.back() <= kMaxLength, "gather_kv_indices lists ", shape.back(), " keys; the limit is ",
               kMaxLength);
  }
}

Options options_by_query(const Options& options) {
  Options own;
  const auto is_one_of = [](const OptionInfo& info, std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), info.name) != names.end();
  };
  own.softmax_scale = options.softmax_scale;
  own.softcap = options.softcap;
  own.sink = options.sink;
  own.q_descale = options.q_descale;
  own.k_descale = options.k_descale;
  own.v_descale = options.v_descale;
  own.sm_margin = options.sm_margin;
  own.num_splits = options.num_splits;
  own.qv = options.qv;
  // A listed key has lost its position, so whatever else depends on that is refused.
  Options::for_each(options, [&](const OptionInfo& info, const auto& value) {
    using Value = std::decay_t<decltype(value)>;
    if constexpr (std::is_same_v<Value, OptionalTensor> || std::is_same_v<Value, option::OptionalString>) {
      const bool kept = is_one_of(info, {"sink", "q_descale", "k_descale", "v_descale", "qv"});
      const bool places_keys =
          is_one_of(info, {"gather_kv_indices", "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "leftpad_k",
                           "block_table", "cache_batch_idx", "rng_state"});
      FA_REQUIRE(!value || kept || places_keys, info.name, " and gather_kv_indices cannot be used together");
    }
  });
  FA_REQUIRE(options.dropout_p == 0, "dropout_p and gather_kv_indices cannot be used together");
  return own;
}

Problem problem_by_query(const Options& options, Problem problem) {
  static const int32_t kAny = 0;
  validate_scalars(options_by_query(options), problem);
  const Geometry& whole = problem.geometry;
  Geometry own{};
  own.batch =
      static_cast<int>(min_of<int64_t>(int64_t{whole.cu_seqlens_q ? 1 : whole.batch} * whole.rows_q, kMaxLength));
  own.rows_q = own.max_len_q = own.page_size = 1;
  own.rows_k = own.max_len_k = own.entries_k = whole.max_len_k;
  own.block_table = own.seqused_k = &kAny;
  problem.geometry = own;
  return problem;
}

}  // namespace fa
