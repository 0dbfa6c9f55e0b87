#pragma once

// What the Hopper kernels share. A block owns a tile of rows and sweeps their keys in steps; or, in
// one half of the backward pass, it owns keys and sweeps their rows.

#include "cuda/sm90/tile.h"
#include "ops/attention/cuda/work.h"

namespace gatherops::attend::hopper {

using namespace cuda::sm90;  // NOLINT(google-build-using-namespace)

/// Of keys, or of rows.
struct Span {
  int begin;
  int end;
};

struct Sweep : Work {
  int steps;   ///< 0 if there is no such tile.
  Span reads;  ///< What any of the block's own sees.
  Span clear;  ///< What all of them see.
};

/// The keys that one of a block's rows sees; or the rows that see one of its keys.
template <bool kOwnsKeys>
GATHEROPS_DEVICE Span seen_by(const KernelArguments& a, const Work& work, int own) {
  if constexpr (kOwnsKeys) {
    const int key = std::min(work.key_begin + own, work.key_end - 1);
    const int queries = work.rows / a.group;
    return {clamped(key - work.end_seen + 1, 0, queries) * a.group,
            clamped(key - work.first_seen + 1, 0, queries) * a.group};
  } else {
    const int query = QueryRow(a, work, own).query;
    return {std::max(work.key_begin, query + work.first_seen),
            std::min(work.key_end, query + work.end_seen)};
  }
}

/// A tile that sees nothing takes one masked step, and so needs no path of its own.
template <bool kOwnsKeys, int kOwned, int kStep>
GATHEROPS_DEVICE void plan_steps(const KernelArguments& a, Span reads, Sweep& sweep) {
  sweep.reads = reads;
  sweep.steps = std::max((reads.end - reads.begin + kStep - 1) / kStep, 1);
  sweep.clear = {seen_by<kOwnsKeys>(a, sweep, kOwned - 1).begin,
                 seen_by<kOwnsKeys>(a, sweep, 0).end};
}

template <int kRows, int kKeys>
GATHEROPS_DEVICE void find_row_sweep(const KernelArguments& a, int tile, Sweep& sweep) {
  static_cast<Work&>(sweep) = find_work<kRows>(a, tile, false);
  sweep.steps = 0;
  if (sweep.rows > 0) plan_steps<false, kRows, kKeys>(a, {sweep.key_begin, sweep.key_end}, sweep);
}

/// In a tensor of 16-bit elements.
GATHEROPS_DEVICE RowAddress address_in(const View<4>& view, Index offset) {
  return reinterpret_cast<RowAddress>(view.data) + 2 * offset;
}

/// Of a row counted from the work's first; none past the sequence's end.
GATHEROPS_DEVICE RowAddress row_address(const KernelArguments& a, const Work& work,
                                        const View<4>& view, int tile_row) {
  const QueryRow row(a, work, tile_row);
  return row.exists ? address_in(view, view.offset(work.sample, row.token, row.head)) : 0;
}

/// Masks what each of the block's own does not see, in a step that starts at `first`.
template <bool kOwnsKeys, int kStep>
GATHEROPS_DEVICE void mask_edges(const KernelArguments& a, const Work& work, Span clear, int first,
                                 Sums<kStep>& scores) {
  if (first >= clear.begin && first + kStep <= clear.end) return;
  const int own = first + scores.column_of(0);
  const std::array<Span, 2> seen{seen_by<kOwnsKeys>(a, work, lane_row(0)),
                                 seen_by<kOwnsKeys>(a, work, lane_row(1))};
  if (first < clear.begin) {
    scores.for_each([&](int i, int j) {
      if (scores.column_step(j) < seen[i].begin - own) scores(i, j) = -kInfinity<float>;
    });
  }
  if (first + kStep > clear.end) {
    scores.for_each([&](int i, int j) {
      if (scores.column_step(j) >= seen[i].end - own) scores(i, j) = -kInfinity<float>;
    });
  }
}

}  // namespace gatherops::attend::hopper
