// Rows of tensors that a pass will soon read or write, which its main loop prefetches a few at a time.
#pragma once

#include "cpu/panel.h"

namespace fa::cpu {
namespace {

// A stack, so that what is needed soonest can go on top. Needs clear() before use.
template <int kCapacity>
class Lookahead {
 public:
  static constexpr int kBatch = 8;

  void clear() {
    count_ = 0;
    for (int i = 0; i < kBatch; ++i) rows_[i] = reinterpret_cast<const char*>(this);
  }

  FA_INLINE int count() const { return count_; }
  FA_INLINE void drop_above(int count) { count_ = min_of(count_, count); }

  void add_keys(const Problem& problem, const Tile& tile, Interval keys) {
    const char** to = grow(2 * keys.size());
    for (int key = keys.end - 1; key >= keys.begin; --key) {
      const KeyRows rows = key_rows(problem, tile, key);
      *to++ = rows.k;
      *to++ = rows.v;
    }
  }

  void add_rows(const Panel& panel, const Strided& tensor, DType dtype, const Sequence& sequence) {
    panel.locate(tensor, dtype, sequence, grow(panel.rows));
  }

  // kBatch addresses. When too few rows are left, the others are already in the cache.
  FA_INLINE const char* const* take() {
    const char* const* batch = rows_ + count_;
    count_ = max_of(count_ - kBatch, 0);
    return batch;
  }

 private:
  FA_INLINE const char** grow(int rows) { return rows_ + kBatch + (count_ += rows) - rows; }

  int count_;
  const char* rows_[kBatch + kCapacity];
};

}  // namespace
}  // namespace fa::cpu
