// A block of the forward pass. It takes one tile of queries, each warp one or two strips of it, and P never leaves
// registers.
#pragma once

#include "core/schedule/forward_order.h"
#include "nvidia/common/store_rows.cuh"
#include "nvidia/sm80/forward/softmax.cuh"
#include "nvidia/sm80/key_loader.cuh"

namespace fa::sm80 {

template <class Config>
class Forward {
  static constexpr DType kDType = Config::kDType;
  static constexpr int kBlockQ = Config::kBlockQ, kBlockK = Config::kBlockK;
  static constexpr int kWarpRows = kBlockQ / Config::kWarps, kStrips = kWarpRows / kStripRows;
  static constexpr int kBlocks = kBlockK / 8;
  static constexpr bool kListed = has_any(Config::kFeatures, kTileMask);

 public:
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  using Loader = KeyLoader<Config, kThreads>;
  using Queries = ResidentRows<kThreads, kBlockQ, Config::kHeadDim, kStrips, Config::kQueriesInRegisters>;
  static constexpr int kSharedBytes = Loader::kBytes + Queries::kBytes;

  FA_DEVICE Forward(const Problem& problem, const ForwardOrder& order, const ForwardItem& item)
      : problem_(problem), order_(order), item_(set_aside(item)), variant_(problem, item.sequence.index, head()) {}

  FA_DEVICE void run(uint32_t shared, const ForwardItem& item) {
    if (!item.keys.empty()) attend(shared, item, item.keys);
    if (Config::kSplitsKeys && item_.slot >= 0) return unrolled<kStrips>([&](int strip) { store_part(strip); });
    if (packed(warp_row()).live) unrolled<kStrips>([&](int strip) { store(strip); });
  }

 private:
  struct KeyRanges {
    typename Loader::Walk walk;
    int last_key;  // where the last step starts
    TileMasking<Streams::kKeys, kBlockK> masking;
  };

  FA_DEVICE Mask mask() const { return {problem_.window, item_.sequence}; }
  FA_DEVICE static int warp_row() { return threadIdx.x / kWarpSize * kWarpRows; }
  FA_DEVICE PackedRow packed(int row) const {
    return Config::kPacks ? order_.packing.row(row) : PackedRow{0, row, true};
  }
  FA_DEVICE int head() const { return item_.head + packed(warp_row()).head; }
  FA_DEVICE int strip_query(int strip) const {
    return item_.first_query + packed(warp_row()).query + strip * kStripRows;
  }

  // The rows of each warp may be of another head.
  FA_DEVICE void start_queries(Queries& queries, const ForwardItem& item) const {
    const Sequence& sequence = item.sequence;
    if constexpr (Config::kQueriesInRegisters) {
      const int query = strip_query(0) - warp_row();
      queries.start(problem_.q, sequence.batch_q, sequence.begin_q + query, head(), sequence.len_q - query,
                    problem_.head_dim);
    } else {
      unrolled<Config::kWarps>([&](int warp) {
        const PackedRow first = packed(warp * kWarpRows);
        const int query = item.first_query + first.query;
        start_rows<kThreads>(HalfTile<kWarpRows, Config::kHeadDim>{rows_from(queries.tile(), warp * kWarpRows).base},
                             problem_.q, sequence.batch_q, sequence.begin_q + query, item.head + first.head,
                             sequence.len_q - query, problem_.head_dim);
      });
    }
  }

