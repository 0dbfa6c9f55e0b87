#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/attention/cuda/choose.h"
#include "ops/attention/cuda/slots.h"

namespace gatherops::attend {
namespace {

struct Part {
  View<3> tokens;
  View<4> cache;
  Index channels;
  Index packs;  ///< In one head.
};

struct CacheWriteArguments {
  std::array<Part, 2> parts;
  Slots slots;
  Index tokens;
  Index heads;
  Index page;
};

/// A thread copies one pack of K and the same one of V. Only T's size matters.
template <class T, bool kAligned>
__global__ void write_kernel(const __grid_constant__ CacheWriteArguments args) {
  const Index packs = std::max(args.parts[0].packs, args.parts[1].packs);
  const Index row = global_thread() / packs;
  const Index channel = (global_thread() - row * packs) * kPack<T>;
  const Index token = row / args.heads;
  const Index head = row - token * args.heads;
  if (token >= args.tokens) return;
  std::array<Words, 2> words{};
  GATHEROPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Part& part = args.parts[i];
    if (channel >= part.channels) continue;
    words[i] = load_pack<kAligned>(part.tokens.at<const T>(token, head, channel),
                                   part.tokens.step(), part.channels - channel);
  }
  const Index slot = args.slots.of(token, head * packs + channel / kPack<T>, args.heads * packs);
  if (slot < 0) return;
  const Index block = slot / args.page;
  GATHEROPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Part& part = args.parts[i];
    if (channel >= part.channels) continue;
    store_pack<kAligned>(part.cache.at<T>(block, slot - block * args.page, head, channel),
                         part.cache.step(), part.channels - channel, words[i]);
  }
}

void launch_parts(Queue& queue, const CacheWriteCall& call, const std::array<Part, 2>& parts,
                  bool aligned) {
  const Dims& cache = call.caches[0].shape();
  const CacheWriteArguments args{parts, Slots(queue, call), call.slots.shape()[0], cache[2],
                                 cache[1]};
  with_element_type(parts[0].cache.dtype, [&]<class T>(T) {
    using Bits = std::conditional_t<sizeof(T) == 2, Half, T>;
    queue.launch(aligned ? write_kernel<Bits, sizeof(T) != 8> : write_kernel<Bits, false>,
                 threads_for(args.tokens * args.heads * std::max(parts[0].packs, parts[1].packs)),
                 args);
  });
}

}  // namespace

void write_kv_cache_cuda(Queue& queue, const CacheWriteCall& call, const Config& config) {
  const bool aligned = config["aligned"] != 0;
  const auto size = [&](int i) { return size_of(call.tokens[i].dtype()); };
  const auto part = [&](int i) -> Part {
    const Index channels = call.tokens[i].shape()[2];
    return {call.tokens[i], call.caches[i], channels, ceil_div(channels * size(i), 16)};
  };
  if (size(0) == size(1)) return launch_parts(queue, call, {part(0), part(1)}, aligned);
  for (int i = 0; i < 2; ++i) launch_parts(queue, call, {part(i), Part{}}, aligned);
}

}  // namespace gatherops::attend
