#include "ops/deform_attn/cuda/sampling.h"

namespace gatherops::deform {
namespace {

struct Forward {
  Sampling sampling;
  View<4> output;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Forward args) {
  // Points whose loads are in flight together. A decoder has too few rows to hide them otherwise.
  constexpr int kAtOnce = kAligned ? kPointsPerLane : 1;
  const Sampling& s = args.sampling;
  auto& shared = *reinterpret_cast<SharedSamples<Sum<T>>*>(shared_memory());
  read_levels(s, shared.levels());
  const Place place(s);
  const auto softmax = s.fused() ? Softmax<Sum<T>>(s, place) : Softmax<Sum<T>>();
  const int pass = kPointsPerLane * s.lanes();

  for (Index start = 0; start < s.channels; start += Index{kWarp} * kPack<T>) {
    const Index channel = start + Index{place.lane} * kPack<T>;
    const Index count = s.channels - channel;
    const T* const value = s.value.at<T>(place.sample, 0, place.head, count > 0 ? channel : 0);
    Values<T> sums{};
    for (int first = 0; first < s.points; first += pass) {
      share_pass(s, place, softmax, first, shared);
      GATHEROPS_NO_UNROLL
      for (int i = 0; i < std::min(pass, s.points - first); i += kAtOnce) {
        std::array<std::array<Words, kCorners>, kAtOnce> packs;
        GATHEROPS_UNROLL
        for (int j = 0; j < kAtOnce; ++j) {
          const Corners<int> pixels = shared.pixels[shared.slot(s, i + j)];
          packs[j] = load_corners<kAligned>(s, value, count, pixels);
        }
        GATHEROPS_UNROLL
        for (int j = 0; j < kAtOnce; ++j) {
          const Corners<Sum<T>> factors = shared.factors[shared.slot(s, i + j)];
          GATHEROPS_UNROLL
          for (int corner = 0; corner < kCorners; ++corner) {
            const Values<T> values = unpack<T>(packs[j][corner]);
            GATHEROPS_UNROLL
            for (int c = 0; c < kPack<T>; ++c) sums[c] += factors.at[corner] * values[c];
          }
        }
      }
    }
    if (place.active && count > 0) {
      store_pack<kAligned>(args.output.at<T>(place.sample, place.query, place.head, channel),
                           args.output.step(), count, pack<T>(sums));
    }
  }
}

}  // namespace

void deform_cuda(Queue& queue, const ForwardCall& call, const Config& config) {
  const Forward args{.sampling = Sampling(queue, call, config), .output = call.output};
  const bool aligned = config["aligned"] != 0;
  with_element_type(call.output.dtype(), [&]<class T>(T) {
    queue.launch(aligned ? forward_kernel<T, sizeof(T) != 8> : forward_kernel<T, false>,
                 {args.sampling.blocks(), kThreads, SharedSamples<Sum<T>>::bytes(args.sampling)},
                 args);
  });
}

}  // namespace gatherops::deform
