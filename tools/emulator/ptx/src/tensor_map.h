#pragma once

#include <cuda.h>

namespace ptx {

// Takes cuTensorMapEncodeTiled's arguments, and throws a Fault where that would return an error.
void encode_tensor_map(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* sizes,
                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                       CUtensorMapFloatOOBfill fill);

}  // namespace ptx
