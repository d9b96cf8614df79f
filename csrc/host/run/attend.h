// The forward pass of every op, from validated arguments to the launch.
#pragma once

#include <functional>

#include "host/args/arguments.h"

namespace fa {

// Runs once every check has passed, with the problem's index arrays bound and before q, k and v are read.
using Preparation = std::function<void(Call&, Problem&)>;

// Fills `out` and returns the LSE.
Tensor attend(const AttentionArguments& arguments, Problem problem, const Tensor& out, const Preparation& prepare = {});

}  // namespace fa
