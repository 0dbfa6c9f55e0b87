#pragma once

// A tile of scores without tensor cores, for any dtype, strides and head size. A warp has four
// rows, and each lane one key.

#include "ops/attention/cuda/work.h"

namespace gatherops::attend::simt {

constexpr int kThreads = 128;
constexpr int kWarpRows = 4;
constexpr int kRows = kThreads / kWarp * kWarpRows;
constexpr int kKeys = kWarp;
constexpr int kDepth = 64;
constexpr int kLaneChannels = 4;
constexpr int kSlice = kLaneChannels * kWarp;

constexpr int slices_of(int channels) { return std::max((channels + kSlice - 1) / kSlice, 1); }

/// Where a tile's rows and keys lie in two tensors, in elements.
struct Operands {
  const View<4>& rows;
  const std::array<Index, kRows>& row_places;
  const View<4>& keys;
  const std::array<KeyPlace, kKeys>& key_places;
  Index KeyPlace::* place;
  int channels;
};

template <class Real>
struct Staging {
  std::array<std::array<Real, kDepth + 1>, kKeys> k;  // Padded, so that lanes read different banks.
  std::array<std::array<Real, kDepth>, kRows> q;
};

/// The warp's rows times the lane's key.
template <class Real>
GATHEROPS_DEVICE std::array<Real, kWarpRows> dot_products(const Operands& a,
                                                          Staging<Real>& shared) {
  std::array<Real, kWarpRows> dots{};
  for (int start = 0; start < a.channels; start += kDepth) {
    const int depth = a.channels - start < kDepth ? a.channels - start : kDepth;
    const int c = thread_index() % kDepth;
    for (int i = thread_index() / kDepth; i < kKeys && c < depth; i += kThreads / kDepth) {
      const Index at = a.key_places[i].*a.place;
      shared.k[i][c] =
          at == KeyPlace::kNowhere
              ? 0
              : load_cached<Real>(a.keys.data, a.keys.dtype, at + (start + c) * a.keys.step());
      if (i < kRows)
        shared.q[i][c] = load_number<Real>(a.rows.data, a.rows.dtype,
                                           a.row_places[i] + (start + c) * a.rows.step());
    }
    sync_block();
    std::array<Real, kWarpRows> parts{};
    for (int i = 0; i < depth; ++i) {
      const Real k = shared.k[thread_index() % kWarp][i];
      GATHEROPS_UNROLL
      for (int r = 0; r < kWarpRows; ++r)
        parts[r] += shared.q[thread_index() / kWarp * kWarpRows + r][i] * k;
    }
    GATHEROPS_UNROLL
    for (int r = 0; r < kWarpRows; ++r) dots[r] += parts[r];
    sync_block();
  }
  return dots;
}

}  // namespace gatherops::attend::simt
