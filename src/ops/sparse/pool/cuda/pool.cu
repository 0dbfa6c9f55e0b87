// Pooling and its gradients. A warp owns a target row. Its lanes look for that row's pairs in a tap
// each, and then take a channel each, so nothing is scattered and the order of a sum is fixed.

#include "cuda/for_each.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/pool/cuda/choose.h"

namespace gatherops::sparse {
namespace {

/// The pair that a maximum came from.
struct Winner {
  Row tap;
  Row input;  ///< A position.
};

struct PoolArguments {
  Pairs pairs;
  View<2> sources;  ///< May be absent in the forward kernel, which then only counts.
  View<2> targets;  ///< Likewise, for a run that is only for the next two.
  Winner* winners;  ///< [output positions, channels]
  Index* counts;    ///< [output positions]
  Index channels;
  bool maximum;
};

constexpr Index warps_in_a_row(const PoolArguments& a) { return ceil_div(a.channels, kWarp); }

__global__ void pool_kernel(const __grid_constant__ PoolArguments a) {
  const Index position = global_thread() / kWarp / warps_in_a_row(a);
  const Index channel = global_thread() - position * warps_in_a_row(a) * kWarp;
  if (position >= a.pairs.num_targets) return;
  double result = 0;
  Index count = 0;
  Winner winner{-1, -1};
  for_each_pair(a.pairs, position, [&](Row tap, Row input, Row row, bool /*repeated*/) {
    const double value =
        a.sources.present() && channel < a.channels ? a.sources.get<double>(row, channel) : 0;
    if (!a.maximum) {
      result += value;
    } else if (count == 0 || !(value <= result || std::isnan(result))) {
      result = value;
      winner = {tap, input};
    }
    ++count;
  });
  if (channel >= a.channels) return;
  if (a.winners != nullptr) a.winners[position * a.channels + channel] = winner;
  if (a.counts != nullptr && channel == 0) a.counts[position] = count;
  if (const Row row = target_row_at(a.pairs, position); a.targets.present() && row != kNoRow) {
    a.targets.set(a.maximum || count == 0 ? result : result / static_cast<double>(count), row,
                  channel);
  }
}

__global__ void gradient_kernel(const __grid_constant__ PoolArguments a) {
  const Index position = global_thread() / kWarp / warps_in_a_row(a);
  const Index channel = global_thread() - position * warps_in_a_row(a) * kWarp;
  if (position >= a.pairs.num_targets) return;
  double total = 0;
  for_each_pair(a.pairs, position, [&](Row tap, Row output, Row row, bool repeated) {
    if (channel >= a.channels) return;
    const auto incoming = a.sources.get<double>(row, channel);
    if (!a.maximum) {
      total += incoming / static_cast<double>(a.counts[output]);
    } else if (const Winner winner = a.winners[output * a.channels + channel];
               winner.tap == tap && winner.input == position && !repeated) {
      total += incoming;
    }
  });
  const Row row = target_row_at(a.pairs, position);
  if (channel < a.channels && row != kNoRow) a.targets.set(total, row, channel);
}

void launch_rows(const Queue& queue, void (*kernel)(PoolArguments), const PoolArguments& a) {
  queue.launch(kernel, threads_for(a.pairs.num_targets * warps_in_a_row(a) * kWarp), a);
}

}  // namespace

void pool_cuda(Queue& queue, const PoolCall& call, const Config& /*config*/) {
  const auto& [pairs, maximum, features, output] = call;
  launch_rows(queue, pool_kernel,
              {pairs, features, output, nullptr, nullptr, features.shape()[1], maximum});
}

void pool_gradient_cuda(Queue& queue, const PoolGradientCall& call, const Config& /*config*/) {
  const auto& [forward, backward, max_of, grad_output, gradient] = call;
  const Index channels = gradient.shape()[1];
  const bool maximum = max_of.has_value();
  Winner* const winners = maximum ? queue.scratch<Winner>(forward.num_targets * channels) : nullptr;
  Index* const counts = maximum ? nullptr : queue.scratch<Index>(forward.num_targets);
  launch_rows(queue, pool_kernel,
              {forward, max_of, {}, winners, counts, maximum ? channels : 1, maximum});
  launch_rows(queue, gradient_kernel,
              {backward, grad_output, gradient, winners, counts, channels, maximum});
}

}  // namespace gatherops::sparse
