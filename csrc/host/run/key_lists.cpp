#include "host/run/key_lists.h"

#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "host/error.h"
#include "host/run/attend.h"
#include "host/run/call.h"
#include "portable/key_lists.h"

namespace fa {
namespace {

// Where a cache's tokens lie, in pages of one token that are `stride` elements apart. Some pages may hold none.
struct TokenPages {
  int64_t stride, entry_pages, row_pages, count;

  explicit TokenPages(const Tensor& cache) {
    const int64_t rank = cache.dim(), entries = rank == 4 ? cache.size(0) : 1, rows = cache.size(rank - 3);
    const int64_t entry_stride = entries > 1 ? cache.stride(0) : 0, row_stride = rows > 1 ? cache.stride(rank - 3) : 0;
    stride = max_of<int64_t>(std::gcd(entry_stride, row_stride), 1);
    entry_pages = entry_stride / stride;
    row_pages = row_stride / stride;
    count = entries * rows == 0 ? 0 : (entries - 1) * entry_pages + (rows - 1) * row_pages + 1;
  }

  Tensor view_of(const Tensor& cache) const {
    const int64_t heads = cache.dim() - 2;
    return strided_view(cache, {count, 1, cache.size(heads), cache.size(heads + 1)},
                        {stride, stride, cache.stride(heads), cache.stride(heads + 1)});
  }
};

// One table must serve K and V. Caches that it cannot are copied.
void share_one_table(Tensor& k, Tensor& v) {
  const TokenPages keys(k), values(v);
  if (keys.entry_pages == values.entry_pages && keys.row_pages == values.row_pages && keys.count <= kMaxLength) return;
  k = fa::contiguous(k);
  v = fa::contiguous(v);
}

void list_keys([[maybe_unused]] Call& call, const KeyLists& job, int64_t queries) {
#if defined(FA_CUDA) || defined(FA_HIP)
  if (!call.on_cpu()) return portable::list_keys(job, queries, call.launch());
#endif
  for (int number = 0; number < queries; ++number) {
    const KeyLists::Query query = job.locate(number);
    job.finish(query, job.write(query, {0, job.top}, 0));
  }
}

}  // namespace

Tensor attend_to_lists(Call& call, const AttentionArguments& arguments, const Problem& problem, const Tensor& out,
                       const Tensor& lse) {
  const Tensor& indices = *arguments.gather_kv_indices;
  const int64_t queries = lse.numel() / problem.heads, top = indices.size(indices.dim() - 1);
  const auto by_query = [&](const Tensor& rows) {
    return torch::stable::reshape(rows, {queries, 1, problem.heads, rows.size(rows.dim() - 1)});
  };
  const auto new_array = [&](const Shape& shape, ScalarType dtype, auto*& data) {
    const Tensor array = fa::new_empty(arguments.q, shape, dtype);
    data = static_cast<std::remove_reference_t<decltype(data)>>(call.hold(array, true));
    return array;
  };

  AttentionArguments listed = arguments;
  static_cast<Options&>(listed) = options_by_query(arguments);
  listed.q = by_query(arguments.q);
  if (arguments.qv) listed.qv = by_query(*arguments.qv);
  share_one_table(listed.k, listed.v);
  const TokenPages pages(listed.k);
  FA_REQUIRE(pages.count <= kMaxLength, arguments.k_name(), " holds ", pages.count,
             " tokens; with gather_kv_indices the limit is ", kMaxLength);
  listed.k = pages.view_of(listed.k);
  listed.v = TokenPages(listed.v).view_of(listed.v);

  KeyLists job{problem.geometry, problem.window, call.read_array<int32_t>(indices), static_cast<int>(top)};
  job.entry_pages = static_cast<int>(pages.entry_pages);
  job.row_pages = static_cast<int>(pages.row_pages);
  job.heads_k = problem.heads_k;
  listed.block_table = new_array({queries, top}, ScalarType::Int, job.pages);
  listed.seqused_k = new_array({queries}, ScalarType::Int, job.counts);
  int which = 0;
  for (const auto& [descale, values] :
       {std::pair(&listed.q_descale, problem.q_descale), std::pair(&listed.k_descale, problem.k_descale),
        std::pair(&listed.v_descale, problem.v_descale)}) {
    job.descales[which] = values;
    if (*descale && (*descale)->numel() > 1) {
      *descale = new_array({queries, problem.heads_k}, ScalarType::Float, job.query_descales[which]);
    }
    ++which;
  }
  list_keys(call, job, queries);

  const Tensor listed_out = by_query(out), listed_lse = attend(listed, validate(listed), listed_out);
  if (listed_out.const_data_ptr() != out.const_data_ptr()) {
    copy_into(out, torch::stable::view(listed_out, out.sizes()));
  }
  // The LSE has come with its heads last.
  Shape shape = shape_of(arguments.q);
  shape.pop_back();
  const Tensor by_head = transposed(torch::stable::view(listed_lse, shape), -1, -2);
  if (problem.geometry.rows_q == 1) return torch::stable::view(listed_lse, lse.sizes());
  copy_into(lse, by_head);
  return lse;
}

}  // namespace fa
