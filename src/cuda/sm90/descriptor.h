#pragma once

// Where wgmma finds 16-bit operands in shared memory, under the 128-byte swizzle. The probe
// compares these rules with a card.

#include <cstdint>

namespace gatherops::cuda::sm90 {

/// A matrix lies in panels of 64 columns. In a panel, a row has 128 bytes.
constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;

/// All three are in bytes, and multiples of 16.
struct Descriptor {
  unsigned start;
  unsigned leading;  ///< From one panel to the next.
  unsigned stride;   ///< From eight rows to the next eight.

  static constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;

  [[nodiscard]] constexpr std::uint64_t bits() const {
    return kSwizzle128 | std::uint64_t{stride / 16} << 32 | leading / 16 << 16 | start / 16;
  }

  static constexpr Descriptor from_bits(std::uint64_t bits) {
    const auto field = [&](int bit) { return static_cast<unsigned>(bits >> bit & 0x3FFF) * 16; };
    return {.start = field(0), .leading = field(16), .stride = field(32)};
  }

  /// The shared address of an element. Bits 7 to 9 of the sum flip its bits 4 to 6.
  [[nodiscard]] constexpr unsigned address_of(unsigned row, unsigned column) const {
    const unsigned sum = start + column / kPanelColumns * leading + row / 8 * stride +
                         row % 8 * kPanelRowBytes + column % kPanelColumns * 2;
    return sum ^ (sum >> 7 & 7) << 4;
  }
};

/// A tile of kRows rows with no gaps, as the kernels lay it out.
template <int kRows>
struct PanelLayout {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr Descriptor kAtZero{
      .start = 0, .leading = kPanelBytes, .stride = 8 * kPanelRowBytes};

  /// Of the 16 bytes `pack` of a row of the first panel. Whole panels, and runs of eight rows, can
  /// be added to it as constants.
  static constexpr int byte_of(int row, int pack) {
    return row * kPanelRowBytes + (pack ^ (row & 7)) * 16;
  }

  /// The half of a descriptor that varies, for a row that is a multiple of 8.
  static constexpr std::uint32_t place_of(unsigned address, int row) {
    return (address + row * kPanelRowBytes) / 16 + static_cast<std::uint32_t>(kAtZero.bits());
  }

  /// Of what lies `rows` and `columns` on from a place.
  static constexpr std::uint64_t descriptor(std::uint32_t place, int rows, int columns) {
    const int offset =
        columns / kPanelColumns * kPanelBytes + rows * kPanelRowBytes + columns % kPanelColumns * 2;
    constexpr std::uint64_t kFixedHalf = kAtZero.bits() >> 32 << 32;
    return kFixedHalf | (place + offset / 16);
  }
};

}  // namespace gatherops::cuda::sm90
