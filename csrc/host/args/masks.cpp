#include "host/args/masks.h"

#include <algorithm>
#include <utility>

#include "host/error.h"
#include "host/run/call.h"

namespace fa {
namespace {

bool broadcasts(const Shape& shape, const Shape& target) {
  return shape.size() <= target.size() &&
         std::equal(shape.rbegin(), shape.rend(), target.rbegin(),
                    [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; });
}

bool is_additive(const Tensor& mask, const AttentionArguments& arguments) {
  return mask.scalar_type() == ScalarType::Float || mask.scalar_type() == out_dtype(arguments);
}

void validate_attn_mask(const Tensor& mask, const AttentionArguments& arguments, const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  const Shape shape = shape_of(mask), scores{geometry.batch, problem.heads, geometry.rows_q, geometry.rows_k};
  const auto require = [&](bool holds, const char* rule) {
    FA_REQUIRE(holds, "attn_mask is ", dtype_text(mask), " of shape ", text_of(shape), " on ", device_text(mask),
               ", and the scores are ", text_of(scores), " on ", device_text(arguments.q), " from ",
               dtype_text(arguments.q), " queries; it must ", rule);
  };
  require(broadcasts(shape, scores), arguments.cache ? "broadcast to (batch, heads, queries, the cache's capacity)"
                                                     : "broadcast to (batch, heads, queries, keys)");
  require(mask.scalar_type() == ScalarType::Bool || is_additive(mask, arguments),
          "have the dtype bool, float32 or that of the output");
  require(mask.is_cpu() == arguments.q.is_cpu() && mask.is_cuda() == arguments.q.is_cuda() &&
              mask.get_device_index() == arguments.q.get_device_index(),
          "be on the device of q");
}

void validate_qq_bias(const Tensor& bias, const AttentionArguments& arguments) {
  FA_REQUIRE(!arguments.attn_mask, "attn_mask and qq_bias cannot be used together");
  require_same_device("qq_bias", bias, "q", arguments.q);
  require_wide_floating("qq_bias", bias);
  FA_REQUIRE(bias.dim() == 2 && bias.size(0) == bias.size(1) && bias.size(0) <= kMaxLength, "qq_bias has shape ",
             text_of(shape_of(bias)), "; it must be a square matrix");
}

void validate_blocks(const Tensor& table, const Tensor& partial, const AttentionArguments& arguments,
                     const Problem& problem) {
  FA_REQUIRE(!arguments.attn_mask || arguments.attn_mask->scalar_type() != ScalarType::Bool,
             "block_mask cannot be used with a boolean attn_mask");
  FA_REQUIRE(!arguments.leftpad_k && !arguments.block_table, "block_mask cannot be used with ",
             arguments.leftpad_name(), " or block_table");
  require_same_device("block_mask", table, "q", arguments.q);
  require_same_device("partial_blocks", partial, "q", arguments.q);
  require_dtype("block_mask", table, ScalarType::Int);
  require_dtype("partial_blocks", partial, ScalarType::Bool);
  const auto is_side = [](int64_t size) { return size > 0 && size <= kMaxLength && size % MaskCells::kSide == 0; };
  FA_REQUIRE(
      partial.dim() == 3 && partial.size(0) <= kMaxLength && is_side(partial.size(1)) && is_side(partial.size(2)),
      "partial_blocks has shape ", text_of(shape_of(partial)),
      "; it must be (blocks, queries, keys), with sides that are multiples of ", MaskCells::kSide);
  const Geometry& geometry = problem.geometry;
  const Shape least{geometry.batch, problem.heads, ceil_div<int64_t>(geometry.rows_q, partial.size(1)),
                    ceil_div<int64_t>(geometry.rows_k, partial.size(2))};
  FA_REQUIRE(table.dim() == 4 && broadcasts({table.size(0), table.size(1), 1, 1}, least) && table.size(2) >= least[2] &&
                 table.size(3) >= least[3] && table.size(3) <= kMaxLength,
             "block_mask has shape ", text_of(shape_of(table)), "; it must be ", text_of(least),
             ", or have 1 for the batch or the heads, or more rows or columns");
}

MaskType type_of(const Tensor& mask) {
  const ScalarType dtype = mask.scalar_type();
  return dtype == ScalarType::Bool    ? MaskType::kBool
         : dtype == ScalarType::Half  ? MaskType::kFp16
         : dtype == ScalarType::Float ? MaskType::kFp32
                                      : MaskType::kBf16;
}

MaskTensor read_mask(Call& call, const Tensor& mask, int64_t queries, int64_t columns) {
  const int64_t bytes = static_cast<int64_t>(mask.element_size());
  const bool fits = max_of(broadcast_stride(mask, 1), broadcast_stride(mask, 2)) * bytes <= UINT32_MAX;
  const Tensor usable = fits ? mask : fa::contiguous(mask);
  const auto stride = [&](int from_end) { return broadcast_stride(usable, from_end) * bytes; };
  return {static_cast<const char*>(call.in_place(usable, false).data),
          stride(4),
          stride(3),
          static_cast<uint32_t>(stride(2)),
          static_cast<uint32_t>(stride(1)),
          static_cast<int>(queries),
          static_cast<int>(columns),
          type_of(mask),
          false,
          false};
}

BlockMask read_blocks(Call& call, const Tensor& stated, const Tensor& partial) {
  const Tensor table = has_adjacent_channels(stated) && stated.stride(2) <= INT32_MAX ? stated : fa::contiguous(stated);
  BlockMask blocks{static_cast<const int32_t*>(call.in_place(table, false).data),
                   broadcast_stride(table, 4),
                   broadcast_stride(table, 3),
                   static_cast<int>(broadcast_stride(table, 2)),
                   read_mask(call, partial, partial.size(1), partial.size(2)),
                   static_cast<int>(partial.size(0))};
  blocks.partial.batch_stride = std::exchange(blocks.partial.head_stride, 0);
  if (blocks.partial_count == 0) blocks.partial.data = nullptr;
  return blocks;
}

}  // namespace

int64_t broadcast_stride(const Tensor& tensor, int64_t from_end) {
  const int64_t dim = tensor.dim() - from_end;
  return dim >= 0 && tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
}

void validate_masks(const AttentionArguments& arguments, const Problem& problem) {
  FA_REQUIRE(!arguments.cu_seqlens_q || !(arguments.attn_mask || arguments.block_mask),
             arguments.attn_mask ? "attn_mask" : "block_mask", " needs a dense batch, without cu_seqlens_q");
  FA_REQUIRE(arguments.block_mask.has_value() == arguments.partial_blocks.has_value(),
             "block_mask and partial_blocks must be given together, or neither");
  FA_REQUIRE(!arguments.gather_kv_indices || !(arguments.attn_mask || arguments.block_mask || arguments.qq_bias),
             "gather_kv_indices cannot be used with a mask; make the hidden keys' indices negative");
  if (arguments.attn_mask) validate_attn_mask(*arguments.attn_mask, arguments, problem);
  if (arguments.qq_bias) validate_qq_bias(*arguments.qq_bias, arguments);
  if (arguments.block_mask) validate_blocks(*arguments.block_mask, *arguments.partial_blocks, arguments, problem);
}

void bind_masks(Call& call, const AttentionArguments& arguments, Problem& problem) {
  const Geometry& geometry = problem.geometry;
  if (geometry.batch == 0 || geometry.rows_q == 0 || geometry.rows_k == 0 || problem.heads == 0) return;
  if (arguments.attn_mask) problem.mask = read_mask(call, *arguments.attn_mask, geometry.rows_q, geometry.rows_k);
  if (const OptionalTensor& bias = arguments.qq_bias; bias && bias->numel() > 0) {
    problem.mask = read_mask(call, *bias, bias->size(0), bias->size(1));
    problem.mask.from_diagonal = true;
  }
  problem.mask.over_cache = arguments.cache || arguments.qq_bias || arguments.block_table;
  if (arguments.block_mask) problem.block_mask = read_blocks(call, *arguments.block_mask, *arguments.partial_blocks);
}

}  // namespace fa
