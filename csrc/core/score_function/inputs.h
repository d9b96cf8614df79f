// The run-time values of a user's score function, and the library that was compiled from it. See docs/flex.md.
#pragma once

#include <stddef.h>

#include "core/util/portability.h"

namespace fa {

struct Launch;
struct Launcher;

namespace score {

// Together these keep Inputs within a kernel's 4 KB of parameters.
constexpr int kMaxTensors = 24, kMaxRank = 6, kMaxNumbers = 160;

// Where a captured tensor's gradient is summed: contiguous fp32, zero at first. A small tensor has several copies, so
// that the additions of different blocks do not queue for one address.
struct Sums {
  float* data;
  uint32_t elements, last_copy;  // there is a power of two of copies
};

struct Captured {
  const char* data;
  int64_t strides[kMaxRank];  // in bytes
  int sizes[kMaxRank];
  Sums sums;
};

struct Inputs {
  float scale;
  Captured tensors[kMaxTensors];
  int64_t numbers[kMaxNumbers];  // a float is the bits of its fp32 value
};

// Where the scores of one of the CPU's vectors lie.
struct Lanes {
  const void* by_head;  // of their sequence
  const int *head, *query, *key;
  int count;
};

// Generated. For one (sequence, query head), it holds all that does not depend on the score, the query or the key.
struct Function;

}  // namespace score

struct CompiledKernels {
  size_t problem_bytes;  // tells a library from other sources apart
  size_t function_bytes;
  bool learns;  // whether a captured tensor gets a gradient
  // Makes a score::Function for each (sequence, query head).
  void (*prepare)(const score::Inputs&, void* by_head, int batch, int heads, const Launch&);

  // On a GPU: the launcher that stands in for an instance of the manifest, or null.
  const Launcher* (*launcher_for)(const char* instance);

  // On the CPU. The first takes products to scores in log2 units, and multiplies ds, if given, by the derivative.
  void (*apply)(const score::Lanes&, float* s, float* ds);
  // Adds to the captured tensors' gradients, given the products and P (dP - delta).
  void (*learn)(const score::Lanes&, const float* s, const float* g);
};

}  // namespace fa
