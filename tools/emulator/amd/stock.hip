// Launches one generated instance of Composable Kernel's attention on contiguous (heads, length, 128) tensors.
// The command line names the instance's file (INSTANCE), its pass (BACKWARD) and its architecture tag (FAMILY).
#include INSTANCE

namespace {

constexpr int kHeadDim = 128;

template <class Arguments>
Arguments describe(const void* q, const void* k, const void* v, int heads, int queries, int keys) {
  Arguments arguments{q, k, v};
  arguments.batch = 1;
  arguments.nhead_q = arguments.nhead_k = heads;
  arguments.seqlen_q = arguments.max_seqlen_q = queries;
  arguments.seqlen_k = keys;
  arguments.hdim_q = arguments.hdim_v = kHeadDim;
  arguments.stride_q = arguments.stride_k = arguments.stride_v = arguments.stride_o = kHeadDim;
  arguments.nhead_stride_q = arguments.nhead_stride_o = queries * kHeadDim;
  arguments.nhead_stride_k = arguments.nhead_stride_v = keys * kHeadDim;
  arguments.window_size_left = arguments.window_size_right = -1;
  return arguments;
}

template <class Kernel, class Plan>
int launch(const Plan& plan) {
  const auto& [arguments, grid] = plan;
  ck_tile::make_kernel<Kernel::kBlockPerCu, ck_tile::FAMILY>(Kernel{}, grid, Kernel::BlockSize(), 0, arguments)({});
  return hipGetLastError();
}

}  // namespace

#pragma GCC visibility push(default)
#if BACKWARD
extern "C" int backward(void* q, void* k, void* v, void* lse, void* dout, void* delta, void* dq, void* dk, void* dv,
                        int heads, int queries, int keys) {
  auto arguments = describe<fmha_bwd_args>(q, k, v, heads, queries, keys);
  arguments.lse_ptr = lse, arguments.do_ptr = dout, arguments.d_ptr = delta;
  arguments.dq_acc_ptr = dq, arguments.dk_ptr = dk, arguments.dv_ptr = dv;
  arguments.max_seqlen_k = keys;
  arguments.scale = 1 / std::sqrt(float{kHeadDim});
  arguments.stride_do = arguments.stride_dq_acc = arguments.stride_dk = arguments.stride_dv = kHeadDim;
  arguments.nhead_stride_do = arguments.nhead_stride_dq_acc = arguments.nhead_stride_q;
  arguments.nhead_stride_dk = arguments.nhead_stride_dv = arguments.nhead_stride_k;
  arguments.nhead_stride_lsed = queries;
  using Kernel = fmha_bwd_dq_dk_dv_kernel_0;
  return launch<Kernel>(fmha_bwd_dq_dk_dv_create_kargs_and_grids<Kernel>(arguments));
}
#else
extern "C" int forward(void* q, void* k, void* v, void* out, void* lse, int heads, int queries, int keys) {
  auto arguments = describe<fmha_fwd_args>(q, k, v, heads, queries, keys);
  arguments.o_ptr = out, arguments.lse_ptr = lse;
  arguments.scale_s = 1 / std::sqrt(float{kHeadDim});
  arguments.nhead_stride_lse = queries;
  return launch<fmha_kernel_0>(fmha_fwd_create_kargs_and_grids<fmha_kernel_0>(arguments));
}
#endif
#pragma GCC visibility pop
