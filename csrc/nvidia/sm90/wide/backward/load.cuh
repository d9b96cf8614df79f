// The wide backward kernel's producer. The resident tiles go through the ring first.
#pragma once

#include "nvidia/sm90/wide/backward/config.cuh"

namespace fa::sm90::wide {

template <class Pass, class Config>
FA_DEVICE void produce_backward(const BackwardArguments& arguments, BackwardStorage<Config>& shared, int warp) {
  constexpr bool kKeysResident = Pass::kKeysResident;
  const Problem& problem = Pass::problem(arguments);
  const BackwardItem<Config>& item = shared.item;
  if (uniform(item.walk.steps()) == 0) return;
  Producer<typename Pass::Ring> ring(shared.template tiles<Pass>().ring, shared.signals, warp);

  const Sequence sequence = uniform_copy(item.sequence);
  // Calls load(the tile's Boxes or Rows).
  const auto with_place = [&](bool keys, Interval live, int first, int head, auto load) FA_INLINE_LAMBDA {
    const auto origin = [&](int row, int) { return (keys ? key_origin : query_origin)(sequence, first + row, head); };
    if (live.covers(first, kRows)) return load(Boxes{kRows, origin(0, 0)});
    load(Rows::of({live.begin - first, live.end - first}, origin));
  };
  // The next tile's announcement covers these stores too.
  const auto load_statistics = [&](int first, int head) {
    if (const int row = threadIdx.x; row < kRows) {
      shared.statistics[ring.stage_for_scores()][row] =
          query_statistics(problem, arguments.gradients, sequence, first + row, head);
    }
  };

  const Side& resident = kKeysResident ? arguments.keys : arguments.queries;
  const Side& streamed = kKeysResident ? arguments.queries : arguments.keys;
  if (!kKeysResident) load_statistics(item.first_row, item.head);
  const auto load_for_scores = [&](const Side& side, const auto& place) FA_INLINE_LAMBDA {
#pragma unroll
    for (int which = 0; which <= Pass::kNeedsDs; ++which)
      ring.template load_for_scores<Pass::kDType>(side.source(which), place);
  };
  with_place(kKeysResident, {0, kKeysResident ? sequence.len_k : sequence.len_q}, item.first_row, item.head,
             [&](const auto& place) FA_INLINE_LAMBDA { load_for_scores(resident, place); });

  const int head_k = uniform(item.first_query_head / problem.group_size());
  const Interval met = uniform_copy(item.met);
  for_each_step(item, [&](int step, int head) FA_INLINE_LAMBDA {
    const int first = uniform(item.walk.first_row(step));
    if (kKeysResident) load_statistics(first, head);
    with_place(!kKeysResident, met, first, kKeysResident ? head : head_k, [&](const auto& place) FA_INLINE_LAMBDA {
      load_for_scores(streamed, place);
      if (!Pass::kNeedsDs) ring.template load_for_sums<Pass::kDType>(streamed.source(1), place);
    });
  });
}

}  // namespace fa::sm90::wide
