// The few calls into the GPU runtime, CUDA's or HIP's. A CPU-only build refuses each of them.
#pragma once

#include "host/plan/kernel_table.h"

namespace fa::runtime {

struct Card {
  std::string name;  // such as "sm89" or "gfx942:sramecc+:xnack-"
  std::optional<Arch> arch;
  int multiprocessors;
  int64_t l2_bytes;
};

// "cuda", "hip" or "none".
const char* name();

// Whether the thread's current CUDA context is on this device. False under HIP.
bool has_context_on(int device);

// Also makes the device current for this library's copy of the runtime. A context that is current on it stays so.
const Card& use_device(int device);

// Torch's current stream on the device.
void* current_stream(int device);

// Under an emulator, CPU tensors take the GPU path, and kernels may touch only the memory declared here.
bool emulated();
void declare_buffer(const void* begin, size_t bytes, bool writable);
void forget_buffers();

}  // namespace fa::runtime
