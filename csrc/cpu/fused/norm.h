// Layer and RMS norm, a row at a time.
#pragma once

#include "cpu/fused/rows.h"

namespace fa::cpu {
namespace {

// Applies dropout to a row of x[input] or of its gradient.
inline void drop(const Norm& call, int input, int row, float* values, uint8_t* keep_mask = nullptr) {
  if (!call.dropout.seed) return;
  const uint64_t first = uint64_t(row) * call.width;
  uint32_t kept = 0;
  for (int column = 0; column < call.width; ++column) {
    const uint64_t index = first + column;
    if (column == 0 || index % kPack == 0) kept = call.dropout.kept(input, index / kPack);
    const uint32_t keeps = kept >> index % kPack & 1;
    values[column] = bit_cast<float>(bit_cast<uint32_t>(values[column] * call.dropout.keep_scale) & -keeps);
    if (keep_mask) keep_mask[index] = keeps;
  }
}

inline void read_weight(const Norm& call, int output, float* to) {
  read(call.weight[output][0], call.width, to);
  fill(to, call.width, [&](int i) { return load(to + i) + call.weight_offset; });
}

inline void norm(const NormForward& call, const FusedTask& task) {
  const int width = call.width, outputs = call.out[1] ? 2 : 1;
  float *total = task.row(0), *other = task.row(1);
  float *weights[] = {task.row(2), task.row(3)}, *biases[] = {task.row(4), task.row(5)};
  for (int output = 0; output < outputs; ++output) {
    read_weight(call, output, weights[output]);
    if (call.bias[output]) read(call.bias[output][0], width, biases[output]);
  }
  for (int row = task.begin; row < task.end; ++row) {
    read(call.x[0][row], width, total);
    if (call.rowscale) {
      fill(total, width, [total, scale = call.rowscale[row].get(0)](int i) { return load(total + i) * scale; });
    }
    drop(call, 0, row, total, call.keep_mask[0]);
    if (call.residual) read(call.residual[row], width, other), add_row(other, width, 1.f, total);
    if (call.x[1]) {
      read(call.x[1][row], width, other);
      drop(call, 1, row, other, call.keep_mask[1]);
      add_row(other, width, 1.f, total);
    }
    if (call.total) write(total, width, call.total[row]);

    const float mean = call.rms ? 0.f : sum_of(width, [&](int i) { return load(total + i); }) / width;
    const auto centred = [&](int i) { return load(total + i) - mean; };
    const float variance = sum_of(width, [&](int i) { return centred(i) * centred(i); }) / width;
    const float rstd = 1.f / sqrtf(variance + call.eps);
    call.statistics[row] = {mean, rstd};
    for (int output = 0; output < outputs; ++output) {
      const float *weight = weights[output], *bias = biases[output];
      fill(other, width, [&](int i) { return centred(i) * rstd * load(weight + i) + load(bias + i); });
      write(other, width, call.out[output][row]);
    }
  }
}

inline void norm_backward(const NormBackward& call, const FusedTask& task) {
  const int width = call.width, outputs = call.dout[1] ? 2 : 1;
  float *unit = task.row(4), *dunit = task.row(5), *other = task.row(6), *weights[] = {task.row(7), task.row(8)};
  for (int output = 0; output < outputs; ++output) read_weight(call, output, weights[output]);
  for (int row = task.begin; row < task.end; ++row) {
    const float mean = call.statistics[row].mean, rstd = call.statistics[row].rstd;
    read(call.total[row], width, unit);
    fill(unit, width, [&](int i) { return (load(unit + i) - mean) * rstd; });
    for (int output = 0; output < outputs; ++output) {
      float *dweight = task.row(2 * output), *dbias = task.row(2 * output + 1);
      const float* weight = weights[output];
      read(call.dout[output][row], width, other);
      fill(dunit, width, [&](int i) {
        const Floats dout = load(other + i);
        store(dweight + i, load(dweight + i) + dout * load(unit + i));
        store(dbias + i, load(dbias + i) + dout);
        return dout * load(weight + i) + (output ? load(dunit + i) : Floats{});
      });
    }
    const float mean_dunit = call.rms ? 0.f : sum_of(width, [&](int i) { return load(dunit + i); }) / width;
    const float mean_product = sum_of(width, [&](int i) { return load(dunit + i) * load(unit + i); }) / width;

    float* dtotal = dunit;
    fill(dtotal, width,
         [&](int i) { return through_norm(load(unit + i), load(dunit + i), mean_dunit, mean_product, rstd); });
    if (call.dtotal) read(call.dtotal[row], width, other), add_row(other, width, 1.f, dtotal);
    if (call.dresidual) write(dtotal, width, call.dresidual[row]);
    if (call.dx[1]) {
      memcpy(other, dtotal, width * sizeof(float));
      drop(call, 1, row, other);
      write(other, width, call.dx[1][row]);
    }
    drop(call, 0, row, dtotal);
    write(dtotal, width, call.dx[0][row], 0, call.rowscale ? call.rowscale[row].get(0) : 1.f);
  }
}

}  // namespace
}  // namespace fa::cpu
