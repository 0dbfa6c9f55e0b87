// The emulator's idea of where a matrix lies in a warp, against NVIDIA's own in CuTe.

#include "fragments.h"

#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/tensor.hpp>
// This one needs the one above.
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "cuda/sm90/descriptor.h"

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

namespace gmma = cute::SM90::GMMA;

/// Each warp of a group has 16 rows, in mma.sync's fragments side by side.
template <class Layout>
void expect_group_layout(int elements) {
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < elements; ++i) {
      const Cell own = sum_cell(thread % 32, i % 4);
      EXPECT_EQ((Cell{thread / 32 * 16 + own.row, i / 4 * 8 + own.column}),
                cell_in<Layout>(64, thread, i));
    }
  }
}

TEST(Fragments, OfWgmmaMatchCuTe) {
  expect_group_layout<gmma::CLayout_64x64>(32);
  expect_group_layout<gmma::CLayout_64x128>(64);
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 8; ++i) {
      const Cell own = a_cell(thread % 32, i);
      EXPECT_EQ((Cell{thread / 32 * 16 + own.row, own.column}),
                cell_in<gmma::ALayout_64x16>(64, thread, i));
    }
  }
}

template <int kRows, int kColumns>
void expect_tile_layout() {
  using cute::Int;
  using cute::Shape;
  using Element = cute::bfloat16_t;
  using Layout = cuda::sm90::PanelLayout<kRows>;
  using cuda::sm90::Descriptor;
  constexpr int kN = std::min(kColumns, 128);
  alignas(1024) static std::array<Element, std::size_t{kRows} * kColumns> memory;
  const auto data = cute::make_smem_ptr(memory.data());
  const auto by_rows =
      cute::make_tensor(data, cute::tile_to_shape(gmma::Layout_K_SW128_Atom<Element>{},
                                                  Shape<Int<kRows>, Int<kColumns>>{}));
  const auto by_columns = cute::make_tensor(
      data, cute::tile_to_shape(gmma::Layout_MN_SW128_Atom<Element>{},
                                Shape<Int<kColumns>, Int<kRows>>{}, cute::Step<Int<2>, Int<1>>{}));
  const auto of_rows = [](int row, int column) {
    return Layout::descriptor(Layout::place_of(0, row / 64 * 64), 0, column / 16 * 16);
  };
  const auto of_columns = [](int row, int column) {
    return Layout::descriptor(Layout::place_of(0, 0), row / 16 * 16, column / kN * kN);
  };

  // Where the producer puts an element, and where each form of product looks for it.
  for (int row = 0; row < kRows; ++row) {
    for (int c = 0; c < kColumns; ++c) {
      const auto theirs = 2 * (&by_rows(row, c) - memory.data());
      ASSERT_EQ(Layout::byte_of(row, c / 8 % 8) + c / 64 * Layout::kPanelBytes + c % 8 * 2, theirs);
      ASSERT_EQ(Descriptor::from_bits(of_rows(row, c)).address_of(row % 64, c % 16), theirs);
      ASSERT_EQ(Descriptor::from_bits(of_columns(row, c)).address_of(row % 16, c % kN),
                2 * (&by_columns(c, row) - memory.data()));
    }
  }

  // On the host, CuTe counts its descriptors from 0, and prints that it cannot find their start.
  testing::internal::CaptureStdout();
  const auto row_steps = cute::make_tensor<gmma::smem_desc<gmma::Major::K>>(
      cute::tiled_divide(by_rows, Shape<Int<64>, Int<16>>{}));
  const auto column_steps = cute::make_tensor<gmma::smem_desc<gmma::Major::MN>>(
      cute::tiled_divide(by_columns, Shape<Int<kN>, Int<16>>{}));
  testing::internal::GetCapturedStdout();
  // A product within one panel does not use the leading field.
  constexpr std::uint64_t kLeading = std::uint64_t{0x3FFF} << 16;
  constexpr std::uint64_t kUnused = kN == 64 ? kLeading : 0;
  for (int row = 0; row < kRows; row += 16) {
    for (int c = 0; c < kColumns; c += 16) {
      ASSERT_EQ(of_rows(row, c) & ~kLeading, row_steps(0, row / 64, c / 16).desc_ & ~kLeading);
      ASSERT_EQ(of_columns(row, c) & ~kUnused, column_steps(0, c / kN, row / 16).desc_ & ~kUnused);
    }
  }
}

TEST(Descriptors, MatchCuTe) {
  expect_tile_layout<128, 64>();
  expect_tile_layout<192, 64>();
  expect_tile_layout<64, 128>();
  expect_tile_layout<128, 128>();
  expect_tile_layout<64, 256>();
  expect_tile_layout<128, 256>();
}

}  // namespace
}  // namespace gatherops::emulator
