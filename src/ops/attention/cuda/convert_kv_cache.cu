// Writes tokens to a cache with a scale or of another dtype, an element to a thread.

#include "cuda/for_each.h"
#include "ops/attention/cuda/cached.h"
#include "ops/attention/cuda/choose.h"
#include "ops/attention/cuda/slots.h"

namespace gatherops::attend {
namespace {

struct Conversion {
  View<3> tokens;
  View<4> cache;
  DeviceScale scale;
  View<3> token_scales;
  Bounds bounds;
  Index channels;
  bool converts;
  bool saturates;
};

struct ConversionArguments {
  std::array<Conversion, 2> parts;
  Slots slots;
  Index tokens;
  Index heads;
  Index page;
};

template <class Real>
GATHEROPS_DEVICE void convert(const Conversion& part, Index token, Index head, Index channel,
                              Index to, Real scale, const Alarm& alarm) {
  Real value = part.tokens.get<Real>(token, head, channel);
  if (part.saturates && !std::isfinite(value)) {
    if (part.cache.dtype == DType::kInt8) alarm.raise(Rule::kFiniteForInt8);
    value = kNaN<Real>;
  }
  if (part.converts) value /= scale;
  if (part.saturates) {
    if (value < part.bounds.lowest) value = static_cast<Real>(part.bounds.lowest);
    if (value > part.bounds.highest) value = static_cast<Real>(part.bounds.highest);
  }
  store_cached(part.cache.data, part.cache.dtype, to, value);
}

/// A warp to each head of each token. convert_kernel follows, and reports bad slots.
__global__ void choose_scales_kernel(const __grid_constant__ ConversionArguments args) {
  const Index token = global_thread() / kWarp / args.heads;
  const Index head = global_thread() / kWarp % args.heads;
  const Index slot = token < args.tokens ? args.slots.in_cache(token) : -1;
  if (slot < 0) return;
  GATHEROPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Conversion& part = args.parts[i];
    if (!part.token_scales.present()) continue;
    float largest = 0;
    for (Index channel = thread_index() % kWarp; channel < part.channels; channel += kWarp) {
      const auto value = part.tokens.get<float>(token, head, channel);
      if (std::isfinite(value)) largest = std::fmax(largest, std::fabs(value));
    }
    const float scale = token_scale(max_of_lanes(largest), static_cast<float>(part.bounds.highest));
    if (thread_index() % kWarp == 0)
      part.token_scales.set(scale, slot / args.page, slot % args.page, head);
  }
}

__global__ void convert_kernel(const __grid_constant__ ConversionArguments args) {
  const Index channels = std::max(args.parts[0].channels, args.parts[1].channels);
  const Index row = global_thread() / channels;
  const Index channel = global_thread() - row * channels;
  const Index token = row / args.heads;
  const Index head = row - token * args.heads;
  if (token >= args.tokens) return;
  const Index slot = args.slots.of(token, head * channels + channel, args.heads * channels);
  if (slot < 0) return;
  const Alarm& alarm = args.slots.alarm();
  const Index block = slot / args.page;
  GATHEROPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Conversion& part = args.parts[i];
    if (channel >= part.channels || std::isnan(part.scale.of<float>(head, alarm))) continue;
    const Index to = part.cache.offset(block, slot - block * args.page, head, channel);
    if (part.cache.dtype == DType::kFloat64) {
      convert(part, token, head, channel, to, part.scale.of<double>(head, alarm), alarm);
    } else {
      const float scale = part.token_scales.present()
                              ? part.token_scales.get<float>(block, slot - block * args.page, head)
                              : part.scale.of<float>(head, alarm);
      convert(part, token, head, channel, to, scale, alarm);
    }
  }
}

}  // namespace

void write_kv_cache_converting(Queue& queue, const CacheWriteCall& call, const Config& /*config*/) {
  const auto part = [&](int i) -> Conversion {
    return {call.tokens[i],
            call.caches[i],
            call.scales[i],
            call.token_scales[i],
            bounds_of(call.caches[i].dtype()),
            call.tokens[i].shape()[2],
            call.converts(i),
            is_quantized(call.caches[i].dtype())};
  };
  const Dims& cache = call.caches[0].shape();
  const ConversionArguments args{
      {part(0), part(1)}, Slots(queue, call), call.slots.shape()[0], cache[2], cache[1]};
  const Index channels = std::max(args.parts[0].channels, args.parts[1].channels);
  if (call.token_scales[0])
    queue.launch(choose_scales_kernel, threads_for(args.tokens * args.heads * kWarp), args);
  queue.launch(convert_kernel, threads_for(args.tokens * args.heads * channels), args);
}

}  // namespace gatherops::attend
