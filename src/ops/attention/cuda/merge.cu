#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops::attend {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

struct MergeArguments {
  LeadingAxes<6> rows;  ///< The outputs, then the LSEs.
  std::array<View<1>, 3> outs;
  std::array<View<1>, 3> lses;
  Index count;
  Index channels;
  Index packs;
};

template <class T, bool kAligned>
__global__ void merge_kernel(const __grid_constant__ MergeArguments args) {
  using Real = Sum<T>;
  const Index row = global_thread() / args.packs;
  if (row >= args.count) return;
  const Index channel = (global_thread() - row * args.packs) * kPack<T>;
  const Index count = args.channels - channel;
  const std::array<Index, 6> offsets = args.rows.offsets(row);
  const auto channels_of = [&](int i) { return args.outs[i].at<T>(channel) + offsets[i]; };
  const auto lse_of = [&](int i) { return static_cast<Real*>(args.lses[i].data) + offsets[3 + i]; };

  const Words a = load_pack<kAligned>(channels_of(0), args.outs[0].step(), count);
  const Words b = load_pack<kAligned>(channels_of(1), args.outs[1].step(), count);
  const Real lse_a = lse_of_part(*lse_of(0));
  const Real lse_b = lse_of_part(*lse_of(1));
  Words merged = lse_b == -kInfinity<Real> ? a : b;
  Real lse = lse_a == -kInfinity<Real> ? lse_b : lse_a;
  if (lse == -kInfinity<Real>) merged = {};
  if (lse_a != -kInfinity<Real> && lse_b != -kInfinity<Real>) {
    const Real lse_max = std::fmax(lse_a, lse_b);
    const Real share_a = std::exp(lse_a - lse_max);
    const Real share_b = std::exp(lse_b - lse_max);
    const Real sum = share_a + share_b;
    Values<T> values = unpack<T>(a);
    const Values<T> others = unpack<T>(b);
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i) {
      values[i] = std::fma(share_b / sum, others[i], share_a / sum * values[i]);
    }
    merged = pack<T>(values);
    lse = lse_max + std::log(sum);
  }
  store_pack<kAligned>(channels_of(2), args.outs[2].step(), count, merged);
  if (channel == 0) *lse_of(2) = lse;
}

}  // namespace

void merge_cuda(Queue& queue, const MergeCall& call, const Config& config) {
  const std::array<TensorView, 3> outs{call.outs[0], call.outs[1], call.out};
  const std::array<TensorView, 3> lses{call.lses[0], call.lses[1], call.lse};
  const Index channels = outs[0].shape()[outs[0].rank() - 1];
  const MergeArguments args{
      .rows = {lses[0].shape(), {outs.data(), &outs[1], &outs[2], lses.data(), &lses[1], &lses[2]}},
      .outs = {outs[0], outs[1], outs[2]},
      .lses = {lses[0], lses[1], lses[2]},
      .count = element_count(lses[0].shape()),
      .channels = channels,
      .packs = std::max<Index>(ceil_div(channels * size_of(outs[0].dtype()), 16), 1)};
  const bool aligned = config["aligned"] != 0;
  with_element_type(outs[0].dtype(), [&]<class T>(T) {
    queue.launch(aligned ? merge_kernel<T, sizeof(T) != 8> : merge_kernel<T, false>,
                 threads_for(args.count * args.packs), args);
  });
}

}  // namespace gatherops::attend
