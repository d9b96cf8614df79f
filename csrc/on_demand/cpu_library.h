// Ends the source of a score function's library for the CPU, whose kernels call it for each vector of scores.
#pragma once

#include "host/launch.h"
#include "on_demand/learn.h"

namespace fa::score {
namespace {

const Function& function_of(const Lanes& lanes, int lane) {
  return static_cast<const Function*>(lanes.by_head)[lanes.head[lane]];
}

void prepare(const Inputs& inputs, void* by_head, int batch, int heads, const Launch&) {
  for (int64_t index = 0; index < int64_t{batch} * heads; ++index) {
    static_cast<Function*>(by_head)[index].prepare(inputs, index / heads, index % heads);
  }
}

void apply(const Lanes& lanes, float* s, float* ds) {
  for (int lane = 0; lane < lanes.count; ++lane) {
    const Function& function = function_of(lanes, lane);
    if (ds) ds[lane] *= function.derivative(s[lane], lanes.query[lane], lanes.key[lane]);
    s[lane] = function.score_log2(s[lane], lanes.query[lane], lanes.key[lane]);
  }
}

void learn_from(const Lanes& lanes, const float* s, const float* g) {
  learn(function_of(lanes, 0), [&](auto visit) {
    for (int lane = 0; lane < lanes.count; ++lane) {
      if (g[lane] != 0.f) visit(function_of(lanes, lane), g[lane], s[lane], lanes.query[lane], lanes.key[lane]);
    }
  });
}

}  // namespace
}  // namespace fa::score

extern "C" __attribute__((visibility("default"))) const fa::CompiledKernels* flash_attn_compiled_kernels() {
  using namespace fa::score;
  static const fa::CompiledKernels kernels{
      sizeof(fa::Problem), sizeof(Function), Function::kSites > 0, prepare, nullptr, apply, learn_from};
  return &kernels;
}
