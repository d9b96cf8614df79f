// Ties the name of a kernel instance to its launcher, in the builds that contain it.
#pragma once

#include "core/quant/operands.h"
#include "host/launch.h"

namespace fa {

struct Split;

using ForwardLauncher = void (*)(const Problem&, const Launch&);
using BackwardLauncher = void (*)(const Problem&, const Gradients&, const Launch&);
using DecodeLauncher = void (*)(const Problem&, const Split&, const Launch&);
using QuantizedForwardLauncher = void (*)(const Problem&, const ForwardOperands&, const Launch&);
using QuantizedBackwardLauncher = void (*)(const Problem&, const Gradients&, const BackwardOperands&, const Launch&);

// At most one of these is set, by the instance's role; none when the build left the instance out.
struct Launcher {
  ForwardLauncher forward = nullptr;
  BackwardLauncher backward = nullptr;
  DecodeLauncher decode = nullptr;
  QuantizedForwardLauncher quantized_forward = nullptr;
  QuantizedBackwardLauncher quantized_backward = nullptr;

  Launcher() = default;
  explicit Launcher(ForwardLauncher launcher) : forward(launcher) {}
  explicit Launcher(BackwardLauncher launcher) : backward(launcher) {}
  explicit Launcher(DecodeLauncher launcher) : decode(launcher) {}
  explicit Launcher(QuantizedForwardLauncher launcher) : quantized_forward(launcher) {}
  explicit Launcher(QuantizedBackwardLauncher launcher) : quantized_backward(launcher) {}

  bool built() const { return forward || backward || decode || quantized_forward || quantized_backward; }
};

bool register_kernel(const char* name, Launcher launcher);

}  // namespace fa

#define FA_REGISTER_KERNEL(name, ...) \
  [[maybe_unused]] static const bool name##_registered = fa::register_kernel(#name, fa::Launcher(&__VA_ARGS__));