  FA_DEVICE void attend(uint32_t shared, const ForwardItem& item, Interval seen) {
    const Sequence& sequence = item.sequence;
    const typename Loader::Walk walk(seen, problem_.mask_plan.lists, sequence.index, item.head, item.tile);
    if (kListed && walk.empty()) return;
    const KeyRanges& ranges =
        set_aside(KeyRanges{walk,
                            walk.first_row(walk.steps() - 1),
                            {Mask(problem_.window, sequence), item.first_query, order_.packing.queries.value}});
    Loader loader(shared, problem_, sequence, item.head, seen);
    Queries queries(shared + Loader::kBytes, warp_row());
    int first_key = walk.first_row(0);
    loader.look_up(first_key);
    start_queries(queries, item);
    loader.start_keys(first_key, true);
    loader.start_values(first_key, true);
    wait_for_tile<1>();

#pragma unroll 1
    for (int step = 0;; ++step) {
      // A list is read before the GEMM, which hides the latency. An interval needs no register for it.
      const bool partial = ranges.walk.partial(step);
      const int listed_key = kListed ? ranges.walk.first_row(step + 1) : 0;
      const auto next_key = [&] { return kListed ? listed_key : ranges.walk.row_after(step, first_key); };
      loader.look_up(next_key());

      // S = Q K^T. Then wait for V, and load the next K.
      Accumulator scores[kStrips][kBlocks] = {};
      gemm_k_major<kDType>(scores, queries, loader.keys);
      wait_for_tile();
      const bool more = first_key != ranges.last_key;
      if (more) loader.start_keys(next_key());

      // The softmax, and O += P V. Then wait for the next K, and load its V.
      exponentiate(scores, first_key, ranges.masking.needed(first_key), partial);
      gemm_mn_major<kDType>(out_, rounded<kDType>(scores), loader.values);
      if (!more) break;
      wait_for_tile();
      first_key = next_key();
      loader.start_values(first_key);
    }
  }

  // From S to P. The output so far is rescaled to match.
  FA_DEVICE void exponentiate(Accumulator (&scores)[kStrips][kBlocks], int first_key, bool masked, bool partial) {
    unrolled<kStrips>([&](int strip) {
      apply_variant(variant_, scores[strip], lane_position(item_.sequence, head(), strip_query(strip), first_key));
    });
    if (masked) {
      unrolled<kStrips>([&](int strip) {
        visible_bits<kBlocks>(mask(), strip_query(strip), first_key).keep_or_fill(scores[strip], -kInfinity);
      });
    }
    if constexpr (kListed) {
      if (partial) {
        unrolled<kStrips>([&](int strip) {
          planned_bits<kBlocks>(problem_.mask_plan.cells, item_.sequence.index, head(), strip_query(strip), first_key)
              .keep_or_fill(scores[strip], -kInfinity);
        });
      }
    }
    softmax_.update(scores, variant_.exponent_scale(), out_);
    if (has_any(Config::kFeatures, kDropout) && problem_.dropout.rng_state) {
      const DropoutStream draws(problem_.dropout, item_.sequence.index, head());
      unrolled<kStrips>([&](int strip) {
        for_each_draw<kBlocks>(draws, strip_query(strip), first_key, [&](int block, int index, bool keep) {
          if (!keep) scores[strip][block].value[index] = 0.f;
        });
      });
    }
  }

  FA_DEVICE void store(int strip) const {
    const int row = item_.sequence.begin_q + strip_query(strip), rows = item_.sequence.len_q - strip_query(strip);
    const RowFinisher finisher(problem_, item_.sequence.index, head());
    RowResult results[2];
    unrolled<2>([&](int half) {
      results[half] = finisher(softmax_.row_offset(2 * strip + half, variant_.exponent_scale()),
                               softmax_.row_sum(2 * strip + half));
      if (lane_column() == 0 && lane_row(half) < rows) {
        *problem_.lse.at(item_.sequence.batch_q, row + lane_row(half), head()) = results[half].lse;
      }
    });
    store_rows<kDType>(out_[strip], {results[0].out_scale, results[1].out_scale},
                       problem_.out.at<uint16_t>(item_.sequence.batch_q, row, head()), problem_.out.row_stride, rows,
                       problem_.head_dim_v);
  }

  FA_DEVICE void store_part(int strip) const {
    const int row = warp_row() + strip * kStripRows;
    unrolled<2>([&](int half) {
      const float offset = softmax_.row_offset(2 * strip + half, variant_.exponent_scale()),
                  sum = softmax_.row_sum(2 * strip + half);
      if (lane_column() == 0) order_.parts.store_statistics(item_.slot, row + lane_row(half), offset, sum);
    });
    store_float_rows(out_[strip], {1.f, 1.f}, order_.parts.sums(item_.slot, row), problem_.head_dim_v,
                     item_.sequence.len_q - strip_query(strip), problem_.head_dim_v);
  }

  const Problem& problem_;
  const ForwardOrder& order_;
  const ForwardItem& item_;
  const Variant<Config::kFeatures> variant_;
  StripSoftmax<kStrips> softmax_;
  Accumulator out_[kStrips][Config::kHeadDimV / 8] = {};
};

}  // namespace fa::sm80
