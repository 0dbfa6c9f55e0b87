// The two ends of every backward pass. It starts with each row's softmax and delta, and the sinks'
// gradient.

#include "core/dtype.h"
#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "ops/attention/cuda/backward_tile.h"
#include "ops/attention/cuda/offset_guard.h"

namespace gatherops::attend::simt {
namespace {

// A larger LSE, as under a mask of the lowest float, has lost bits of its row's sum.
constexpr float kPreciseLse = 1024;

template <class Real>
GATHEROPS_DEVICE void write_state(const BackwardArguments& a, const Work& work, const QueryRow& row,
                                  Real origin, Real inverse_sum, Real delta) {
  if (!row.exists || thread_index() % kWarp != 0) return;
  const Real grad_lse = a.grad_lse.present() && inverse_sum != 0
                            ? a.grad_lse.get<Real>(work.sample, row.token, row.head)
                            : 0;
  state_of<Real>(a, work, row) = {origin, unless_broken(a, work.broken, inverse_sum), delta,
                                  grad_lse,
                                  a.dropout.active() ? seed_of_row(a, work, row) : RowSeed{}};
}

/// Whether all the block's rows can use their LSE. Every warp finds the same answer.
template <class Real>
GATHEROPS_DEVICE bool has_precise_results(const BackwardArguments& a, const Work& work) {
  if (!a.lse.present()) return false;
  const QueryRow row(a, work, thread_index() % kRows);
  const Real lse = a.lse.get<Real>(work.sample, row.token, row.head);
  return ballot(std::fabs(lse) > kPreciseLse && lse != -kInfinity<Real>) == 0;
}

/// delta = dO · O.
template <class Real>
GATHEROPS_DEVICE void states_from_results(const BackwardArguments& a, const Work& work) {
  for (int r = 0; r < kWarpRows; ++r) {
    const QueryRow row(a, work, row_of_warp(r));
    Real dot = 0;
    for (int c = thread_index() % kWarp; c < a.value_channels; c += kWarp) {
      dot += a.output.get<Real>(work.sample, row.token, row.head, c) *
             a.grad_output.get<Real>(work.sample, row.token, row.head, c);
    }
    const Real lse = a.lse.get<Real>(work.sample, row.token, row.head);
    const bool is_empty = lse == -kInfinity<Real>;
    write_state<Real>(a, work, row, is_empty ? 0 : lse, is_empty ? 0 : 1, sum_of_lanes(dot));
  }
}

/// An online softmax that also sums the weights times their gradients.
template <class Real>
GATHEROPS_DEVICE void states_from_scores(const BackwardArguments& a, const Work& work) {
  auto& tile = *reinterpret_cast<BackwardTile<Real>*>(shared_memory());
  std::array<Real, kWarpRows> row_max;
  std::array<Real, kWarpRows> row_sum{};  // These two are of this lane's keys.
  std::array<Real, kWarpRows> row_dot{};
  GATHEROPS_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    const QueryRow row(a, work, row_of_warp(r));
    row_max[r] = a.sinks.present() ? a.sinks.get<Real>(row.head) : -kInfinity<Real>;
    if (row_max[r] != -kInfinity<Real> && thread_index() % kWarp == 0) row_sum[r] = 1;
  }
  tile.place_rows(a, work);
  for (int start = work.key_begin / kKeys * kKeys; start < work.key_end; start += kKeys) {
    tile.place_keys(a, work, start);
    const auto dots = tile.dots(a);
    const int key = start + thread_index() % kWarp;
    GATHEROPS_UNROLL
    for (int r = 0; r < kWarpRows; ++r) {
      const QueryRow row(a, work, row_of_warp(r));
      const Real score = score_of(a, work, row, key, dots.scores[r]).value;
      const Real new_max = std::fmax(row_max[r], max_of_lanes(score));
      const Real origin = new_max == -kInfinity<Real> ? 0 : new_max;
      const Real rescale = std::exp(row_max[r] - origin);
      const Real weight = std::exp(score - origin);
      const RowSeed seed = a.dropout.active() ? seed_of_row(a, work, row) : RowSeed{};
      const Real kept = weight * dropout_factor<Real>(a, seed, key);
      row_max[r] = new_max;
      row_sum[r] = row_sum[r] * rescale + weight;
      row_dot[r] = row_dot[r] * rescale + (kept == 0 ? 0 : kept * dots.grad_weights[r]);
    }
  }
  GATHEROPS_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    const Real sum = sum_of_lanes(row_sum[r]);
    const Real inverse = sum == 0 ? 0 : 1 / sum;
    write_state<Real>(a, work, QueryRow(a, work, row_of_warp(r)), sum == 0 ? 0 : row_max[r],
                      inverse, sum_of_lanes(row_dot[r]) * inverse);
  }
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 1)
    row_states_kernel(const __grid_constant__ BackwardArguments a) {
  const Work work = find_work<kRows>(a, block_index(), false);
  if (work.rows == 0) return;
  if (has_precise_results<Real>(a, work)) return states_from_results<Real>(a, work);
  states_from_scores<Real>(a, work);
}

