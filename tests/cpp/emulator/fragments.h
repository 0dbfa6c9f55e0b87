#pragma once

// Which element of a matrix each lane holds. A test compares these with CuTe's layouts, so that a
// kernel and the emulator cannot share a mistake.

namespace gatherops::emulator {

struct Cell {
  int row;
  int column;

  friend bool operator==(const Cell&, const Cell&) = default;
};

// For mma.m16n8k16. A lane's 16-bit elements count through its words, low half first.

/// In the 16 x 16 left operand, for 8 elements.
constexpr Cell a_cell(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
/// In the 16 x 8 right operand, for 4 elements.
constexpr Cell b_cell(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
/// In the 16 x 8 sums, for 4 floats.
constexpr Cell sum_cell(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

/// For ldmatrix.x4 and 8 elements: the lane that gave the row, and the column in that row.
constexpr Cell loaded_cell(bool transposed, int lane, int i) {
  const int across = lane % 4 * 2 + i % 2;
  return transposed ? Cell{i / 2 * 8 + across, lane / 4} : Cell{i / 2 * 8 + lane / 4, across};
}

}  // namespace gatherops::emulator
