// A warp takes a few queries, and each lane every 32nd key. Only tests ask for the mask, so the scores are plain dot
// products, worked out once for the rows' maxima and once more for the results.
#include "portable/dropout_mask.h"

#include "core/dropout.h"
#include "core/mask/mask.h"
#include "core/variant/variant.h"
#include "portable/fused/team.cuh"

namespace fa::portable {
namespace {

constexpr int kQueries = 4, kWarps = 4;
using AnyVariant = Variant<kSoftCap | kAlibi | kAnyScale | kBias>;

template <DType kDType>
struct Queries {
  const Problem& problem;
  Sequence sequence;
  int head, first;

  FA_FUSED static Pack channels(const Strided& tensor, int batch, int row, int head, int channel) {
    return load({reinterpret_cast<char*>(tensor.at<uint16_t>(batch, row, head) + channel), kDType},
                Slot::of(0, 0, kPack));
  }

  // In log2 units, and -inf where hidden.
  FA_FUSED void score(const AnyVariant& variant, int key, float (&scores)[kQueries]) const {
    const KeyPlace place = locate_key(problem.geometry, sequence, key);
    const int head_k = head / problem.group_size();
    FA_EACH (i, kQueries) scores[i] = 0.f;
#pragma unroll 1
    for (int channel = 0; channel < problem.head_dim; channel += kPack) {
      const Pack k = channels(problem.k, place.batch, place.row, head_k, channel);
      FA_EACH (i, kQueries) {
        const int row = sequence.begin_q + min_of(first + i, sequence.len_q - 1);
        const Pack q = channels(problem.q, sequence.batch_q, row, head, channel);
        FA_EACH (j, kPack) scores[i] += q[j] * k[j];
      }
    }
    const Mask mask(problem.window, sequence);
    variant.apply([&](auto visit) FA_INLINE_LAMBDA {
      FA_EACH (i, kQueries) visit(scores[i], At<>::of(sequence.index, head, first + i, key, mask.diagonal()));
    });
    FA_EACH (i, kQueries) {
      const bool visible = first + i < sequence.len_q && mask.keys_of(first + i).contains(key);
      scores[i] = visible ? scores[i] * variant.exponent_scale() : -kInfinity;
    }
  }
};

template <DType kDType>
__global__ __launch_bounds__(kWarp* kWarps) void dropout_mask_kernel(const Problem problem, uint16_t* mask, int rows,
                                                                     int columns) {
  const int blocks_per_head = rows / (kQueries * kWarps), matrix = blockIdx.x / blocks_per_head;
  const Sequence sequence = locate_sequence(problem.geometry, matrix / problem.heads);
  const int head = matrix % problem.heads, first = (blockIdx.x % blocks_per_head * kWarps + threadIdx.y) * kQueries;
  const Interval keys = Mask(problem.window, sequence).keys_of_any(first, kQueries).overlap({0, columns});
  const Queries<kDType> queries{problem, sequence, head, first};
  const AnyVariant variant(problem, sequence.index, head);
  const DropoutStream draws(problem.dropout, sequence.index, head);

  float scores[kQueries], maxima[kQueries];
  FA_EACH (i, kQueries) maxima[i] = -kInfinity;
  for (int key = keys.begin + threadIdx.x; key < keys.end; key += kWarp) {
    queries.score(variant, key, scores);
    FA_EACH (i, kQueries) maxima[i] = fmaxf(maxima[i], scores[i]);
  }
  FA_EACH (i, kQueries)
    FA_EACH (step, 5) maxima[i] = fmaxf(maxima[i], from_lane_xor(maxima[i], 1 << step));

  for (int key = keys.begin + threadIdx.x; key < keys.end; key += kWarp) {
    queries.score(variant, key, scores);
    FA_EACH (i, kQueries) {
      if (scores[i] == -kInfinity) continue;
      // A dropped score that rounded to -0 would read as kept.
      constexpr uint16_t kSmallest = kDType == DType::kFp16 ? 1 : 0x80, kSign = 0x8000;
      const uint16_t size = max_of(narrow<kDType>(fast_exp2(scores[i] - maxima[i])), kSmallest);
      mask[(int64_t{matrix} * rows + first + i) * columns + key] =
          draws.keeps_score(first + i, key) ? size : size | kSign;
    }
  }
}

}  // namespace

void write_dropout_mask(const Problem& problem, void* mask, int rows, int columns, const Launch& launch) {
  const auto kernel =
      problem.dtype == DType::kFp16 ? dropout_mask_kernel<DType::kFp16> : dropout_mask_kernel<DType::kBf16>;
  const int64_t blocks = int64_t{problem.geometry.batch} * problem.heads * (rows / (kQueries * kWarps));
  kernel<<<checked_grid(blocks, kWarp * kWarps), dim3(kWarp, kWarps), 0, static_cast<cudaStream_t>(launch.stream)>>>(
      problem, static_cast<uint16_t*>(mask), rows, columns);
  check_launch("writing S_dmask");
}

}  // namespace fa::portable
