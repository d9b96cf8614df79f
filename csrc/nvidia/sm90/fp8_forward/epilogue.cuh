// The quantized forward kernel's epilogue: a warp normalises its 16 rows, and writes their LSE and output.
#pragma once

#include "nvidia/common/store_permuted_rows.cuh"
#include "nvidia/sm90/fp8_forward/config.cuh"

namespace fa::sm90 {

template <class Config>
class QuantizedEpilogue {
  using Terms = typename QuantizedForwardStorage<Config>::Terms;

 public:
  // Writes the LSE. This needs no output, so it need not wait for the last P V.
  FA_DEVICE QuantizedEpilogue(const QuantizedForwardArguments& arguments, const EpilogueParams& params,
                              const Terms& terms, const QuantizedSoftmax& softmax, int warp_row)
      : arguments_(arguments), params_(params), terms_(terms), warp_row_(warp_row) {
    const int rows[2] = {warp_row + lane_row(0), warp_row + lane_row(1)};
    RowResult results[2];
    softmax.finish({terms.rows[rows[0]].shift, terms.rows[rows[1]].shift}, params.finisher, results);
    float* lse = arguments.problem.lse.data + params.lse_offset;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_column() == 0 && rows[half] < params.rows) lse[rows[half]] = results[half].lse;
      out_scales_[half] = results[half].out_scale;
    }
    __syncwarp();
  }

  // `out` holds the channels from `channel` on.
  template <int kBlocks>
  FA_DEVICE void store(Accumulator (&out)[kBlocks], int channel) const {
    const Problem& problem = arguments_.problem;
    const int rows = params_.rows - warp_row_;
    const int64_t offset = params_.out_offset + warp_row_ * problem.out.row_stride + channel;
    scale_rows(out, out_scales_), pin(out);
    if (!transposes_v<Config>(arguments_)) scale_permuted_channels(out, terms_.v_scales + channel);
    store_permuted_rows_as(problem.dtype, out, out_scales_, problem.out, offset, rows, problem.head_dim_v - channel);
    __syncwarp();
  }

 private:
  const QuantizedForwardArguments& arguments_;
  const EpilogueParams& params_;
  const Terms& terms_;
  const int warp_row_;
  float out_scales_[2];
};

}  // namespace fa::sm90
