// The forward pass for one tile on AMX.
//
// A chunk is 32 keys of one panel. Its Q K^T is computed between the exponentials of the chunk before, and so never
// leave the first cache. P waits until the block ends or a maximum grows, and is then multiplied with V.
#pragma once

#include <iterator>

#include "cpu/amx/keys.h"
#include "cpu/forward/softmax.h"
#include "cpu/lookahead.h"

namespace fa::cpu {
namespace {

// K and V pass by once for each panel, and should not displace its Q and P from the first cache.
struct StreamedKeys : AmxOperands {
  static constexpr bool kLeftStreams = true;
};

// Lives in a thread's scratch memory and needs no initialisation.
class AmxForward {
 public:
  void run(const Problem& problem, const Tile& tile, Interval keys, PartialRow* partials) {
    const int panels = ceil_div(tile.rows, kRows);
    for (int index = 0; index < panels; ++index) panels_[index].start(problem, tile, index * kRows, kRows);
    const KeyWalk<kKeys> walk(keys);
    for (int step = 0; step < walk.steps(); ++step) {
      const uint32_t seeing = panels_that_see(problem, block_.within(walk.tile(step), keys), panels,
                                              [&](int index) -> const Panel& { return panels_[index]; });
      if (!seeing) continue;
      block_.stage(problem, tile, walk.tile(step), keys);
      lookahead_.clear();
      if (step + 1 < walk.steps()) lookahead_.add_keys(problem, tile, block_.within(walk.tile(step + 1), keys));
      attend_to_block(problem, tile, keys, seeing, partials);
    }
    for (State* panel = panels_; panel < panels_ + panels; ++panel) {
      if (!panel->finished) finish(problem, tile, *panel, partials);
    }
  }

 private:
  static constexpr int kRows = 2 * kLanes, kKeys = 256, kChunk = AmxOperands::kKeyStep;
  static constexpr int kPanels = AmxOperands::kTileRows / kRows;
  static_assert(kPanels <= 32);
  using State = ForwardPanel<AmxOperands, kRows>;
  using Gemm = AmxPatch<StreamedKeys, true, true>;

  // A panel, and the keys of the block that it has yet to see.
  struct Visit {
    State* panel;
    Interval keys;
  };

  void attend_to_block(const Problem& problem, const Tile& tile, Interval keys, uint32_t seeing, PartialRow* partials) {
    Visit visits[kPanels + 2] = {};
    Visit* end = visits;
    for (State* panel = panels_; seeing; ++panel, seeing >>= 1) {
      if (seeing & 1) *end++ = {panel, block_.aligned(block_.keys.overlap(panel->keys_of_any))};
    }
    // Queries are staged only as they are first needed, so that they are still in the cache.
    const auto is_new = [](const Visit& visit) { return visit.panel && !visit.panel->attended; };
    if (is_new(visits[0])) visits[0].panel->stage_queries(problem, tile, rows_);
    buffer_ = 0;
    multiply_keys(problem, visits[0], scores_[0]);
    for (Visit* visit = visits; visit < end; ++visit) {
      State& panel = *visit->panel;
      const bool ends = panel.ends_by(block_.keys.end, keys);
      const int later_rows = lookahead_.count();
      if (is_new(visit[1])) visit[1].panel->stage_queries(problem, tile, rows_);
      if (is_new(visit[2])) lookahead_.add_rows(*visit[2].panel, problem.q, DType::kBf16, tile.sequence);
      if (ends && !partials) lookahead_.add_rows(panel, problem.out, DType::kBf16, tile.sequence);
      attend(problem, tile, visit->keys, panel, visit[1]);
      lookahead_.drop_above(later_rows);
      if (ends) finish(problem, tile, panel, partials);
    }
  }

  // Finds the first chunk's Q K^T in scores_[buffer_], and leaves those of the following visit there.
  FA_ONE_COPY void attend(const Problem& problem, const Tile& tile, Interval keys, State& panel,
                          const Visit& following) {
    // Lazy rescaling: P is first tried against the old maxima, with no search. Its sums show whether those held.
    constexpr float kLargestSum = kChunk << static_cast<int>(kStaleMaximumLimit);
    const bool drops = problem.dropout.rng_state;
    const Interval plain = panel.variant.plain() && !drops ? panel.keys_of_all : Interval{};
    bool fusable = offsets_are_small(panel);
    int waiting = keys.begin;
    for (int key = keys.begin; key < keys.end; key += kChunk, buffer_ ^= 1) {
      const Interval chunk{key, key + kChunk};
      Visit next = chunk.end < keys.end ? Visit{&panel, {chunk.end, keys.end}} : following;
      const auto place = [&] { return p_ + (key - waiting) / 2 * kRows; };
      const float* added = mask_.by_key(problem, panel, chunk);
      if (fusable && !added && plain.covers(key, kChunk)) {
        if (exponentiate(problem, panel, panel.variant.exponent_scale(), kLargestSum, place(), next)) continue;
        next = {};
      }
      if (panel.find_scores(chunk, added, scores_[buffer_], kStaleMaximumLimit, rescales_)) {
        if (waiting < key) add_values(problem, {waiting, key}, panel);
        waiting = key;
        if (panel.attended) rescale_output(problem.head_dim_v, panel);
        fusable = offsets_are_small(panel);
      }
      if (drops) {
        panel.exponentiate(problem, tile, chunk, scores_[buffer_], place(), kept_);
        if (next.panel) multiply_keys(problem, next, scores_[buffer_ ^ 1]);
      } else {
        exponentiate(problem, panel, 1.f, kInfinity, place(), next);
      }
    }
    add_values(problem, {waiting, keys.end}, panel);
  }

