// The warp-wide halves of mma.sync and ldmatrix.

#include "cuda/tensor_cores.h"
#include "fragments.h"

namespace gatherops::emulator {
namespace {

template <class T>
void multiply(const Lanes& lanes) {
  std::array<std::array<float, 16>, 16> a{};
  std::array<std::array<float, 8>, 16> b{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<MmaOperands*>(lanes[lane]);
    const auto left = std::bit_cast<std::array<T, 8>>(own.a);
    const auto right = std::bit_cast<std::array<T, 4>>(own.b);
    for (int i = 0; i < 8; ++i)
      a[a_cell(lane, i).row][a_cell(lane, i).column] = cuda::widen(left[i]);
    for (int i = 0; i < 4; ++i)
      b[b_cell(lane, i).row][b_cell(lane, i).column] = cuda::widen(right[i]);
  }
  std::array<std::array<float, 8>, 16> product{};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& sums = static_cast<MmaOperands*>(lanes[lane])->sums;
    for (int i = 0; i < 4; ++i) sums[i] += product[sum_cell(lane, i).row][sum_cell(lane, i).column];
  }
}

template <bool kTransposed>
void load(const Lanes& lanes) {
  std::array<std::array<std::uint16_t, 8>, kLanes> rows{};
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(rows[lane].data(), static_cast<MatrixOperands*>(lanes[lane])->row, 16);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    std::array<std::uint16_t, 8> elements{};
    for (int i = 0; i < 8; ++i) {
      const Cell cell = loaded_cell(kTransposed, lane, i);
      elements[i] = rows[cell.row][cell.column];
    }
    static_cast<MatrixOperands*>(lanes[lane])->words = std::bit_cast<cuda::Words>(elements);
  }
}

}  // namespace

void multiply_halves(const Lanes& lanes) { multiply<cuda::Half>(lanes); }
void multiply_bfloats(const Lanes& lanes) { multiply<cuda::BFloat16>(lanes); }
void load_plain(const Lanes& lanes) { load<false>(lanes); }
void load_transposed(const Lanes& lanes) { load<true>(lanes); }

}  // namespace gatherops::emulator
