// Decides which of a forward kernel's work items to split by keys. The host does so for equal lengths, and the kernel
// that writes the work list for any others.
//
// Blocks take items as they become free, so the card idles when the last round of items is short, or when a few items
// outlast all the others. Splitting just those items mends both, with a workspace that depends only on the card.
#pragma once

#include "core/schedule/work_list.h"

namespace fa {

// Costs, as the number of keys that a block would go through in the same time.
constexpr int kItemCost = 128;   // of starting and ending any item
constexpr int kPartCost = 256;   // the same for a part, whose result is stored in fp32 and read again
constexpr int kMergeCost = 768;  // of the kernel that joins the parts

// The workspace holds this many parts for each block that the card runs at once.
constexpr int kPartsPerWorker = 3;

struct SplitLimits {
  int workers;     // blocks that run at once
  int block_k;     // parts begin at its multiples
  int most_parts;  // of an item; 1: no splitting
  bool insists;    // the caller asked for that many

  FA_INLINE int capacity() const { return kPartsPerWorker * workers; }
};

// A batch's items. Their lengths count keys.
struct Workload {
  int items, longest;
  float total;

  // How long each block works, if all end together.
  FA_INLINE float share(int workers) const { return total / workers; }
  FA_INLINE bool even() const { return total >= 0.8f * longest * items; }
};

// The time until the last block ends, in keys. Nearly equal items run in rounds.
FA_INLINE float time_in_keys(const Workload& load, const KeySplit& split, const SplitLimits& limits) {
  const bool splits = split.items > 0;
  const float whole = load.longest + kItemCost;
  const float part = ceil_div(ceil_div(load.longest, limits.block_k), split.parts) * limits.block_k + kPartCost;
  const int wholes = load.items - split.items;
  float time = ceil_div(wholes, limits.workers) * whole + ceil_div(split.all_parts(), limits.workers) * part;
  if (!load.even()) {
    const float work = load.total + 1.f * wholes * kItemCost + 1.f * split.all_parts() * kPartCost;
    time = max_of(1.1f * work / limits.workers, splits ? part : whole);
  }
  return time + (splits ? kMergeCost : 0);
}

// `long_items` take over half a block's share each. They come first.
FA_INLINE KeySplit choose_split(const Workload& load, int long_items, const SplitLimits& limits) {
  const int most = min_of(limits.most_parts, ceil_div(load.longest, limits.block_k));
  if (most < 2 || load.items == 0) return {};
  if (limits.insists) {
    const int parts = min_of(most, limits.capacity());
    return {min_of(load.items, limits.capacity() / parts), parts};
  }
  KeySplit best;
  float least = 0.96f * time_in_keys(load, best, limits);
  const auto consider = [&](int items, int parts) {
    const KeySplit split{items, min_of(parts, most)};
    if (const float time = time_in_keys(load, split, limits); parts > 1 && time < least) best = split, least = time;
  };
  if (!load.even()) {
    const int items = clamp_to(long_items, 1, limits.capacity() / 2);
    const float part = max_of(0.5f * load.share(limits.workers), 1.f * kPartCost);
    consider(items, min_of(static_cast<int>(load.longest / part) + 1, limits.capacity() / items));
  } else if (const int left = load.items % limits.workers; left > 0) {
    // The items of the short round fill a few rounds of parts.
    for (int rounds = 1; rounds <= kPartsPerWorker; ++rounds) consider(left, rounds * limits.workers / left);
  }
  return best;
}

}  // namespace fa
