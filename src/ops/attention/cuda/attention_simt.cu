// Tiled attention without tensor cores, for any dtype, strides and head size. A warp has four rows.
// Each lane scores one key of a tile, and then sums a few channels of V. A block covers one slice
// of V's channels, and finds the scores again for each slice.

#include "ops/attention/cuda/simt_tile.h"

namespace gatherops::attend::simt {
namespace {

template <class Real>
struct Shared {
  std::array<KeyPlace, kKeys> places;
  std::array<Index, kRows> queries;
  Staging<Real> staging;
  std::array<std::array<Real, kKeys>, kRows> weights;
  Rule broken;
};

struct Arguments : KernelArguments {
  bool split;
};

/// The scale of a key that may be read, where each token has one, or else 1.
GATHEROPS_DEVICE float token_scale_of(const Arguments& a, const View<3>& scales, const Work& work,
                                      int key, const KeyPlace& place) {
  if (!scales.present() || place.k == KeyPlace::kNowhere) return 1;
  return scales.get<float>(sample_of_key(a, work, key), key % a.page_size, work.kv_head);
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 1) simt_kernel(const __grid_constant__ Arguments a) {
  using Outputs = std::array<std::array<Real, kLaneChannels>, kWarpRows>;
  auto& shared = *reinterpret_cast<Shared<Real>*>(shared_memory());
  const Work work = find_work<kRows>(a, block_index() / slices_of(a.value_channels), a.split);
  if (work.rows == 0) return;
  const int lane = thread_index() % kWarp;
  const int first_row = thread_index() / kWarp * kWarpRows;
  const int channel = block_index() % slices_of(a.value_channels) * kSlice + lane;
  if (thread_index() == 0) shared.broken = work.broken;
  if (thread_index() < kRows) {
    const QueryRow row(a, work, thread_index());
    shared.queries[thread_index()] = a.q.offset(work.sample, row.token, row.head);
  }
  sync_block();

  const Real scale = scale_of<Real>(a, work);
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
    const std::array<Real, kWarpRows> dots = dot_products(
        {a.q, shared.queries, a.k, shared.places, &KeyPlace::k, a.channels}, shared.staging);
    if (work.first_row + first_row < work.rows) {
      const Real k_scale = token_scale_of(a, a.k_scale.per_token, work, key, shared.places[lane]);
      const Real v_scale = token_scale_of(a, a.v_scale.per_token, work, key, shared.places[lane]);
      std::array<Real, kWarpRows> rescale;
      GATHEROPS_UNROLL
      for (int r = 0; r < kWarpRows; ++r) {
        const QueryRow row(a, work, first_row + r);
        const bool seen = key >= std::max(work.key_begin, row.query + work.first_seen) &&
                          key < std::min(work.key_end, row.query + work.end_seen);
        const Real score =
            seen ? adjust_score(a, work, row, key, dots[r] * scale * k_scale) : -kInfinity<Real>;
        const Real new_max = std::fmax(row_max[r], max_of_lanes(score));
        const Real origin = new_max == -kInfinity<Real> ? 0 : new_max;
        rescale[r] = std::exp(row_max[r] - origin);
        row_max[r] = new_max;
        const Real weight = std::exp(score - origin);
        const bool kept = !a.dropout.active() || a.dropout.keeps(seed_of_row(a, work, row), key);
        shared.weights[first_row + r][lane] = kept ? weight * v_scale : 0;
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
          const auto value = load_cached<Real>(a.v.data, a.v.dtype, at + c * a.v.step());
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
    const Real sum = sum_of_lanes(unless_broken(a, shared.broken, row_sum[r]));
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

void launch_blocks(Queue& queue, const KernelArguments& a, const Config& /*config*/, bool split) {
  static_assert(kRows == kSplitRows);
  with_element_type(a.q.dtype, [&]<class Q>(Q) {
    queue.launch(simt_kernel<Sum<Q>>,
                 {block_count(a, kRows, split) * slices_of(a.value_channels), kThreads,
                  sizeof(Shared<Sum<Q>>)},
                 Arguments{a, split});
  });
}

}  // namespace
}  // namespace gatherops::attend::simt

namespace gatherops::attend {

void attention_simt(Queue& queue, const Call& call, const Config& config) {
  launch_and_combine(queue, call, config, simt::launch_blocks);
}

}  // namespace gatherops::attend
