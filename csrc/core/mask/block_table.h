// Turns a BlockMask's lists of key blocks into the table that core/mask/records.h describes.
#pragma once

#include "core/problem.h"

namespace fa {

// Every tensor is int32, with the axes (batch, head, row of blocks, entry).
struct BlockTableJob {
  struct Row {
    int batch, head, row;

    FA_INLINE int32_t* in(const Strided& tensor) const { return tensor.at<int32_t>(batch, head, row); }
  };
  struct Lists {
    Strided counts, indices;
    int width;  // 0: there are none
  };

  Lists partial, full;
  // The table's entry for each block that may be partial, and kHidden for the others. Without it, none is partial.
  Strided slots;
  int32_t* complete;  // cleared if a partial block has no slot
  Strided table;
  int batch, heads, rows, columns;

  FA_INLINE int64_t count() const { return int64_t{batch} * heads * rows; }
  FA_INLINE Row row(uint32_t number) const {
    return {static_cast<int>(number / rows / heads), static_cast<int>(number / rows % heads),
            static_cast<int>(number % rows)};
  }

  // One of `threads` threads' share of a row. barrier() must wait for them all.
  template <class Barrier>
  FA_INLINE void fill(Row at, int thread, int threads, Barrier barrier) const {
    int32_t* entries = at.in(table);
    const auto for_each_listed = [&](const Lists& lists, auto visit) {
      const int listed = lists.width ? min_of(*at.in(lists.counts), lists.width) : 0;
      for (int place = thread; place < listed; place += threads) {
        const int column = at.in(lists.indices)[place];
        if (0 <= column && column < columns) visit(column);
      }
    };
    for (int column = thread; column < columns; column += threads) entries[column] = kHidden;
    barrier();
    for_each_listed(partial, [&](int column) {
      const int entry = slots.data ? at.in(slots)[column] : kWhole;
      entries[column] = entry;
      if (entry == kHidden) *complete = 0;
    });
    barrier();
    for_each_listed(full, [&](int column) { entries[column] = kWhole; });
  }
};

}  // namespace fa
