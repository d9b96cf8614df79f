// cuTensorMapEncodeTiled, with the checks that cuda.h documents.
#include "tensor_map.h"

#include "machine.h"

namespace ptx {

void encode_tensor_map(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* sizes,
                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                       CUtensorMapFloatOOBfill fill) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) fail("invalid tensor map: ", rule);
  };
  constexpr u8 kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};  // CU_TENSOR_MAP_DATA_TYPE_UINT8 to BFLOAT16
  require(size_t(type) < std::size(kElementBytes) && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
              swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
          "its type, interleaving, swizzle or fill is not emulated");
  require(reinterpret_cast<u64>(out) % 64 == 0, "the map must be aligned to 64 bytes");
  require(rank >= 1 && rank <= 5, "the rank must be 1 to 5");
  TensorMap map{.magic = TensorMap::kMagic,
                .rank = u8(rank),
                .element_bytes = kElementBytes[type],
                .swizzle_span = u8(kPieceBytes << swizzle),
                .is_f32 = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                .base = reinterpret_cast<u64>(base)};
  require(map.base % 16 == 0, "the tensor must be aligned to 16 bytes");
  for (u32 axis = 0; axis < rank; ++axis) {
    map.sizes[axis] = sizes[axis], map.strides[axis] = axis ? strides[axis - 1] : 0, map.box[axis] = box[axis];
    require(sizes[axis] >= 1 && sizes[axis] <= u64{1} << 32, "each size must be 1 to 2^32");
    require(map.strides[axis] % 16 == 0 && map.strides[axis] < u64{1} << 40,
            "each stride must be a multiple of 16 below 2^40");
    require(box[axis] >= 1 && box[axis] <= 256, "each side of the box must be 1 to 256");
    require(steps[axis] == 1, "element strides are not emulated");
  }
  const u32 row_bytes = box[0] * map.element_bytes;
  require(row_bytes % 16 == 0, "the box's rows must be multiples of 16 bytes");
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE) {
    require(row_bytes <= map.swizzle_span, "the box's rows must fit the swizzle's span");
    require(row_bytes == map.swizzle_span, "rows shorter than the swizzle's span are not emulated");
  }
  static_assert(sizeof map <= sizeof *out);
  std::memcpy(out, &map, sizeof map);
}

}  // namespace ptx
