// Tiled attention without tensor cores, for any dtype, strides and head size. A warp has four rows.
// Each lane scores one key of a tile, and then sums a few channels of V. A block covers one slice
// of V's channels, and finds the scores again for each slice.

#include "ops/attention/cuda/work.h"

namespace gatherops::attend {
namespace {

constexpr int kThreads = 128;
constexpr int kWarpRows = 4;
constexpr int kRows = kThreads / kWarp * kWarpRows;
constexpr int kKeys = kWarp;
constexpr int kDepth = 64;
constexpr int kLaneChannels = 4;
constexpr int kSlice = kLaneChannels * kWarp;

template <class Real>
struct Shared {
  std::array<KeyPlace, kKeys> places;
  std::array<Index, kRows> queries;
  std::array<std::array<Real, kDepth + 1>, kKeys> k;  // Padded, so that lanes read different banks.
  std::array<std::array<Real, kDepth>, kRows> q;
  std::array<std::array<Real, kKeys>, kRows> weights;
  bool broken;
};

constexpr int slices_of(const KernelArguments& a) {
  return std::max((a.value_channels + kSlice - 1) / kSlice, 1);
}

/// The warp's rows times the lane's key.
template <class Real>
GATHEROPS_DEVICE std::array<Real, kWarpRows> dot_products(const KernelArguments& a,
                                                          Shared<Real>& shared) {
  std::array<Real, kWarpRows> dots{};
  for (int start = 0; start < a.channels; start += kDepth) {
    const int depth = a.channels - start < kDepth ? a.channels - start : kDepth;
    const int c = thread_index() % kDepth;
    for (int i = thread_index() / kDepth; i < kKeys && c < depth; i += kThreads / kDepth) {
      const Index at = shared.places[i].k;
      shared.k[i][c] = at == KeyPlace::kNowhere
                           ? 0
                           : load_number<Real>(a.k.data, a.k.dtype, at + (start + c) * a.k.step());
      if (i < kRows)
        shared.q[i][c] =
            load_number<Real>(a.q.data, a.q.dtype, shared.queries[i] + (start + c) * a.q.step());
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

struct Arguments : KernelArguments {
  bool split;
};

template <class Real>
__global__ void __launch_bounds__(kThreads, 1) simt_kernel(const __grid_constant__ Arguments a) {
  using Outputs = std::array<std::array<Real, kLaneChannels>, kWarpRows>;
  auto& shared = *reinterpret_cast<Shared<Real>*>(shared_memory());
  const Work work = find_work<kRows>(a, block_index() / slices_of(a), a.split);
  if (work.rows == 0) return;
  const int lane = thread_index() % kWarp;
  const int first_row = thread_index() / kWarp * kWarpRows;
  const int channel = block_index() % slices_of(a) * kSlice + lane;
  if (thread_index() == 0) shared.broken = work.broken;
  if (thread_index() < kRows) {
    const QueryRow row(a, work, thread_index());
    shared.queries[thread_index()] = a.q.offset(work.sample, row.token, row.head);
  }
  sync_block();

  Outputs outputs{};
  std::array<Real, kWarpRows> row_sum{};  // Of this lane's keys.
  std::array<Real, kWarpRows> row_max;
  GATHEROPS_UNROLL
  for (Real& value : row_max) value = -kInfinity<Real>;
  for (int start = work.key_begin / kKeys * kKeys; start < work.key_end; start += kKeys) {
    const int key = start + lane;
    if (thread_index() < kKeys)
      shared.places[lane] = place_of_key(a, work, key, sample_of_key(a, work, key), shared.broken);
    sync_block();
    const std::array<Real, kWarpRows> dots = dot_products(a, shared);
    if (work.first_row + first_row < work.rows) {
      std::array<Real, kWarpRows> rescale;
      GATHEROPS_UNROLL
      for (int r = 0; r < kWarpRows; ++r) {
        const QueryRow row(a, work, first_row + r);
        const bool seen = key >= std::max(work.key_begin, row.query + work.first_seen) &&
                          key < std::min(work.key_end, row.query + work.end_seen);
        const Real score =
            seen ? adjust_score(a, work, row, key, dots[r] * static_cast<Real>(a.scale))
                 : -kInfinity<Real>;
        const Real new_max = std::fmax(row_max[r], max_of_lanes(score));
        const Real origin = new_max == -kInfinity<Real> ? 0 : new_max;
        rescale[r] = std::exp(row_max[r] - origin);
        row_max[r] = new_max;
        const Real weight = shared.weights[first_row + r][lane] = std::exp(score - origin);
        row_sum[r] = row_sum[r] * rescale[r] + weight;
      }
      sync_warp();
      Outputs parts{};
      for (int i = 0; i < kKeys; ++i) {
        const Index at = shared.places[i].v;
        GATHEROPS_UNROLL
        for (int j = 0; j < kLaneChannels; ++j) {
          const int c = channel + j * kWarp;
          if (at == KeyPlace::kNowhere || c >= a.value_channels) continue;
          const auto value = load_number<Real>(a.v.data, a.v.dtype, at + c * a.v.step());
          GATHEROPS_UNROLL
          for (int r = 0; r < kWarpRows; ++r)
            parts[r][j] += shared.weights[first_row + r][i] * value;
        }
      }
      GATHEROPS_UNROLL
      for (int r = 0; r < kWarpRows; ++r) {
        GATHEROPS_UNROLL
        for (int j = 0; j < kLaneChannels; ++j)
          outputs[r][j] = outputs[r][j] * rescale[r] + parts[r][j];
      }
    }
    sync_block();
  }

  GATHEROPS_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    const QueryRow row(a, work, first_row + r);
    if (!row.exists) continue;
    const Real sum = sum_of_lanes(shared.broken ? kNaN<Real> : row_sum[r]);
    Real* const part = work.splits > 1 ? part_of<Real>(a, work, row, work.split) : nullptr;
    const Real factor =
        part != nullptr ? 1 : finish_row(a, work, row, row_max[r], sum, channel == 0);
    if (part != nullptr && channel < 2) part[channel] = channel == 0 ? row_max[r] : sum;
    GATHEROPS_UNROLL
    for (int j = 0; j < kLaneChannels; ++j) {
      const int c = channel + j * kWarp;
      if (c >= a.value_channels) continue;
      if (part != nullptr) {
        part[2 + c] = outputs[r][j];
      } else {
        a.output.set(outputs[r][j] * factor, work.sample, row.token, row.head, c);
      }
    }
  }
}

void launch_blocks(const Queue& queue, const KernelArguments& a, const Config& /*config*/,
                   bool split) {
  static_assert(kRows == kSplitRows);
  with_element_type(a.q.dtype, [&]<class Q>(Q) {
    queue.launch(simt_kernel<Sum<Q>>,
                 {block_count(a, kRows, split) * slices_of(a), kThreads, sizeof(Shared<Sum<Q>>)},
                 Arguments{a, split});
  });
}

}  // namespace

void attention_simt(Queue& queue, const Call& call, const Config& config) {
  launch_and_combine(queue, call, config, launch_blocks);
}

}  // namespace gatherops::attend
