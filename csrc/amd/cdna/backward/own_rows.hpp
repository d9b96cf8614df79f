// What a wave keeps for its 32 own rows from the start of a sweep to its end.
#pragma once

#include "amd/cdna/backward/dq.hpp"
#include "amd/cdna/backward/ds_scale.hpp"
#include "amd/cdna/wave_rows.hpp"

namespace fa::cdna {

template <class Traits>
struct OwnRows {
  using Dq = std::conditional_t<Traits::kAddsDq, DqShare<Traits>, NoDqShare>;

  int block_first, first = block_first + (Traits::kWaves > 1 ? wave_index() * kMfmaRows : 0);
  Fragment k_or_q[Traits::kHeadDim / kMfmaDepth], v_or_do[Traits::kHeadDimV / kMfmaDepth];
  Accumulator dk_or_dq[Traits::kHeadDim / kMfmaRows] = {}, dv[Traits::kHeadDimV / kMfmaRows] = {};
  Dq dq;
  // The streamed tensors' lifts are here too, since all of a group's heads add to the same sums.
  struct {
    Lift<Traits::kDType> k_or_q, v_or_do, q_or_k, do_or_v;
  } lifts;
  DsScale ds_scale;

  FA_DEVICE explicit OwnRows(int block_first) : block_first(block_first) {}

  // LDS is free again afterwards.
  FA_DEVICE void load(const Rows& k_or_q_rows, const Rows& v_or_do_rows, LdsBytes lds) {
    load_wave_rows(k_or_q, k_or_q_rows, first);
    if constexpr (Traits::kMakesDs) load_wave_rows(v_or_do, v_or_do_rows, first);
    lifts.k_or_q = lift_in_place<Traits::kDType, Traits::kWaves>(k_or_q, lds);
    if constexpr (Traits::kMakesDs) lifts.v_or_do = lift_in_place<Traits::kDType, Traits::kWaves>(v_or_do, lds);
    if constexpr (Traits::kAddsDq) dq.load_keys(k_or_q_rows.tile(block_first, Traits::kOwnRows), lifts.k_or_q, lds);
  }

  // Each function gives a streamed tensor's rows in one of `heads` heads.
  FA_DEVICE void measure_streamed(const typename Traits::Walk& walk, int heads, auto q_or_k_rows, auto do_or_v_rows,
                                  LdsBytes lds) {
    const auto steps_of = [&](auto rows) FA_LAMBDA {
      return [&, rows](int index)
                 FA_LAMBDA { return rows(index % heads).tile(uniform(walk.first_row(index / heads)), kStepRows); };
    };
    const int count = heads * walk.steps();
    lifts.q_or_k = measure_lift<Traits::kDType, Traits::kHeadDim, Traits::kWaves>(count, steps_of(q_or_k_rows), lds);
    lifts.do_or_v = measure_lift<Traits::kDType, Traits::kHeadDimV, Traits::kWaves, /*kSample=*/!Traits::kOwnsKeys>(
        count, steps_of(do_or_v_rows), lds);
  }

  // Takes two adjacent elements of dS. They become part of the operands now, or where dS is scaled, in scale_ds().
  FA_DEVICE static void make_ds(int pair, float low, float high, float (&ds)[kAccumulatorSize], float& peak,
                                Fragment (&operands)[2]) {
    if constexpr (Traits::kScalesDs) {
      ds[2 * pair] = low;
      ds[2 * pair + 1] = high;
      peak = __builtin_fmaxf(__builtin_fmaxf(pair ? peak : 0.f, magnitude(low)), magnitude(high));
      pin_value(peak);
    } else {
      operands[pair / 4][pair % 4] = pack_operand<Traits::kDType>(low, high);
    }
  }

  FA_DEVICE void scale_ds(const float (&ds)[kAccumulatorSize], float peak, Fragment (&operands)[2]) {
    ds_scale.fit(ds, peak, [&](float rescale) FA_LAMBDA {
      if constexpr (Traits::kSumsDkOrDq) {
        unrolled<Traits::kHeadDim / kMfmaRows>([&](int tile) FA_LAMBDA { dk_or_dq[tile] *= rescale; });
      }
    });
    const float factor = power_of_two(ds_scale.exponent);
    unrolled<kAccumulatorSize / 2>([&](int pair) FA_LAMBDA {
      uint32_t word = pack_operand<Traits::kDType>(ds[2 * pair] * factor, ds[2 * pair + 1] * factor);
      refresh(word);  // or the compiler would round each value again for LDS
      operands[pair / 4][pair % 4] = word;
    });
  }

  // What the GEMMs' results have to be multiplied by, to undo the lifts and the scale of dS.
  FA_DEVICE float s_unit() const { return power_of_two(-lifts.k_or_q.exponent - lifts.q_or_k.exponent); }
  FA_DEVICE float dp_unit() const { return power_of_two(-dp_exponent()); }
  FA_DEVICE float dv_unit() const { return lifts.do_or_v.inverse(); }
  FA_DEVICE float dk_or_dq_unit() const { return power_of_two(-ds_exponent() - lifts.q_or_k.exponent); }
  FA_DEVICE float dq_unit() const { return power_of_two(-ds_exponent() - lifts.k_or_q.exponent); }
  // What delta has to be multiplied by, to match dP.
  FA_DEVICE float dp_lift() const { return power_of_two(dp_exponent()); }

 private:
  FA_DEVICE int dp_exponent() const { return lifts.v_or_do.exponent + lifts.do_or_v.exponent; }
  FA_DEVICE int ds_exponent() const { return dp_exponent() + (Traits::kScalesDs ? ds_scale.exponent : 0); }
};

}  // namespace fa::cdna
