// Under seqused_q, the attention kernels end each sequence at its last used query. The rest of its slot is filled
// afterwards, with the results of a query that sees no key.
#pragma once

#include "core/sequence.h"
#include "core/softmax.h"

namespace fa {

struct UnusedQueries {
  Problem problem;
  Strided rows;  // out or dq, which becomes 0
  int row_bytes;
  RowValues delta, dlse;  // Without delta, this is the forward pass, which fills the LSE.

  // One of `workers` shares of a (sequence, head). Rows are a whole number of aligned Words.
  template <class Word>
  FA_INLINE void fill(int number, int head, int worker, int workers) const {
    const QuerySlot slot = query_slot(problem.geometry, number);
    const int used = locate_sequence(problem.geometry, number).len_q, words = row_bytes / sizeof(Word);
    for (int64_t index = worker; index < int64_t{slot.rows - used} * words; index += workers) {
      const int row = slot.begin + used + static_cast<int>(index / words), word = static_cast<int>(index % words);
      char* start = static_cast<char*>(rows.data) + rows.offset(slot.batch, row, head) * element_bytes(problem.dtype);
      reinterpret_cast<Word*>(start)[word] = Word{};
      if (word > 0) continue;
      if (delta.data) {
        *delta.at(slot.batch, row, head) = dlse.data ? -*dlse.at(slot.batch, row, head) : 0.f;
      } else {
        *problem.lse.at(slot.batch, row, head) = RowFinisher(problem, number, head)(-kInfinity, 0.f).lse;
      }
    }
  }
};

}  // namespace fa
