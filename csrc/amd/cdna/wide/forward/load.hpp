// A wave's channels of Q, K and V, and its part of the GEMM that sums over them.
#pragma once

#include "amd/cdna/forward/load.hpp"
#include "amd/cdna/wide/forward/config.hpp"

namespace fa::cdna::wide {

// A segment's rows past its last repeat that one.
FA_DEVICE int row_of_lane(const Segment& segment, int tile) {
  return min_of<int>(tile * kMfmaRows + lane_column(), segment.rows - 1);
}

// One slice of a segment's two tiles of rows, as the B operands of K Q'.
template <DType kDType, int kDepth>
struct QuerySlice {
  Fragment fragments[2][kDepth];
  Lift<kDType> lifts[2];

  FA_DEVICE QuerySlice(const Segment& segment, const Strided& tensor, Slice slice) {
    unrolled<2>([&](int tile) FA_LAMBDA {
      load_lane_row(fragments[tile], segment.row_in<uint16_t>(tensor, row_of_lane(segment, tile)) + slice.first,
                    slice.width);
    });
  }

  FA_DEVICE void await() {
    unrolled<2>([&](int tile) FA_LAMBDA {
      lifts[tile] = lift_in_place<kDType>(fragments[tile]);
      unrolled<kDepth>([&](int index) FA_LAMBDA { keep_in_agprs(fragments[tile][index]); });
    });
  }
};

template <class Traits>
FA_DEVICE auto slice_stream(const BlockKeys<Traits>& keys, const Strided& tensor, Slice slice, int step = 0) {
  return keys.rows(slice.of<Traits::kKvDType>(tensor), slice.width, step, 0);
}

template <int kWidth, class Traits>
FA_DEVICE auto slice_lift(const BlockKeys<Traits>& keys, const Strided& tensor, Slice slice) {
  return measure_lift<Traits::kKvDType, kWidth, 1>(
      keys.walk.steps(), [&](int step) FA_LAMBDA { return first_rows(slice_stream(keys, tensor, slice, step)); });
}

// A wave's 16 channels of the tail are one fragment, which comes straight from global memory.
template <class Traits>
class Tail {
 public:
  // MLA's K may have no channel at all. Any other row will then do, since it meets zeros.
  FA_DEVICE Tail(const BlockKeys<Traits>& keys, const Segment& segment)
      : slice_(keys.problem.head_dim, Traits::kTailAt + wave_index() * kMfmaDepth, kMfmaDepth),
        tensor_(keys.problem.head_dim ? keys.problem.k : keys.problem.v),
        q_(segment, keys.problem.q, slice_),
        stream_(slice_stream(keys, tensor_, slice_)) {
    request();
  }

  FA_DEVICE void await(const BlockKeys<Traits>& keys) {
    lift_ = slice_lift<kMfmaDepth>(keys, tensor_, slice_);
    q_.await();
  }

  // Starts this step's parts of S, and requests the next step.
  FA_DEVICE void multiply(auto widener, Accumulator (&parts)[2]) {
    // A copy that the compiler cannot put off lets the next step be requested first.
    uint32_t zero = 0;
    refresh(zero);
    const Fragment k = lift_(widener.template widen<8>(packet_)) ^ zero;
    pin_value(k);
    pin_order();
    request();
    unrolled<2>([&](int tile) FA_LAMBDA {
      mfma<Traits::kDType>(parts[tile], k, q_.fragments[tile][0]);
      parts[tile] *= lift_.inverse() * q_.lifts[tile].inverse();
    });
  }

 private:
  FA_DEVICE void request() {
    packet_ = stream_.next().for_row(lane_column()).template load<8>(lane_column(), 8 * lane_half());
    pin_order();
  }

  Slice slice_;
  const Strided& tensor_;
  QuerySlice<Traits::kDType, 1> q_;
  typename Traits::Stream stream_;
  typename Traits::Stream::Source::template Packet<8> packet_;
  Lift<Traits::kKvDType> lift_;
};

// In place of a tail or of K's slices, for an instance that has none.
struct Absent {
  FA_DEVICE explicit Absent(const auto&...) {}
};

template <class Traits>
class ForwardLoader {
  static constexpr bool kIsLatent = Traits::kIsLatent;
  static constexpr DType kDType = Traits::kDType, kStored = Traits::kKvDType;
  using Stream = typename Traits::Stream;

 public:
  // Requests Q and the first step.
  FA_DEVICE ForwardLoader(const BlockKeys<Traits>& keys, const Segment& segment, const Patches& patches)
      : k_slice_(Slice::of_wave(kIsLatent ? keys.problem.head_dim_v : keys.problem.head_dim)),
        v_slice_(Slice::of_wave(keys.problem.head_dim_v)),
        q_(segment, kIsLatent ? keys.problem.qv : keys.problem.q, k_slice_),
        tail_(keys, segment),
        keys_(key_stream(keys), patches),
        values_(slice_stream(keys, keys.problem.v, v_slice_), patches) {
    if constexpr (!kIsLatent) keys_.lift = slice_lift<kSliceWidth>(keys, keys.problem.k, k_slice_);
    values_.lift = slice_lift<kSliceWidth>(keys, keys.problem.v, v_slice_);
    if constexpr (Traits::kHasTail) tail_.await(keys);
    q_.await();
  }

  // Writes this step's slices to the wave's patches, requests the next step's, and gives the wave's parts of S' = K Q'.
  FA_DEVICE void multiply(auto widener, Accumulator (&parts)[2]) {
    if constexpr (Traits::kHasTail) tail_.multiply(widener, parts);
    if constexpr (!kIsLatent) keys_.stage(widener);
    values_.stage(widener);

    const auto exponent = [&](int tile) FA_LAMBDA { return scored().lift.exponent + q_.lifts[tile].exponent; };
    unrolled<2>([&](int tile) FA_LAMBDA { parts[tile] *= power_of_two(exponent(tile)); });
    read_ahead<kSliceDepth>([&](int index) FA_LAMBDA { return scored().k_major(index); },
                            [&](int index, Fragment k) FA_LAMBDA {
                              mfma<kDType>(parts[0], k, q_.fragments[0][index]);
                              mfma<kDType>(parts[1], k, q_.fragments[1][index]);
                            });
    unrolled<2>([&](int tile) FA_LAMBDA { parts[tile] *= power_of_two(-exponent(tile)); });
  }

  FA_DEVICE auto value_lift() const { return values_.lift; }

 private:
  FA_DEVICE auto key_stream(const BlockKeys<Traits>& keys) const {
    if constexpr (kIsLatent) {
      return Absent();
    } else {
      return slice_stream(keys, keys.problem.k, k_slice_);
    }
  }
  FA_DEVICE const auto& scored() const {
    if constexpr (kIsLatent) {
      return values_;
    } else {
      return keys_;
    }
  }

  Slice k_slice_, v_slice_;
  QuerySlice<kDType, kSliceDepth> q_;
  std::conditional_t<Traits::kHasTail, Tail<Traits>, Absent> tail_;
  std::conditional_t<kIsLatent, Absent, SliceLoader<kStored, Stream, true, false, !Traits::kPaged>> keys_;
  SliceLoader<kStored, Stream, kIsLatent, true, !Traits::kPaged || kIsLatent> values_;
};

}  // namespace fa::cdna::wide
