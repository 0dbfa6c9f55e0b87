#pragma once

#include "ops/attention/cuda/backward.h"
#include "ops/attention/cuda/simt_tile.h"

namespace gatherops::attend::simt {

/// A tile's two dot products, q · k and dO · v, in a block's shared memory.
template <class Real>
struct BackwardTile {
  struct Dots {
    std::array<Real, kWarpRows> scores;
    std::array<Real, kWarpRows> grad_weights;
  };

  /// Both of these wait for the block first, as it may still be reading the last places.
  GATHEROPS_DEVICE void place_rows(const BackwardArguments& a, const Work& work) {
    sync_block();
    if (thread_index() >= kRows) return;
    const QueryRow row(a, work, thread_index());
    queries[thread_index()] = a.q.offset(work.sample, row.token, row.head);
    incoming[thread_index()] = a.grad_output.offset(work.sample, row.token, row.head);
  }

  GATHEROPS_DEVICE void place_keys(const BackwardArguments& a, const Work& work, int first_key) {
    sync_block();
    Rule broken = Rule::kNone;  // Only a page can be.
    if (thread_index() < kKeys)
      keys[thread_index()] = place_of_key(a, work, first_key + thread_index(), work.sample, broken);
  }

  /// The warp's rows against the lane's key.
  GATHEROPS_DEVICE Dots dots(const BackwardArguments& a) {
    sync_block();
    return {dot_products({a.q, queries, a.k, keys, &KeyPlace::k, a.channels}, staging),
            dot_products({a.grad_output, incoming, a.v, keys, &KeyPlace::v, a.value_channels},
                         staging)};
  }

  std::array<KeyPlace, kKeys> keys;
  std::array<Index, kRows> queries;
  std::array<Index, kRows> incoming;
  Staging<Real> staging;
};

GATHEROPS_DEVICE int row_of_warp(int r) { return thread_index() / kWarp * kWarpRows + r; }

}  // namespace gatherops::attend::simt