struct SinkArguments {
  View<1> sinks;
  View<1> gradient;
  const void* row_states;
  Index queries;
  int heads;
};

/// A block sums one head.
template <class Real>
__global__ void sink_gradient_kernel(const __grid_constant__ SinkArguments a) {
  const Real sink = a.sinks.get<Real>(block_index());
  double sum = 0;
  for (Index query = thread_index(); query < a.queries; query += kPlainThreads) {
    const auto& state =
        static_cast<const RowState<Real>*>(a.row_states)[query * a.heads + block_index()];
    sum -= std::exp(sink - state.origin) * state.inverse_sum * (state.delta - state.grad_lse);
  }
  auto* const of_warps = reinterpret_cast<double*>(shared_memory());
  sum = sum_of_lanes(sum);
  if (thread_index() % kWarp == 0) of_warps[thread_index() / kWarp] = sum;
  sync_block();
  if (thread_index() > 0) return;
  for (int warp = 1; warp < kPlainThreads / kWarp; ++warp) sum += of_warps[warp];
  a.gradient.set(sum, block_index());
}

__global__ void guard_offsets_kernel(const __grid_constant__ OffsetGuard guard) { guard.run(); }

void clear_unused_keys(const Queue& queue, const BackwardCall& call,
                       const std::optional<MutableTensorView>& gradient) {
  if (!gradient || call.dense) return;
  const View<4> to = gradient;
  const View<1> offsets = call.tables.cu_seqlens_k;
  const Index batch = call.batch;
  const Index heads = gradient->shape()[2];
  const Index channels = gradient->shape()[3];
  for_each(queue, gradient->shape()[1] * heads, [=] __device__(Index row) {
    const Index key = row / heads;
    if (key >= offsets.index(0) && key < offsets.index(batch)) return;
    for (Index c = 0; c < channels; ++c) to.set(0.0F, 0, key, row % heads, c);
  });
}

}  // namespace
}  // namespace gatherops::attend::simt

namespace gatherops::attend {

BackwardArguments start_backward(Queue& queue, const BackwardCall& call, bool trusts_results) {
  const AttentionGradients& to = call.gradients;
  BackwardArguments a{
      arguments_of(queue, call), call.grad_output, call.grad_lse, to.q, to.k, to.v, nullptr};
  if (trusts_results && call.results) {
    a.output = call.results->output;
    a.lse = call.results->lse;
  }
  simt::clear_unused_keys(queue, call, to.k);
  simt::clear_unused_keys(queue, call, to.v);
  const Index queries = call.batch == 0 ? 0 : call.q.shape()[0] * a.tokens;
  const int heads = a.kv_heads * a.group;
  with_element_type(a.q.dtype, [&]<class Q>(Q) {
    using Real = Sum<Q>;
    a.row_states = queue.scratch<RowState<Real>>(queries * heads);
    if (queries * heads > 0) {
      queue.launch(
          simt::row_states_kernel<Real>,
          {block_count(a, simt::kRows, false), simt::kThreads, sizeof(simt::BackwardTile<Real>)},
          a);
    }
    if (!to.sinks) return;
    queue.launch(simt::sink_gradient_kernel<Real>,
                 {heads, kPlainThreads, kPlainThreads / kWarp * sizeof(double)},
                 simt::SinkArguments{a.sinks, to.sinks, a.row_states, queries, heads});
  });
  return a;
}

void finish_backward(const Queue& queue, const BackwardCall& call) {
  if (call.dense) return;
  const AttentionGradients& to = call.gradients;
  queue.launch(simt::guard_offsets_kernel, {1, kPlainThreads},
               OffsetGuard(queue, call, {to.q, to.k, to.v, to.sinks}));
}

}  // namespace gatherops::attend
