// Chooses kernels: a pure function of the architecture and the problem, which reads no device data.
#pragma once

#include "host/plan/kernel_table.h"

namespace fa {

constexpr int kDecodeLenQ = 16;

// What a call asks of its products. Problem::dtype is out's, which differs from q's only if that is FP8.
struct Precision {
  Scheme scheme;
  DType q_dtype;
};

// The kernels to run, or the reason why there are none. The CPU needs no kernel from the table.
struct Plan {
  const KernelInfo* forward = nullptr;
  const KernelInfo* quantized = nullptr;  // in place of the forward kernel, or of both backward ones
  const KernelInfo* decode = nullptr;     // beside one of those, it takes the sequences of up to decode_len_q queries
  const KernelInfo* backward = nullptr;
  const KernelInfo* backward_dq = nullptr;
  int decode_len_q = 0, decode_over_k = 0;  // as in Problem
  bool widens_keys = false;                 // the kernels read 16-bit copies of FP8 keys and values
  bool widens_cache = false;  // only the forward kernel does, and the decode kernel takes the requests without one
  bool narrows = false;       // the kernels run on bf16 copies of fp32 tensors
  std::string refusal;

  const KernelInfo* prefill() const { return forward ? forward : quantized; }
  std::vector<const KernelInfo*> kernels() const;
};

Plan plan_forward(Arch arch, const Problem& problem, Precision precision, int num_splits);
Plan plan_backward(Arch arch, const Problem& problem, Precision precision, bool deterministic);

// The plan for a call that must leave `sm_margin` multiprocessors free, which is a refusal if its kernels cannot.
Plan leaving_margin(Plan plan, Arch arch, const Problem& problem, int64_t sm_margin);

// The end of an error about a head size.
std::string head_size_limits();

// Why no architecture has a backward pass for this; empty if one may.
std::string gradient_refusal(const Problem& problem, Scheme scheme);

// Throws if the plan is a refusal, or names a kernel that this build lacks.
void require_runnable(const Plan& plan);

}  // namespace fa
