#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops::attend {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

/// Each list has part a, part b, the incoming gradient, a's gradient and b's.
struct MergeBackwardArguments {
  LeadingAxes<10> rows;  ///< The outputs, then the LSEs.
  std::array<View<1>, 5> outs;
  std::array<View<1>, 5> lses;
  Index count;
  Index channels;
};

/// A warp takes one row.
template <class T>
__global__ void merge_backward_kernel(const __grid_constant__ MergeBackwardArguments args) {
  using Real = Sum<T>;
  const Index row = global_thread() / kWarp;
  if (row >= args.count) return;
  const std::array<Index, 10> offsets = args.rows.offsets(row);
  const auto channel_of = [&](int i, Index c) { return args.outs[i].at<T>(c) + offsets[i]; };
  const auto lse_of = [&](int i) { return static_cast<Real*>(args.lses[i].data) + offsets[5 + i]; };

  const Real lse_a = lse_of_part(*lse_of(0));
  const Real lse_b = lse_of_part(*lse_of(1));
  const bool has_a = lse_a != -kInfinity<Real>;
  const bool has_b = lse_b != -kInfinity<Real>;
  const Real share_a = has_b ? 1 / (1 + std::exp(lse_b - lse_a)) : 1;
  const Real share_b = has_a ? 1 / (1 + std::exp(lse_a - lse_b)) : 1;
  Real dot = 0;
  for (Index c = thread_index() % kWarp; c < args.channels; c += kWarp) {
    const Real incoming = widen(*channel_of(2, c));
    if (has_a && has_b) dot += incoming * (widen(*channel_of(0, c)) - widen(*channel_of(1, c)));
    *channel_of(3, c) = narrow<T>(has_a ? share_a * incoming : 0);
    *channel_of(4, c) = narrow<T>(has_b ? share_b * incoming : 0);
  }
  dot = sum_of_lanes(dot);
  if (thread_index() % kWarp != 0) return;
  const Real grad_lse = args.lses[2].present() ? *lse_of(2) : 0;
  *lse_of(3) = has_a ? share_a * (grad_lse + (has_b ? share_b * dot : 0)) : 0;
  *lse_of(4) = has_b ? share_b * (grad_lse - (has_a ? share_a * dot : 0)) : 0;
}

}  // namespace

void merge_backward_cuda(Queue& queue, const MergeBackwardCall& call, const Config& /*config*/) {
  const std::array<TensorView, 5> outs{call.outs[0], call.outs[1], call.incoming.output,
                                       call.grad_outs[0], call.grad_outs[1]};
  const std::array<TensorView, 5> lses{call.lses[0], call.lses[1],
                                       call.incoming.lse.value_or(call.lses[0]), call.grad_lses[0],
                                       call.grad_lses[1]};
  std::array<const TensorView*, 10> all{};
  for (int i = 0; i < 5; ++i) {
    all[i] = &outs[i];
    all[5 + i] = &lses[i];
  }
  const MergeBackwardArguments args{.rows = {lses[0].shape(), all},
                                    .outs = {outs[0], outs[1], outs[2], outs[3], outs[4]},
                                    .lses = {lses[0], lses[1], call.incoming.lse, lses[3], lses[4]},
                                    .count = element_count(lses[0].shape()),
                                    .channels = outs[0].shape()[outs[0].rank() - 1]};
  with_element_type(outs[0].dtype(), [&]<class T>(T) {
    queue.launch(merge_backward_kernel<T>, threads_for(args.count * kWarp), args);
  });
}

}  // namespace gatherops::attend
