// The backward pass without tensor cores, for any dtype, strides and head size. A block covers one
// slice of the channels, and finds the scores again for each slice.

#include "core/dtype.h"
#include "ops/attention/cuda/backward_tile.h"

namespace gatherops::attend::simt {
namespace {

constexpr int kWarpKeys = kKeys / (kThreads / kWarp);

template <class Real>
struct GradientTile : BackwardTile<Real> {
  /// Fills the two arrays, for the rows from the work's first on.
  GATHEROPS_DEVICE void weigh(const BackwardArguments& a, const Work& work, int first_key) {
    const auto dots = this->dots(a);
    const int lane = thread_index() % kWarp;
    GATHEROPS_UNROLL
    for (int r = 0; r < kWarpRows; ++r) {
      const QueryRow row(a, work, row_of_warp(r));
      const auto [weight, grad_score] =
          score_gradient(a, work, row, first_key + lane, state_of<Real>(a, work, row),
                         dots.scores[r], dots.grad_weights[r]);
      weights[row_of_warp(r)][lane] = weight;
      grad_scores[row_of_warp(r)][lane] = grad_score;
    }
    sync_block();
  }

  std::array<std::array<Real, kKeys>, kRows> weights;
  std::array<std::array<Real, kKeys>, kRows> grad_scores;
};

/// kCount rows of a gradient, in this lane's channels of a slice.
template <class Real, int kCount>
struct SliceSums {
  /// Adds the sum over t of factor(i, t) times the row of `tensor` at place(t) to row i.
  template <class Place, class Factor>
  GATHEROPS_DEVICE void add(const View<4>& tensor, int terms, const Place& place,
                            const Factor& factor) {
    std::array<std::array<Real, kLaneChannels>, kCount> parts{};
    for (int t = 0; t < terms; ++t) {
      const Index at = place(t);
      GATHEROPS_UNROLL
      for (int j = 0; j < kLaneChannels; ++j) {
        const int c = channel + j * kWarp;
        if (at == KeyPlace::kNowhere || c >= channels) continue;
        const auto value = load_number<Real>(tensor.data, tensor.dtype, at + c * tensor.step());
        GATHEROPS_UNROLL
        for (int i = 0; i < kCount; ++i) parts[i][j] += factor(i, t) * value;
      }
    }
    GATHEROPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      GATHEROPS_UNROLL
      for (int j = 0; j < kLaneChannels; ++j) sums[i][j] += parts[i][j];
    }
  }

  GATHEROPS_DEVICE void write(int i, Real scale, const View<4>& to, int sample, int token,
                              int head) const {
    GATHEROPS_UNROLL
    for (int j = 0; j < kLaneChannels; ++j) {
      const int c = channel + j * kWarp;
      if (c < channels) to.set(sums[i][j] * scale, sample, token, head, c);
    }
  }

  int channel;
  int channels;  ///< 0 if the gradient is not wanted.
  std::array<std::array<Real, kLaneChannels>, kCount> sums{};
};

template <class Real>
__global__ void __launch_bounds__(kThreads, 1)
    simt_rows_kernel(const __grid_constant__ BackwardArguments a) {
  auto& tile = *reinterpret_cast<GradientTile<Real>*>(shared_memory());
  const int slices = slices_of(a.channels);
  const Work work = find_work<kRows>(a, block_index() / slices, false);
  if (work.rows == 0) return;
  SliceSums<Real, kWarpRows> grad_q{block_index() % slices * kSlice + thread_index() % kWarp,
                                    a.channels};
  tile.place_rows(a, work);
  for (int start = work.key_begin / kKeys * kKeys; start < work.key_end; start += kKeys) {
    tile.place_keys(a, work, start);
    tile.weigh(a, work, start);
    grad_q.add(
        a.k, kKeys, [&](int key) { return tile.keys[key].k; },
        [&](int r, int key) { return tile.grad_scores[row_of_warp(r)][key]; });
  }
  const Real scale = unless_broken(a, work.broken, static_cast<Real>(a.scale));
  GATHEROPS_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    const QueryRow row(a, work, row_of_warp(r));
    if (row.exists) grad_q.write(r, scale, a.grad_q, work.sample, row.token, row.head);
  }
}

constexpr int key_slices(const KernelArguments& a) {
  return slices_of(std::max(a.channels, a.value_channels));
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 1)
    simt_keys_kernel(const __grid_constant__ BackwardArguments a) {
  auto& tile = *reinterpret_cast<GradientTile<Real>*>(shared_memory());
  KeyWork work = find_key_work<kKeys>(a, block_index() / key_slices(a));
  if (work.key_begin == work.key_end) return;
  const int channel = block_index() % key_slices(a) * kSlice + thread_index() % kWarp;
  const int first_key = thread_index() / kWarp * kWarpKeys;
  SliceSums<Real, kWarpKeys> grad_k{channel, a.grad_k.present() ? a.channels : 0};
  SliceSums<Real, kWarpKeys> grad_v{channel, a.grad_v.present() ? a.value_channels : 0};
  tile.place_keys(a, work, work.key_begin);
  for (work.first_row = work.row_begin; work.first_row < work.row_end; work.first_row += kRows) {
    tile.place_rows(a, work);
    tile.weigh(a, work, work.key_begin);
    grad_k.add(
        a.q, kRows, [&](int row) { return tile.queries[row]; },
        [&](int key, int row) { return tile.grad_scores[row][first_key + key]; });
    grad_v.add(
        a.grad_output, kRows, [&](int row) { return tile.incoming[row]; },
        [&](int key, int row) { return tile.weights[row][first_key + key]; });
  }
  GATHEROPS_UNROLL
  for (int i = 0; i < kWarpKeys; ++i) {
    const int key = work.key_begin + first_key + i;
    if (key >= work.key_end) continue;
    grad_k.write(i, static_cast<Real>(a.scale), a.grad_k, work.sample, work.first_key + key,
                 work.kv_head);
    grad_v.write(i, 1, a.grad_v, work.sample, work.first_key + key, work.kv_head);
  }
}

template <class Real>
void launch_gradients(const Queue& queue, const BackwardArguments& a) {
  if (a.grad_q.present()) {
    queue.launch(simt_rows_kernel<Real>,
                 {block_count(a, kRows, false) * slices_of(a.channels), kThreads,
                  sizeof(GradientTile<Real>)},
                 a);
  }
  if (a.grad_k.present() || a.grad_v.present()) {
    queue.launch(simt_keys_kernel<Real>,
                 {key_block_count<kKeys>(a) * key_slices(a), kThreads, sizeof(GradientTile<Real>)},
                 a);
  }
}

}  // namespace
}  // namespace gatherops::attend::simt

namespace gatherops::attend {

void attention_backward_simt(Queue& queue, const BackwardCall& call, const Config& /*config*/) {
  const BackwardArguments a = start_backward(queue, call, false);
  if (a.batch == 0) return;
  with_element_type(a.q.dtype, [&]<class Q>(Q) { simt::launch_gradients<Sum<Q>>(queue, a); });
  finish_backward(queue, call);
}

}  // namespace gatherops::attend
