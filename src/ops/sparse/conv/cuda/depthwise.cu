// Depthwise convolution and its weight's gradient. Lanes take a channel each, so rows are read in
// whole lines, nothing is scattered, and the order of a sum is fixed.

#include "core/dtype.h"
#include "cuda/for_each.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/conv/cuda/product.h"

namespace gatherops::sparse {
namespace {

/// The channels of a lane, which share its warp's search for the pairs.
constexpr int kLaneChannels = 4;
constexpr Index kWarpChannels = Index{kLaneChannels} * kWarp;

struct DepthwiseArguments {
  Pairs pairs;
  View<2> sources;
  TapMatrices weight;
  View<1> bias;
  View<2> residual;
  View<2> targets;
  Index channels;
  bool relu;
};

template <class Real>
__global__ void depthwise_kernel(const __grid_constant__ DepthwiseArguments a) {
  const Index warp = global_thread() / kWarp;
  const Index row_warps = ceil_div(a.channels, kWarpChannels);
  const Index position = warp / row_warps;
  if (position >= a.pairs.num_targets) return;
  const Index first = warp % row_warps * kWarpChannels + thread_index() % kWarp;
  std::array<Real, kLaneChannels> sums{};
  for_each_pair(a.pairs, position, [&](Row tap, Row /*source*/, Row row, bool /*repeated*/) {
    const Index weights = a.weight.offset(tap, 0, 0);
    const View<2>& matrix = a.weight.matrix;
    GATHEROPS_UNROLL
    for (int i = 0; i < kLaneChannels; ++i) {
      const Index channel = first + Index{i} * kWarp;
      if (channel >= a.channels) continue;
      sums[i] += a.sources.get<Real>(row, channel) *
                 load_number<Real>(matrix.data, matrix.dtype, weights + channel * matrix.step());
    }
  });
  const Row row = target_row_at(a.pairs, position);
  GATHEROPS_UNROLL
  for (int i = 0; i < kLaneChannels; ++i) {
    const Index channel = first + Index{i} * kWarp;
    if (channel >= a.channels || row == kNoRow) continue;
    Real sum = sums[i];
    if (a.bias.present()) sum += a.bias.get<Real>(channel);
    if (a.residual.present()) sum += a.residual.get<Real>(row, channel);
    a.targets.set(a.relu && sum < 0 ? Real{0} : sum, row, channel);
  }
}

}  // namespace

void depthwise_cuda(Queue& queue, const ConvCall& call, const Config& /*config*/) {
  const Index channels = call.targets.shape()[1];
  const DepthwiseArguments a{call.pairs,    call.sources, call.weight, call.bias,
                             call.residual, call.targets, channels,    call.relu};
  queue.launch(
      call.targets.dtype() == DType::kFloat64 ? depthwise_kernel<double> : depthwise_kernel<float>,
      threads_for(call.pairs.num_targets * ceil_div(channels, kWarpChannels) * kWarp), a);
}

void depthwise_gradient_cuda(Queue& queue, const WeightGradientCall& call,
                             const Config& /*config*/) {
  constexpr Index kChunk = 512;
  const Pairs pairs = call.pairs;
  const View<2> features = call.features;
  const View<2> incoming = call.grad_output;
  const Index channels = call.features.shape()[1];
  const Index count = pairs.taps * channels;
  const Index chunks = ceil_div(pairs.num_targets, kChunk);
  auto* const sums = queue.scratch<double>(chunks * count);
  for_each(queue, chunks * count, [=] __device__(Index i) {
    const Index channel = i % channels;
    const Index tap = i % count / channels;
    const Index end = first_pair_from(pairs, tap, (i / count + 1) * kChunk);
    double total = 0;
    for (Index pair = first_pair_from(pairs, tap, i / count * kChunk); pair < end; ++pair) {
      const Row in = source_row_of(pairs, pair);
      const Row out = target_row_of(pairs, pair);
      if (in != kNoRow && out != kNoRow)
        total += features.get<double>(in, channel) * incoming.get<double>(out, channel);
    }
    sums[i] = total;
  });
  const TapMatrices to(call.gradient);
  for_each(queue, count, [=] __device__(Index i) {
    double total = 0;
    for (Index chunk = 0; chunk < chunks; ++chunk) total += sums[chunk * count + i];
    store_number(to.matrix.data, to.matrix.dtype, to.offset(i / channels, 0, i % channels), total);
  });
}

}  // namespace gatherops::sparse
