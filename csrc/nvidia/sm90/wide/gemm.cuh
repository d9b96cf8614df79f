// The two kinds of GEMM: the score group's over a tile's channels, and a sum group's over its rows.
#pragma once

#include "nvidia/common/store_row.cuh"
#include "nvidia/sm90/wide/block.cuh"

namespace fa::sm90::wide {

constexpr int kPanelSteps = kPanelChannels / 16;

// Copies a warp's 16 rows of a panel.
FA_DEVICE void copy_panel(const Panel& from, Panel& to, int warp) {
  Fragment rows[kPanelSteps];
  from.load_operands(rows, warp * kWarpRows);
  to.store_operands(rows, warp * kWarpRows);
}

FA_DEVICE Panel& panel_of(HalfTile& half, int panel) { return reinterpret_cast<Panel*>(&half)[panel]; }

// The score group's resident rows, as A operands. Its first panels are in registers, and the others in `kept`.
template <DType kDType, int kRegisterPanels>
class ResidentRows {
 public:
  static constexpr int kKeptPanels = kHalves * HalfTile::kPanels - kRegisterPanels;

  FA_DEVICE explicit ResidentRows(Panel* kept = nullptr) : kept_(kept) {}

  // Kept panels need a fence and a barrier afterwards.
  FA_DEVICE void take(int half, HalfTile& tile, int warp) {
#pragma unroll
    for (int within = 0; within < HalfTile::kPanels; ++within) {
      const int panel = half * HalfTile::kPanels + within;
      if (panel < kRegisterPanels) {
        panel_of(tile, within).load_operands(operands_[panel], warp * kWarpRows);
      } else {
        copy_panel(panel_of(tile, within), kept_[panel - kRegisterPanels], warp);
      }
    }
  }

  // Starts scores = rows tile^T over the first half of the channels, or adds the second.
  FA_DEVICE void start_gemm(Scores& scores, int half, const HalfTile& tile) {
    half == 0 ? begin_gemms(scores) : begin_gemms();
    const auto b = tile.k_major();
#pragma unroll
    for (int step = 0; step < kHalfChannels / 16; ++step) {
      const int panel = half * HalfTile::kPanels + step / kPanelSteps, adds = half > 0 || step > 0;
      if (panel < kRegisterPanels) {
        Wgmma<kRows>::run<kDType, 0>(scores, operands_[panel][step % kPanelSteps], b.at(step), adds);
      } else {
        const auto a = kept_[panel - kRegisterPanels].k_major();
        Wgmma<kRows>::run<kDType, 0, 0>(scores, a.at(step % kPanelSteps), b.at(step), adds);
      }
    }
    commit_gemm();
  }

 private:
  Fragment operands_[max_of(kRegisterPanels, 1)][kPanelSteps];
  Panel* kept_;
};

// Rounds a warp's scores into the panel from which the sum groups read them.
template <DType kDType>
FA_DEVICE void store_scores(const Scores& scores, Panel& panel, int warp) {
  Fragment operands[kPanelSteps];
  pack_tile<kDType>(operands, scores);
  panel.store_operands(operands, warp * kWarpRows, fresh_lane_index());
  fence_for_async_readers();
  __syncwarp();
}

// A sum group's half of the result.
template <DType kOperand, DType kDType = kOperand>
class HalfSums {
 public:
  FA_DEVICE explicit HalfSums(int group) : group_(group), parts_{} {}

  FA_DEVICE void add(const Panel& p, const HalfTile& tile) {
    begin_gemms(parts_[0], parts_[1]);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      start_gemm_ss<kOperand, kRows, true>(parts_[part], p.k_major(), tile.mn_major(part * HalfTile::kPanels / kParts));
    }
    wait_for_gemms<0>(parts_[0], parts_[1]);
  }

  FA_DEVICE void scale(float upper, float lower) {
    for_each_value<kBlocks>([&](int block, int index) { at(block).value[index] *= index < 2 ? upper : lower; });
  }

  // `row` is the start of one of the lane's two rows, which has `channels` in all.
  FA_DEVICE void store(int half, uint16_t* row, int channels, float scale) const {
    for_each_part(
        [&](const auto& part, int first) { store_row<kDType>(part, half, row + first, channels - first, scale); });
  }
  FA_DEVICE void store(int half, float* row, int channels) const {
    for_each_part([&](const auto& part, int first) { store_float_row(part, half, row + first, channels - first); });
  }

 private:
  // The assembler fits each instruction into the registers that a thread has at launch, which 256 columns would fill.
  static constexpr int kParts = 2, kBlocks = kHalfChannels / 8;

  FA_DEVICE Accumulator& at(int block) { return parts_[block / (kBlocks / kParts)][block % (kBlocks / kParts)]; }

  // Calls visit(part, its first channel).
  template <class Visit>
  FA_DEVICE void for_each_part(Visit visit) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) visit(parts_[part], (group_ * kParts + part) * kHalfChannels / kParts);
  }

  const int group_;
  Accumulator parts_[kParts][kBlocks / kParts];
};

}  // namespace fa::sm90::wide
