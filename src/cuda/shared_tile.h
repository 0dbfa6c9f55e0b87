#pragma once

#include "cuda/tensor_cores.h"

namespace gatherops::cuda {

GATHEROPS_DEVICE int lane_index() { return thread_index() & (kWarp - 1); }
GATHEROPS_DEVICE int warp_index() { return thread_index() / kWarp; }

/// A matrix in shared memory. Each row's packs are permuted, so that the same pack of eight
/// neighbouring rows falls in different banks.
template <class T, int kRows, int kColumns>
struct alignas(128) SharedTile {
  static constexpr int kPacks = kColumns / kPack<T>;
  static_assert(kPacks == 4 || kPacks % 8 == 0);
  static constexpr int kPermuted = kPacks == 4 ? 3 : 7;
  static constexpr int kRowBytes = kPacks * 16;

  GATHEROPS_DEVICE static int byte_of(int row, int pack) {
    return row * kRowBytes + (pack ^ ((kPacks == 4 ? row >> 1 : row) & kPermuted)) * 16;
  }

  GATHEROPS_DEVICE void* pack_at(int row, int pack) { return &bytes[byte_of(row, pack)]; }

  [[nodiscard]] GATHEROPS_DEVICE T at(int row, int column) const {
    return reinterpret_cast<const T*>(&bytes[byte_of(row, column / kPack<T>)])[column % kPack<T>];
  }

  /// The 16 x 16 block at multiples of 16, as its top-left, bottom-left, top-right and bottom-right
  /// quarters. All but one term of the address is then a constant.
  template <bool kTransposed>
  [[nodiscard]] GATHEROPS_DEVICE Words load_block(int row, int column) const {
    const int pack = column / 8;
    const int own = byte_of(lane_index() % 16, lane_index() / 16) ^ (pack & kPermuted) * 16;
    return load_matrices<kTransposed>(&bytes[own + row * kRowBytes + (pack & ~kPermuted) * 16]);
  }

  /// The same block as its top-left, top-right, bottom-left and bottom-right quarters. Each half is
  /// then a pair of registers, as mma.sync wants its right operand.
  [[nodiscard]] GATHEROPS_DEVICE Words load_block_by_rows(int row, int column) const {
    const int pack = column / 8;
    const int lane = lane_index();
    const int own = byte_of(lane % 8 + lane / 16 * 8, lane / 8 % 2) ^ (pack & kPermuted) * 16;
    return load_matrices<false>(&bytes[own + row * kRowBytes + (pack & ~kPermuted) * 16]);
  }

  /// Deals the packs to a block's threads: `body(row, pack)`.
  template <int kThreads, class Body>
  GATHEROPS_DEVICE static void for_each_pack(const Body& body) {
    static_assert(kThreads % kPacks == 0 && kRows * kPacks % kThreads == 0);
    const auto thread = static_cast<unsigned>(thread_index_again()) % kThreads;
    GATHEROPS_UNROLL
    for (int first = 0; first < kRows; first += kThreads / kPacks) {
      body(first + static_cast<int>(thread / kPacks), static_cast<int>(thread % kPacks));
    }
  }

  std::array<std::byte, static_cast<std::size_t>(kRows) * kRowBytes> bytes;
};

}  // namespace gatherops::cuda
