// The op _rotary_.
#include <torch/csrc/stable/library.h>

#include "host/args/arguments.h"
#include "host/error.h"
#include "host/run/rows.h"
#include "host/run/sequences.h"

namespace fa {
namespace {

// Far past any table, and safe to add 32-bit values to.
constexpr int64_t kOffsetLimit = int64_t{1} << 62;

struct RotaryArguments {
  Tensor x, cos, sin;
  int64_t offset = 0;
  OptionalTensor offsets = {}, cu_seqlens = {};
  bool interleaved = false, conjugate = false;
};

// Returns the number of sequences.
int validate_rotary(const RotaryArguments& arguments) {
  const Tensor& x = arguments.x;
  const OptionalTensor& cu_seqlens = arguments.cu_seqlens;
  FA_REQUIRE(x.is_cpu() || x.is_cuda(), "x is on ", device_text(x), "; it must be on cpu or cuda");
  FA_REQUIRE(x.dim() == (cu_seqlens ? 3 : 4), "x has shape ", text_of(shape_of(x)),
             "; it must be (batch, length, heads, head size), or (tokens, heads, head size) with cu_seqlens");
  require_wide_floating("x", x);
  require_writable("x", x);
  require_movable("x", x);
  validate_rotary_tables("cos", arguments.cos, "sin", arguments.sin, "x", x);
  FA_REQUIRE(!cu_seqlens || (cu_seqlens->dim() == 1 && cu_seqlens->size(0) > 0), "cu_seqlens has shape ",
             text_of(shape_of(*cu_seqlens)), "; it must be (batch + 1,)");
  const int64_t sequences = cu_seqlens ? cu_seqlens->size(0) - 1 : x.size(0);
  FA_REQUIRE(sequences <= kMaxLength, "the batch size is ", sequences, "; the limit is ", kMaxLength);
  require_indices("cu_seqlens", cu_seqlens, "x", x, {sequences + 1});
  require_indices("offsets", arguments.offsets, "x", x, {sequences});
  return static_cast<int>(sequences);
}

void rotary(StableIValue* values, uint64_t, uint64_t) {
  OpStack stack(values);
  RotaryArguments arguments{stack.take_tensor(), stack.take_tensor(), stack.take_tensor()};
  stack.take(arguments.offset, arguments.offsets, arguments.cu_seqlens, arguments.interleaved, arguments.conjugate);
  const int sequences = validate_rotary(arguments);
  if (checks_only() || arguments.x.numel() == 0 || arguments.cos.numel() == 0 || sequences == 0) return;

  Call call(arguments.x);
  const Tensor x = with_adjacent_channels(arguments.x);
  Rotary tables = bind_rotary(call, arguments.cos, arguments.sin, arguments.interleaved);
  tables.conjugate = arguments.conjugate;
  Rotation job{bind_move(call, x, x, tables), clamp_to(arguments.offset, -kOffsetLimit, kOffsetLimit),
               call.read_array<int32_t>(arguments.offsets), call.read_array<int32_t>(arguments.cu_seqlens), sequences};
  const int32_t* none = nullptr;
  order_boundaries(call, sequences, job.cu_seqlens, none);
  job.rows.channels = 2 * tables.pairs;
  move_rows(call, job);
  if (!has_adjacent_channels(arguments.x)) copy_into(arguments.x, x);
}

}  // namespace
}  // namespace fa

STABLE_TORCH_LIBRARY_IMPL(flash_attn, CompositeExplicitAutograd, m) { m.impl("_rotary_", &fa::rotary); }