  // Fusing the scale with the offset differs from find_scores() by a score's rounding error.
  FA_INLINE static bool offsets_are_small(const State& panel) {
    Ints large{};
    for (int column = 0; column < kRows; column += kLanes) large |= magnitudes(load(panel.maximum + column)) > 256.f;
    return !any(large);
  }

  FA_INLINE void multiply_keys(const Problem& problem, const Visit& visit, float* s) {
    multiply<StreamedKeys>(block_.k_from(visit.keys.begin), {visit.panel->q, kRows}, {s, kRows}, kChunk, kRows,
                           problem.head_dim);
  }

  // Turns scores_[buffer_], times `scale`, into P, and counts it unless a row's sum passes `largest_sum`. Either
  // way, the next chunk is multiplied meanwhile, if it has a panel.
  FA_INLINE bool exponentiate(const Problem& problem, State& panel, float scale, float largest_sum, float* p,
                              const Visit& next) {
    using Self = AmxForward;
    static constexpr decltype(&Self::exponentiate_beside<0>) kBySlabs[] = {
        &Self::exponentiate_beside<0>, &Self::exponentiate_beside<1>, &Self::exponentiate_beside<2>,
        &Self::exponentiate_beside<3>, &Self::exponentiate_beside<4>, &Self::exponentiate_beside<5>,
        &Self::exponentiate_beside<6>, &Self::exponentiate_beside<7>, &Self::exponentiate_beside<8>};
    size_t slabs = next.panel ? slabs_for(problem.head_dim) : 0;
    // Beside a wider head's GEMM, the exponentials are too few to be worth hiding.
    if (slabs >= std::size(kBySlabs)) {
      multiply_keys(problem, next, scores_[buffer_ ^ 1]);
      slabs = 0;
    }
    return (this->*kBySlabs[slabs])(panel, scale, largest_sum, p, next);
  }

  template <int kSlabs>
  bool exponentiate_beside(State& panel, float scale, float largest_sum, float* p, const Visit& next) {
    constexpr int kVectors = kRows / kLanes, kStages = Gemm::kStages;
    static_assert(kChunk / 2 * kVectors == kStages);
    Gemm gemm(kSlabs ? block_.k_from(next.keys.begin) : LeftOperand{}, {kSlabs ? next.panel->q : nullptr, kRows},
              {scores_[buffer_ ^ 1], kRows});
    const char* const* ahead = kSlabs ? lookahead_.take() : nullptr;
    const float* scores = scores_[buffer_];
    Floats offsets[kVectors], sums[kVectors] = {};
    for (int j = 0; j < kVectors; ++j) offsets[j] = -offsets_for(load(panel.maximum + j * kLanes));
    FA_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      if constexpr (kSlabs > 0) {
        gemm.multiply_stage<kSlabs>(stage);
        // A slab of a row is a cache line.
        constexpr int kLines = decltype(lookahead_)::kBatch * kSlabs;
        FA_UNROLL
        for (int line = stage * kLines / kStages; line < (stage + 1) * kLines / kStages; ++line) {
          prefetch_line(ahead[line / kSlabs] + line % kSlabs * kLineFloats * sizeof(float));
        }
      }
      const int step = stage / kVectors, j = stage % kVectors;
      Floats word[2];
      FA_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Floats s = load(scores + (2 * step + i) * kRows + j * kLanes);
        word[i] = AmxOperands::probabilities(multiply_add(s, splat(scale), offsets[j]));
        sums[j] += word[i];
      }
      // g++ would otherwise put off every addition until the end, and spill P.
      asm volatile("" : : "v"(sums[j][0]));
      store(p + stage * kLanes, AmxOperands::pack(word));
    }
    for (const Floats& sum : sums) {
      if (any(sum > largest_sum)) return false;
    }
    for (int j = 0; j < kVectors; ++j) store(panel.sum + j * kLanes, load(panel.sum + j * kLanes) + sums[j]);
    return true;
  }

  void rescale_output(int channels, State& panel) {
    for (int at = 0; at < channels * kRows; at += kLanes) {
      store(panel.out + at, load(panel.out + at) * load(rescales_ + at % kRows));
    }
  }

  FA_INLINE void add_values(const Problem& problem, Interval keys, State& panel) {
    multiply<StreamedKeys>(block_.v_from(keys.begin), {p_, kRows}, {panel.out, kRows, panel.attended},
                           problem.head_dim_v, kRows, keys.size());
    panel.attended = true;
  }

  FA_INLINE void finish(const Problem& problem, const Tile& tile, State& panel, PartialRow* partials) {
    panel.finish(problem, tile, partials ? partials + (&panel - panels_) * kRows : nullptr, rows_);
  }

  State panels_[kPanels];
  AmxKeyBlock<kKeys> block_;
  Lookahead<2 * (kKeys + kRows)> lookahead_;
  MaskPatch mask_;
  int buffer_;
  alignas(64) float scores_[2][kChunk * kRows];
  float p_[kKeys / 2 * kRows];
  float kept_[kChunk * kPanelRows];
  float rows_[kRows * kMaxPitch];
  float rescales_[kRows];
};

}  // namespace
}  // namespace fa::cpu
