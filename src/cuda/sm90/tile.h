#pragma once

// Matrices of 16-bit elements in shared memory, as wgmma reads them. The producer gathers their
// rows with cp.async, so rows may lie anywhere. A consumer owns 64 rows of the block's results, and
// each of its warps holds 16 of them in a RegisterTile.

#include "cuda/register_tile.h"
#include "cuda/sm90/descriptor.h"
#include "cuda/sm90/ring.h"

namespace gatherops::cuda::sm90 {

constexpr int kConsumerRows = 64;

/// Where a row of global memory starts, or 0 for none. A number, as copies add to it either way.
using RowAddress = std::uintptr_t;

template <int kRows, int kColumns>
struct alignas(1024) PanelTile : PanelLayout<kRows> {
  GATHEROPS_DEVICE std::byte* pack_at(int row, int pack) {
    return bytes.data() + this->byte_of(row, pack);
  }

  [[nodiscard]] GATHEROPS_DEVICE std::uint32_t place(int row) const {
    std::uint32_t bits = this->place_of(shared_address(bytes.data()), row);
    pin(bits);  // Descriptors that are hoisted out of a loop overflow the uniform registers.
    return bits;
  }

  std::array<std::byte, std::size_t{2} * kRows * kColumns> bytes;
};

/// Of each 128 rows, a producer thread finds this one.
GATHEROPS_DEVICE int found_row() { return (thread_index() & 7) * 16 + (thread_index() >> 3); }

/// Starts to copy up to 128 rows, from kFirst on, padded with zeros after `columns`. `found` is
/// where `found_row()` lies. Eight lanes share what they found, and copy 128 bytes at a time.
template <int kFirst = 0, int kRows, int kColumns>
GATHEROPS_DEVICE void gather(PanelTile<kRows, kColumns>& tile, RowAddress found, int columns) {
  const int pack = thread_index() & 7;
  std::byte* const to = tile.pack_at(thread_index() >> 3, pack) + kFirst * kPanelRowBytes;
  GATHEROPS_UNROLL
  for (int pass = 0; pass < std::min(kRows - kFirst, 128) / 16; ++pass) {
    const RowAddress row = shuffle_of_eight(found, pass);
    GATHEROPS_UNROLL
    for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
      const RowAddress from = row + RowAddress{16} * pack + RowAddress{kPanelRowBytes} * panel;
      start_copy(to + (pass * 16 * kPanelRowBytes + panel * tile.kPanelBytes),
                 reinterpret_cast<const void*>(from),  // NOLINT(performance-no-int-to-ptr)
                 row != 0 && pack * 8 + panel * kPanelColumns < columns);
    }
  }
}

template <int kColumns>
using Sums = RegisterTile<float, 16, kColumns>;
template <class T, int kColumns>
using Weights = OperandTile<T, 16, kColumns>;

/// A consumer warp's first row in the block.
GATHEROPS_DEVICE int warp_row() { return ((thread_index() >> 5) - kGroupWarps) * 16; }
/// The block's row that is this lane's row `i` of two.
GATHEROPS_DEVICE int lane_row(int i) { return warp_row() + Sums<8>::row_of(i); }

template <int kColumns>
GATHEROPS_DEVICE void pin(Sums<kColumns>& sums) {
  sums.for_each([&](int i, int j) { pin(sums(i, j)); });
}

template <class T, int kColumns>
GATHEROPS_DEVICE void pin(Weights<T, kColumns>& weights) {
  GATHEROPS_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) pin(weights.blocks[i / 4][0][i % 4]);
}

/// `sums = {}` may become a memset, which moves the sums to local memory.
template <int kColumns>
GATHEROPS_DEVICE void set_zero(Sums<kColumns>& sums) {
  sums.for_each([&](int i, int j) { sums(i, j) = 0; });
}

/// Starts scores = (the consumer's rows of `own`) * transpose(other), as one group.
template <class T, int kRows, int kOthers, int kDepth>
GATHEROPS_DEVICE void start_scores(Sums<kOthers>& scores, const PanelTile<kRows, kDepth>& own,
                                   int consumer, const PanelTile<kOthers, kDepth>& other) {
  const std::uint32_t a = own.place(kConsumerRows * consumer);
  const std::uint32_t b = other.place(0);
  open_products();
  GATHEROPS_UNROLL
  for (int c = 0; c < kDepth; c += 16) {
    multiply_rows<T, kOthers>(scores.fragments[0].data(), own.descriptor(a, 0, c),
                              other.descriptor(b, 0, c), c > 0);
  }
  close_products();
}

/// Starts sums += weights * other, as one group.
template <class T, int kOthers, int kColumns>
GATHEROPS_DEVICE void start_sums(Sums<kColumns>& sums, Weights<T, kOthers>& weights,
                                 const PanelTile<kOthers, kColumns>& other) {
  constexpr int kN = std::min(kColumns, 128);
  const std::uint32_t b = other.place(0);
  pin(sums);
  pin(weights);
  open_products();
  GATHEROPS_UNROLL
  for (int row = 0; row < kOthers; row += 16) {
    GATHEROPS_UNROLL
    for (int c = 0; c < kColumns; c += kN) {
      add_weighted_rows<T, kN>(&sums.fragments[0][c / 8], weights.blocks[row / 16][0],
                               other.descriptor(b, row, c));
    }
  }
  close_products();
}

/// Writes a warp's sums times their rows' factors. They pass through its own rows of `tile`, so
/// that stores are 16 bytes wide. `found` is where the warp's row `lane % 16` goes.
template <class T, int kRows, int kColumns>
GATHEROPS_DEVICE void scatter(PanelTile<kRows, kColumns>& tile, const Sums<kColumns>& sums,
                              const std::array<float, 2>& factors, RowAddress found, int columns) {
  const int lane = lane_index();
  const int own = warp_row() * kPanelRowBytes;
  sums.for_each([&](int i, int j) {
    if (j % 2 == 1) return;
    std::byte* const to = tile.pack_at(lane / 4, j / 2 % 8) + own + lane % 4 * 4 +
                          i * 8 * kPanelRowBytes + j / 16 * tile.kPanelBytes;
    *reinterpret_cast<std::uint32_t*>(to) =
        narrow_pair<T>(sums(i, j) * factors[i], sums(i, j + 1) * factors[i]);
  });
  sync_warp();
  GATHEROPS_UNROLL
  for (int first = 0; first < 16; first += 4) {
    const int row = first + lane / 8;
    const int pack = lane % 8;
    const RowAddress start = cuda::shuffle(found, row);
    GATHEROPS_UNROLL
    for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
      const Words words = load16(tile.pack_at(row, pack) + own + panel * tile.kPanelBytes);
      const RowAddress to = start + RowAddress{16} * pack + RowAddress{kPanelRowBytes} * panel;
      if (start != 0 && pack * 8 + panel * kPanelColumns < columns)
        store16_global(reinterpret_cast<void*>(to), words);  // NOLINT(performance-no-int-to-ptr)
    }
  }
}

}  // namespace gatherops::cuda::sm90
