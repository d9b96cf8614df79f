// FLASH_ATTN_CHECK=1: names the values that kernels would otherwise bound silently.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "host/args/arguments.h"
#include "host/error.h"

namespace fa {
namespace {

template <class Element = int32_t>
std::vector<Element> host_copy(const OptionalTensor& tensor) {
  if (!tensor) return {};
  const Tensor copy = to_host(*tensor);
  const auto* first = static_cast<const Element*>(copy.const_data_ptr());
  return {first, first + copy.numel()};
}

// Returns the lengths.
std::vector<int64_t> check_boundaries(const char* name, const OptionalTensor& tensor, int64_t rows,
                                      const char* longest_name, int64_t longest) {
  std::vector<int32_t> boundaries = host_copy(tensor);
  std::vector<int64_t> lengths;
  if (boundaries.empty()) return lengths;
  FA_REQUIRE(boundaries[0] == 0, name, "[0] is ", boundaries[0], "; it must be 0");
  // A buffer of fixed size may end in zeros or -1: a run of empty sequences.
  const auto last = std::find_if(boundaries.rbegin(), boundaries.rend() - 1, [](int32_t value) { return value > 0; });
  std::fill(boundaries.rbegin(), last, *last);
  for (size_t i = 1; i < boundaries.size(); ++i) {
    FA_REQUIRE(boundaries[i] >= boundaries[i - 1], name, "[", i, "] is ", boundaries[i], ", less than the ",
               boundaries[i - 1], " before it; the values must not decrease");
    FA_REQUIRE(boundaries[i] <= rows, name, "[", i, "] is ", boundaries[i], ", past the tensor's ", rows, " rows");
    lengths.push_back(boundaries[i] - boundaries[i - 1]);
  }
  for (size_t i = 0; i < lengths.size(); ++i) {
    FA_REQUIRE(longest == 0 || lengths[i] <= longest, longest_name, " is ", longest, ", but sequence ", i, " of ", name,
               " has length ", lengths[i]);
  }
  return lengths;
}

void check_queries(const AttentionArguments& arguments, const Geometry& geometry) {
  const std::vector<int64_t> slots = check_boundaries("cu_seqlens_q", arguments.cu_seqlens_q, geometry.rows_q,
                                                      "max_seqlen_q", arguments.seqused_q ? 0 : arguments.max_seqlen_q);
  const std::vector<int32_t> used = host_copy(arguments.seqused_q);
  for (size_t b = 0; b < used.size(); ++b) {
    const int64_t rows = slots.empty() ? geometry.rows_q : slots[b];
    FA_REQUIRE(used[b] >= 0 && used[b] <= rows, "seqused_q[", b, "] is ", used[b],
               "; it must be from 0 to the sequence's ", rows, " rows");
  }
}

void check_keys(const AttentionArguments& arguments, const Geometry& geometry) {
  const bool paged = arguments.block_table.has_value();
  const std::vector<int64_t> spans =
      check_boundaries("cu_seqlens_k", arguments.cu_seqlens_k, paged ? INT32_MAX : geometry.rows_k, "max_seqlen_k",
                       arguments.seqused_k ? 0 : arguments.max_seqlen_k);
  const auto used = host_copy(arguments.seqused_k), padding = host_copy(arguments.leftpad_k);
  const auto entries = host_copy(arguments.cache_batch_idx), pages = host_copy(arguments.block_table);
  for (int b = 0; b < geometry.batch; ++b) {
    const int64_t capacity = paged || spans.empty() ? geometry.rows_k : spans[b];
    int64_t length = spans.empty() ? capacity : spans[b];
    if (!used.empty()) {
      length = int64_t{used[b]} + geometry.appended_k;
      FA_REQUIRE(used[b] >= 0 && length <= capacity, arguments.seqused_name(), "[", b, "] is ", used[b],
                 geometry.appended_k ? join(", with ", geometry.appended_k, " keys to append") : "",
                 "; the length must be from 0 to the capacity of ", capacity,
                 paged ? " that block_table addresses" : "");
    }
    FA_REQUIRE(length <= capacity, "sequence ", b, " of cu_seqlens_k has length ", length, ", past the capacity of ",
               capacity, " that block_table addresses");
    const int64_t skipped = padding.empty() ? 0 : padding[b];
    FA_REQUIRE(skipped >= 0 && skipped <= length, arguments.leftpad_name(), "[", b, "] is ", skipped,
               "; it must be from 0 to the sequence's length of ", length);
    FA_REQUIRE(entries.empty() || (entries[b] >= 0 && entries[b] < geometry.entries_k), "cache_batch_idx[", b, "] is ",
               entries[b], "; the cache has ", geometry.entries_k, " entries");
    if (!paged || skipped == length) continue;
    for (int64_t slot = skipped / geometry.page_size; slot * geometry.page_size < length; ++slot) {
      const int32_t page = pages[b * geometry.block_table_stride + slot];
      FA_REQUIRE(page >= 0 && page < geometry.entries_k, "block_table[", b, ", ", slot, "] is ", page,
                 "; the cache has ", geometry.entries_k, " pages");
    }
  }
}

void check_descale(const char* name, const OptionalTensor& descale) {
  for (float value : host_copy<float>(descale)) {
    FA_REQUIRE(value > 0 && std::isfinite(value), name, " holds ", value, "; it must be positive and finite");
  }
}

}  // namespace

void check_device_values(const AttentionArguments& arguments, const Problem& problem) {
  const char* setting = std::getenv("FLASH_ATTN_CHECK");
  if (!setting || !*setting || std::strcmp(setting, "0") == 0) return;
  FA_REQUIRE(std::strcmp(setting, "1") == 0, "FLASH_ATTN_CHECK is '", setting, "'; it must be 0 or 1");
  check_queries(arguments, problem.geometry);
  check_keys(arguments, problem.geometry);
  check_descale("q_descale", arguments.q_descale);
  check_descale("k_descale", arguments.k_descale);
  check_descale("v_descale", arguments.v_descale);
}

}  // namespace fa
