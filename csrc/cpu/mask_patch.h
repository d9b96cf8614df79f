// What a call's mask does to a panel's scores for some keys. The CPU needs no plan: it reads the mask where it lies.
#pragma once

#include "cpu/panel.h"

namespace fa::cpu {
namespace {

// Lives in a thread's scratch memory and needs no initialisation. Keys come at most kBlockKeys at a time.
class MaskPatch {
 public:
  // Whether the call's boolean mask hides all these keys from the whole panel. There may be any number of them.
  FA_ONE_COPY static bool hides(const Problem& problem, const Panel& panel, Interval keys) {
    return is_uniform(problem, panel, keys, false);
  }

  // What to add to the scores in log2 units, as [row][key] with a pitch of kBlockKeys. Null if there is nothing.
  FA_ONE_COPY const float* by_row(const Problem& problem, const Panel& panel, Interval keys) {
    const bool hides_some = problem.has_boolean_mask() && !is_uniform(problem, panel, keys, true);
    if (!hides_some && !problem.mask.additive()) return nullptr;
    for (int row = 0; row < panel.columns; ++row) {
      float* added = by_row_ + row * kBlockKeys;
      memset(added, 0, kBlockKeys * sizeof(float));
      if (row >= panel.rows) continue;
      if (problem.mask.additive()) read_bias(problem, panel, row, keys, added);
      if (!hides_some) continue;
      for_each_run(problem, panel, row, keys, [&](int first, int count, const char* bytes, int64_t stride) {
        float* to = added + (first - keys.begin);
        strided(stride, 1, count, [&](int key, int64_t at) { to[key] = bytes[at] ? to[key] : -kInfinity; });
        return true;
      });
    }
    return by_row_;
  }

  // The same as [key][row], with a pitch of kPanelRows.
  FA_INLINE const float* by_key(const Problem& problem, const Panel& panel, Interval keys) {
    if (!problem.masked() || !by_row(problem, panel, keys)) return nullptr;
    transpose(by_row_, kBlockKeys, by_key_, kPanelRows, panel.columns, keys.size());
    return by_key_;
  }

 private:
  // Calls visit(index, index * stride), in a loop that the compiler can vectorise if the stride is `adjacent`.
  template <class Visit>
  FA_INLINE static void strided(int64_t stride, int adjacent, int count, Visit visit) {
    if (stride == adjacent) {
      for (int index = 0; index < count; ++index) visit(index, int64_t{index} * adjacent);
    } else {
      for (int index = 0; index < count; ++index) visit(index, index * stride);
    }
  }

  // Calls visit(first key, count, bytes, stride) for the runs of a row's boolean mask, while that returns true.
  template <class Visit>
  FA_INLINE static bool for_each_run(const Problem& problem, const Panel& panel, int row, Interval keys, Visit visit) {
    static constexpr char kStates[] = {kHidden, kWhole};
    keys = keys.overlap({panel.key_begin[row], panel.key_end[row]});
    const int sequence = panel.sequence_index, head = panel.head[row], query = panel.query[row];
    const BlockMask& blocks = problem.block_mask;
    const MaskTensor& mask = blocks.table ? blocks.partial : problem.mask;
    const auto bytes_at = [&](const char* origin, int64_t down, int64_t across) {
      return origin + down * mask.query_stride + across * mask.column_stride;
    };
    if (!blocks.table) {
      const int column = keys.begin + first_column(mask, problem.geometry, sequence);
      return visit(keys.begin, keys.size(), bytes_at(mask.origin(sequence, head), query, column), mask.column_stride);
    }
    for (int key = keys.begin, count; key < keys.end; key += count) {
      const int entry = blocks.entry(sequence, head, query / mask.queries, key / mask.columns);
      count = min_of(keys.end - key, mask.columns - key % mask.columns);
      const bool partial = entry >= kFirstPartial;
      const char* bytes =
          partial ? bytes_at(mask.origin(entry - kFirstPartial, 0), query % mask.queries, key % mask.columns)
                  : kStates + entry;
      if (!visit(key, count, bytes, partial ? mask.column_stride : 0)) return false;
    }
    return true;
  }

  static bool is_uniform(const Problem& problem, const Panel& panel, Interval keys, bool visible) {
    const auto uniform = [&](int, int count, const char* bytes, int64_t stride) {
      char differs = 0;
      strided(stride, 1, stride ? count : min_of(count, 1), [&](int, int64_t at) { differs |= !bytes[at] == visible; });
      return !differs;
    };
    for (int row = 0; row < panel.rows; ++row) {
      if (!for_each_run(problem, panel, row, keys, uniform)) return false;
    }
    return true;
  }

  static void read_bias(const Problem& problem, const Panel& panel, int row, Interval keys, float* added) {
    const MaskTensor& mask = problem.mask;
    const int shift = first_column(mask, problem.geometry, panel.sequence_index);
    const Interval read = keys.overlap({-shift, mask.columns - shift});
    if (panel.query[row] >= mask.queries || read.empty()) return;
    const char* from = mask.origin(panel.sequence_index, panel.head[row]) +
                       int64_t{panel.query[row]} * mask.query_stride + int64_t{read.begin + shift} * mask.column_stride;
    float* to = added + (read.begin - keys.begin);
    const auto convert = [&](auto element, auto widened) {
      strided(mask.column_stride, sizeof element, read.size(),
              [&](int key, int64_t at) { to[key] = widened(*reinterpret_cast<const decltype(element)*>(from + at)); });
    };
    if (mask.type == MaskType::kFp32) convert(float{}, [](float value) { return value; });
    if (mask.type == MaskType::kBf16) convert(uint16_t{}, [](uint16_t bits) { return widen<DType::kBf16>(bits); });
    if (mask.type == MaskType::kFp16) convert(uint16_t{}, [](uint16_t bits) { return widen<DType::kFp16>(bits); });
    // bias_log2() in each lane.
    for (int key = 0; key < keys.size(); key += kLanes) {
      const Floats bias = load(added + key);
      store(added + key, bias == -kInfinity ? bias : greater_of(splat(-kLargestFloat), bias * kLog2e));
    }
  }

  alignas(64) float by_row_[kScoreFloats];
  float by_key_[kScoreFloats];
};

// A bit for each of up to 32 panels that sees some of these keys.
template <class PanelAt>
FA_INLINE uint32_t panels_that_see(const Problem& problem, Interval keys, int panels, PanelAt panel_at) {
  uint32_t seeing = 0;
  for (int index = 0; index < panels; ++index) {
    const Panel& panel = panel_at(index);
    const bool hidden = keys.overlap(panel.keys_of_any).empty() ||
                        (problem.has_boolean_mask() && MaskPatch::hides(problem, panel, keys));
    seeing |= uint32_t{!hidden} << index;
  }
  return seeing;
}

}  // namespace
}  // namespace fa::cpu
