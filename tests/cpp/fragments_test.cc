// The emulator's idea of where a matrix lies in a warp, against NVIDIA's own in CuTe.

#include "fragments.h"

#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace gatherops::emulator {
namespace {

/// CuTe maps (lane, element) to a column-major place in a matrix of `rows` rows.
template <class Layout>
Cell cell_in(int rows, int lane, int element) {
  const int place = Layout{}(lane, element);
  return {place % rows, place / rows};
}

template <class Instruction>
void expect_mma_layouts() {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i)
      EXPECT_EQ(a_cell(lane, i), cell_in<typename Traits::ALayout>(16, lane, i));
    for (int i = 0; i < 4; ++i) {
      const auto [n, k] = cell_in<typename Traits::BLayout>(8, lane, i);
      EXPECT_EQ(b_cell(lane, i), (Cell{k, n}));
      EXPECT_EQ(sum_cell(lane, i), cell_in<typename Traits::CLayout>(16, lane, i));
    }
  }
}

/// Both of CuTe's layouts map (lane, bit) to one numbering of all the bits that are moved.
template <class Instruction>
void expect_load_layout(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Cell from = loaded_cell(transposed, lane, i);
      EXPECT_EQ(typename Traits::DstLayout{}(lane, 16 * i),
                typename Traits::SrcLayout{}(from.row, 16 * from.column));
    }
  }
}

TEST(Fragments, MatchCuTe) {
  expect_mma_layouts<cute::SM80_16x8x16_F32F16F16F32_TN>();
  expect_mma_layouts<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  expect_load_layout<cute::SM75_U32x4_LDSM_N>(false);
  expect_load_layout<cute::SM75_U16x8_LDSM_T>(true);
}

}  // namespace
}  // namespace gatherops::emulator
